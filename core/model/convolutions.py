"""Which kernels a VAE's convolutions run on.

cuDNN 9.8 to 9.14 can get a large 16-bit Conv3d wrong in the channels-first layout (pytorch#163539). So PyTorch 2.9
keeps such convolutions from cuDNN, and unfolds their input 27 times instead (pytorch#166643). We call cuDNN ourselves
there, in the channels-last layout, for which PyTorch still trusts it.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.torch_version import TorchVersion

from ..patching import patched
from ..report import Report
from ..settings.model import VaeOptions
from ..weights.quantized import dense_weight


def avoids_cudnn(torch_version: str, cudnn_version: int) -> bool:
    """Whether this PyTorch keeps 16-bit Conv3d from this cuDNN. 2.9.0 does not know that 9.15 is sound."""
    release = TorchVersion(torch_version.partition("+")[0])
    return release >= "2.9.0.dev0" and cudnn_version >= 90800 and (cudnn_version < 91500 or release < "2.9.1")


def unfolds(device: torch.device, options: VaeOptions) -> bool:
    return device.type == "cuda" and not (options.cudnn and torch.backends.cudnn.enabled)


@contextmanager
def convolving(
    net: nn.Module, device: torch.device, dtype: torch.dtype, cudnn: bool = True, report: Report | None = None
) -> Iterator[None]:
    """For the while `net` stays on cuDNN, or without `cudnn` off it. Without gradients only."""
    report = report or Report()
    nvidia = device.type == "cuda" and torch.version.hip is None
    before = torch.backends.cudnn.enabled
    with ExitStack() as stack:
        stack.callback(setattr, torch.backends.cudnn, "enabled", before)
        torch.backends.cudnn.enabled = before and cudnn
        if nvidia and not cudnn:
            report.note("With cuDNN off, the VAE takes far more memory and time on an NVIDIA card: turn it back on.")
        elif nvidia and before and dtype.itemsize == 2 and _avoided():
            for layer in net.modules():
                if isinstance(layer, nn.Conv3d) and max(layer.kernel_size) > 1:
                    stack.enter_context(patched(layer, _conv_forward=partial(on_cudnn, layer)))
                    report.engaged["VAE convolutions"] = "sent straight to cuDNN, which this PyTorch avoids (exact)"
        yield


def _avoided() -> bool:
    try:
        return avoids_cudnn(torch.__version__, torch.backends.cudnn.version() or 0)
    except RuntimeError:  # Another cuDNN than PyTorch's own was loaded, so its version is not told.
        return False


def on_cudnn(layer: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """In place of a Conv3d's `_conv_forward`, whether its weight is quantized or not."""
    padding = layer.padding
    if layer.padding_mode != "zeros":
        x = functional.pad(x, [side for side in reversed(padding) for _ in range(2)], layer.padding_mode)
        padding = (0, 0, 0)
    x, weight = (each.contiguous(memory_format=torch.channels_last_3d) for each in (x, dense_weight(layer)))
    benchmark, deterministic = torch.backends.cudnn.benchmark, torch.backends.cudnn.deterministic
    x = torch.cudnn_convolution(
        x, weight, padding, layer.stride, layer.dilation, layer.groups, benchmark, deterministic, allow_tf32=False
    ).contiguous()
    return x if bias is None else x.add_(bias.view(-1, 1, 1, 1))

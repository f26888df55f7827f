"""Kept outputs with each of a card's attention kernels, eagerly and under the real compiler."""

import pytest
import torch
from accelerated import error
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

from framekiln.core.accel.kept_outputs import Keep, KeptOutputs

pytestmark = pytest.mark.gpu


def block(x, weights):
    parts = (functional.linear(x, weight).unflatten(-1, (2, 64)).transpose(1, 2) for weight in weights[:3])
    mixed = functional.scaled_dot_product_attention(*parts).transpose(1, 2).flatten(2)
    return functional.linear(x + mixed, weights[3]).sin() * x


@pytest.mark.parametrize("compiled", [False, pytest.param(True, marks=pytest.mark.real_kernels)])
@pytest.mark.parametrize("kernel", ["FLASH", "EFFICIENT", "CUDNN"])
def test_a_recomputation_takes_what_was_kept(kernel, compiled):
    if torch.cuda.get_device_capability() < (8, 0):
        pytest.skip("needs bf16")
    torch.compiler.reset()
    run = torch.compile(block, dynamic=True) if compiled else block
    x = torch.randn(1, 301, 128).to("cuda", torch.bfloat16).requires_grad_()
    weights = [(torch.randn(128, 128) / 11).to(x) for _ in range(4)]
    outputs = KeptOutputs(Keep.PRODUCTS)
    with sdpa_kernel(getattr(SDPBackend, f"{kernel}_ATTENTION")):
        (expected,) = torch.autograd.grad(run(x, weights).sum(), x)
        contexts = outputs.recording(), outputs.replaying()
        result = checkpoint(run, x, weights, use_reentrant=False, context_fn=lambda: contexts)
        assert len(outputs._kept) == 5
        (found,) = torch.autograd.grad(result.sum(), x)
    assert not outputs._kept and [kind for kind, _ in outputs.recomputed].count(Keep.ATTENTION) == 1
    assert error(found.float(), expected.float()) < 1e-2  # Attention's backward adds in any order.

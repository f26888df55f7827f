"""The checks, in the order in which they run."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from . import networks, operators, products, training, vaes
from .bench import Bench


class Check(NamedTuple):
    name: str
    run: Callable[[Bench], None]
    """Returns if it passed. It leaves its figures in the bench."""
    compiles: bool = False
    """Whether it can take a minute. Those come last."""


CHECKS = (
    *(
        Check(f"attention-{name}", partial(operators.attention_backend, name))
        for name in ("sdpa", "cudnn", "flash", "sage")
    ),
    Check("computed-once", networks.computed_once),
    Check("fused-qkv", networks.fused_qkv),
    Check("trim", networks.trim),
    Check("offload-sampling", networks.offload_in_sampling),
    Check("offload-training", networks.offload_in_training),
    Check("selective-recompute", networks.selective_recompute),
    *(Check(name.replace("_", "-"), partial(products.quantized_layer, name)) for name in products.ROUNDING),
    Check("int8-triton", products.triton_kernels),
    Check("int8-comfyui", products.host_kernels),
    Check("int8-training", products.int8_training),
    Check("in-place-lora", operators.in_place_lora),
    Check("fused-optimizer", operators.fused_optimizer),
    Check("gdn-merged", operators.gdn_in_torch),
    Check("gdn-triton", operators.gdn_in_triton),
    Check("vae-decode-along-time", vaes.decode_along_time),
    Check("vae-encode-along-time", vaes.encode_along_time),
    Check("vae-still", vaes.decode_still),
    Check("vae-causal", vaes.decode_causally),
    Check("train-and-resume", training.tiny_anima),
    Check("compiled-training", networks.compiled_training, compiles=True),
    Check("compiled-sampling", networks.compiled_sampling, compiles=True),
)

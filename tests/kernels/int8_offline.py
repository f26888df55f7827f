"""Runs the int8 kernels without a GPU. A script, because Triton reads TRITON_INTERPRET once, on import."""

import json
import runpy
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import torch

from framekiln.kernels.int8.launch import LONG, SHORT_TILING, TILINGS, Tiling, TritonProducts

cases = SimpleNamespace(**runpy.run_path(str(Path(__file__).with_name("int8_cases.py"))))
TYPES = {torch.int8: "*i8", torch.float32: "*fp32", torch.float16: "*fp16", torch.bfloat16: "*bf16"}


def shapes():
    """The interpreter rounds bf16 wrongly, and timing several tilings needs a GPU."""
    for tiling in (*TILINGS, SHORT_TILING):
        cases.check_against_reference(TritonProducts(short=tiling), (3, tiling.outputs + 16, tiling.inputs + 16))
    products = TritonProducts(short=Tiling(4, 16, 32, 4, 1))
    cases.check_against_reference(products, (41, 32, 64), dtype=torch.float16, per_row=False)  # Two bands.
    cases.check_against_reference(products, (1, 1, 1), biased=False)
    cases.check_against_reference(TritonProducts(), (3, 7, 1100), biased=False)
    with np.errstate(all="ignore"):
        cases.check_edge_values(products)


class Recorder:
    """Stands where a kernel would, and keeps the arguments that the real launch code gives it."""

    def __init__(self):
        self.launches = []

    def __getitem__(self, grid):
        return lambda *args, **constants: self.launches.append((args, constants))


def build(*capabilities):
    """Prints what each kernel needs. Every tiling is built for the first card, and the largest for the others."""
    import triton
    from triton.backends.compiler import GPUTarget
    from triton.compiler import ASTSource

    from framekiln.kernels.int8 import triton_kernels

    products = TritonProducts()
    products.kernels = {name: Recorder() for name in ("quantize", "transpose", "long", "short")}
    x, weight, scale, bias, gradient = cases.random_case(LONG, 256, 256, torch.bfloat16, "meta")
    products.linear(x, weight, scale, bias)
    products.input_gradient(gradient[:77], weight, scale)
    built = []
    for name, recorder in products.kernels.items():
        tilings = {"long": TILINGS, "short": [SHORT_TILING]}.get(name)
        kernel = triton_kernels.product if tilings else getattr(triton_kernels, name)
        args, constants = recorder.launches[-1]
        given = dict(zip(kernel.arg_names, args, strict=False))
        # As Triton's launcher does: ones become constants, and multiples of 16 are marked.
        marked = {key: value for key, value in given.items() if key != "tokens"}
        ones = {key: 1 for key, value in marked.items() if isinstance(value, int) and value == 1}
        aligned = [key for key, value in marked.items() if torch.is_tensor(value) or value % 16 == 0]
        hints = {(kernel.arg_names.index(key),): [["tt.divisibility", 16]] for key in aligned}
        types = {key: TYPES[value.dtype] if torch.is_tensor(value) else "i32" for key, value in given.items()}
        for tiling in tilings or [None]:
            fixed = ones | constants | (tiling.config().kwargs if tiling else {})
            options = {"num_warps": tiling.warps, "num_stages": tiling.stages} if tiling else {}
            signature = {key: "constexpr" if key in fixed else types[key] for key in kernel.arg_names}
            for capability in map(int, capabilities if tiling in (None, TILINGS[-1]) else capabilities[:1]):
                entry = {"kernel": name, "capability": capability}
                try:
                    target = GPUTarget("cuda", capability, 32)
                    result = triton.compile(ASTSource(kernel, signature, fixed, hints), target=target, options=options)
                except RuntimeError:
                    built.append(entry | {"shared": None, "tensor_cores": False})
                else:
                    built.append(entry | {"shared": result.metadata.shared, "tensor_cores": "mma" in result.asm["ptx"]})
    print(json.dumps(built))


if __name__ == "__main__":
    {"shapes": shapes, "build": build}[sys.argv[1]](*sys.argv[2:])

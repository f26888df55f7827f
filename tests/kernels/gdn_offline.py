"""Runs the Triton kernels without a GPU. A script, because Triton reads TRITON_INTERPRET once, on import."""

import json
import runpy
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import torch

from framekiln.kernels.gdn.launch import TILINGS, TritonScan

cases = SimpleNamespace(**runpy.run_path(str(Path(__file__).with_name("gdn_cases.py"))))


def with_tiling(index):
    """A single choice for each kernel: timing several needs a GPU."""
    return TritonScan({name: [tilings[index % len(tilings)]] for name, tilings in TILINGS.items()})


def shapes():
    for index in range(max(map(len, TILINGS.values()))):
        cases.check_against_reference(with_tiling(index), (1, 1, 70, 2, 67), transposed=index % 2 == 0)
    scan = with_tiling(0)
    cases.check_against_reference(scan, (1, 1, 1, 1, 1))
    cases.check_against_reference(scan, (2, 3, 5, 3, 7), frame_beta=True, transposed=True)
    cases.check_against_reference(scan, (1, 2, 17, 4, 33), camera=True)
    cases.check_against_reference(scan, (1, 1, 112, 2, 16), camera=True, frame_beta=True, transposed=True)


def spread():
    with np.errstate(all="ignore"):
        cases.check_spread(with_tiling(0), frames_hit=(0, 2), values=("inf",))


def golden():
    with np.errstate(all="ignore"):
        cases.check_golden(with_tiling(0), transposed=True)


class Recorder:
    """Stands where a tuned kernel would, and keeps the arguments that the real launch code gives it."""

    def __init__(self):
        self.launches = []

    def __getitem__(self, grid):
        return lambda *args, **constants: self.launches.append((args, constants))


def build(*capabilities):
    """Prints the shared memory that each kernel needs at the real shape, for every tiling and card."""
    import triton
    from triton.backends.compiler import GPUTarget
    from triton.compiler import ASTSource

    from framekiln.kernels.gdn import triton_kernels

    scan = TritonScan()
    scan.kernels = {name: Recorder() for name in TILINGS}
    for camera in (False, True):
        scan(*cases.random_case((1, 20, 112, 4, 880), camera=camera, transposed=True, device="meta"))
    built = []
    for name, recorder in scan.kernels.items():
        kernel = getattr(triton_kernels, name)
        for args, constants in {str(constants): (args, constants) for args, constants in recorder.launches}.values():
            given = dict(zip(kernel.arg_names, args, strict=False))
            # As Triton's launcher does: ones become constants, and multiples of 16 are marked.
            ones = {key: 1 for key, value in given.items() if isinstance(value, int) and value == 1}
            aligned = [i for i, value in enumerate(args) if torch.is_tensor(value) or value % 16 == 0]
            types = {key: "*fp32" if torch.is_tensor(value) else "i32" for key, value in given.items()}
            for sizes, warps, stages in TILINGS[name]:
                fixed = ones | constants | sizes
                signature = {key: "constexpr" if key in fixed else types[key] for key in kernel.arg_names}
                source = ASTSource(kernel, signature, fixed, {(i,): [["tt.divisibility", 16]] for i in aligned})
                for capability in map(int, capabilities):
                    options = {"num_warps": warps, "num_stages": stages}
                    result = triton.compile(source, target=GPUTarget("cuda", capability, 32), options=options)
                    sizes_in_bytes = {"shared": result.metadata.shared, "cubin": len(result.asm["cubin"])}
                    built.append({"kernel": name, "capability": capability, **sizes_in_bytes})
    print(json.dumps(built))


if __name__ == "__main__":
    {"shapes": shapes, "spread": spread, "golden": golden, "build": build}[sys.argv[1]](*sys.argv[2:])

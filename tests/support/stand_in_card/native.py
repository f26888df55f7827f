"""Builds shim.cpp against the PyTorch that is running, once for each version of either, and loads it."""

import ctypes
import hashlib
import os
import shutil
import subprocess
import sys
import tempfile
from functools import cache
from pathlib import Path

import torch

SOURCE = Path(__file__).with_name("shim.cpp")
COMPILER = os.environ.get("CXX", "c++")


class Ram(ctypes.Structure):
    """Bytes of the tensors in RAM. `used` includes what is pinned."""

    _fields_ = [(name, ctypes.c_int64) for name in ("used", "peak", "pinned", "pinned_peak", "pinned_limit")]


def unavailable_reason():
    if sys.platform != "linux":
        return "the stand-in card needs Linux"
    return None if shutil.which(COMPILER) else "the stand-in card needs a C++ compiler: install g++"


def _built():
    home = Path(torch.__file__).parent
    key = hashlib.sha256(SOURCE.read_bytes() + f"{torch.__version__} {home}".encode()).hexdigest()[:16]
    folder = Path(tempfile.gettempdir(), f"framekiln-stand-in-card-{os.getuid()}")
    folder.mkdir(mode=0o700, exist_ok=True)
    if folder.stat().st_uid != os.getuid():
        raise RuntimeError(f"{folder} belongs to another user: set TMPDIR.")
    library = folder / f"{key}.so"
    if not library.exists():
        partial = library.with_suffix(f".{os.getpid()}")
        flags = ["-std=c++20", "-shared", "-fPIC", f"-D_GLIBCXX_USE_CXX11_ABI={int(torch.compiled_with_cxx11_abi())}"]
        paths = [f"-I{home / 'include'}", f"-L{home / 'lib'}", f"-Wl,-rpath,{home / 'lib'}"]
        subprocess.run([COMPILER, *flags, SOURCE, *paths, "-lc10", "-ltorch_cpu", "-o", partial], check=True)
        partial.replace(library)
    return library


@cache
def shim():
    if reason := unavailable_reason():
        raise RuntimeError(reason)
    library = ctypes.PyDLL(str(_built()))
    library.install.restype = ctypes.POINTER(Ram)
    library.relabel.argtypes = ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t
    library.mark_as_number.argtypes = (ctypes.c_void_p,)
    library.register_pinned.argtypes = ctypes.c_void_p, ctypes.c_size_t
    library.unregister_pinned.argtypes = (ctypes.c_void_p,)
    return library

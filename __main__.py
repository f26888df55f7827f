"""The command line with nothing installed: `python custom_nodes/<this folder> train ...`, or `python -m framekiln`."""

import sys
from importlib import import_module
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path


def _import_this_folder() -> None:
    """As `framekiln`, whatever its name. On the path, its `nodes` and `kernels` would hide other packages."""
    root = Path(__file__).resolve().parent
    sys.path[:] = [entry for entry in sys.path if Path(entry or ".").resolve() != root]
    spec = spec_from_file_location("framekiln", root / "__init__.py")
    assert spec and spec.loader
    sys.modules["framekiln"] = package = module_from_spec(spec)
    spec.loader.exec_module(package)


if __name__ == "__main__":
    _import_this_folder()
    sys.exit(import_module("framekiln.core.cli.main").main())

"""Check that imports run one way, are relative, and reach ComfyUI only from `nodes`. Exits with 1 if not."""

import ast
import sys
from collections.abc import Iterator
from pathlib import Path

LAYERS = [
    ["nodes", "core.cli"],
    ["core.selftest"],
    ["core.demo"],
    ["core.pipeline"],
    ["core.world"],
    ["core.sample"],
    ["core.families"],
    ["core.model"],
    ["core.share"],
    ["core.accel"],
    ["core.train"],
    ["core.cache", "core.curate"],
    ["core.data"],
    ["core.media", "core.weights"],
    ["core.settings"],
    ["core"],
    ["kernels"],
]
"""A package may import from the rows below its own. "core" is the modules directly in that folder."""

BRIDGE = ("core.cli.stock", "nodes.host.library.Library")
"""The one import across the top row, for --comfyui."""

HOST = {"comfy", "comfy_extras", "folder_paths", "server", "execution", "latent_preview"}
OURS = {"framekiln", "core", "nodes", "kernels"}
NEVER = {"subprocess", "multiprocessing", "pickle"}
_RANKS = {package: rank for rank, row in enumerate(LAYERS) for package in row}


def package_of(module: str) -> str:
    return max((package for package in _RANKS if f"{module}.".startswith(f"{package}.")), key=len, default="")


def imports(file: Path, root: Path) -> Iterator[tuple[int, str, bool]]:
    """Line, module and whether the import is relative."""
    folder = file.relative_to(root).parts[:-1]
    for node in ast.walk(ast.parse(file.read_bytes())):
        if isinstance(node, ast.Import):
            yield from ((node.lineno, alias.name, False) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = folder[: len(folder) - node.level + 1] if node.level else ()
            for alias in node.names:
                yield node.lineno, ".".join(filter(None, [*base, node.module, alias.name])), node.level > 0


def violations(root: Path) -> Iterator[str]:
    for file in sorted(file for top in ("nodes", "core", "kernels") for file in (root / top).rglob("*.py")):
        name = ".".join(file.relative_to(root).with_suffix("").parts)
        own = package_of(name)
        for line, module, relative in imports(file, root):
            top, where = module.partition(".")[0], f"{file.relative_to(root)}:{line}"
            if relative:
                other = package_of(module)
                if other != own and _RANKS.get(other, -1) <= _RANKS[own] and (name, module) != BRIDGE:
                    yield f"{where}: {own} may not import {module}"
            elif top in OURS:
                yield f"{where}: import {module} relatively"
            elif top in NEVER:
                yield f"{where}: shipped code may not import {top}"
            elif (top in HOST and not name.startswith("nodes.host.")) or (top == "comfy_api" and own != "nodes"):
                yield f"{where}: {top} is the host's, and out of place here"


if __name__ == "__main__":
    found = list(violations(Path(__file__).resolve().parents[1]))
    print("\n".join(found) or "Imports run one way.")
    sys.exit(bool(found))

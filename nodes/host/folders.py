"""The host's folders, and which of them a workflow may touch."""

import os
from collections.abc import Iterable
from pathlib import Path

import folder_paths

from ...core.errors import KilnError
from ...core.paths import Roots, clean_path, portable_name
from ...core.report import printable
from ...core.settings.cache import default_name
from ...core.settings.model import TINY_MODELS
from ...core.settings.stock import EXPERT_SUFFIXES

_EXAMPLE_DATASETS = Path(__file__).resolve().parents[2] / "assets" / "datasets"
_ADD_A_ROOT = (
    "move it under ComfyUI's datasets folder, or add its folder as `datasets:` in extra_model_paths.yaml and restart"
)


def model_files(kind: str) -> list[str]:
    return folder_paths.get_filename_list(kind)


def model_file(kind: str, name: str) -> Path:
    """Only what the host lists, even where a link feeds the input and the host's own check does not run."""
    path = folder_paths.get_full_path(kind, name) if name in model_files(kind) else None
    if path is None:
        raise KilnError(f"{name} is not in {' or '.join(folder_paths.get_folder_paths(kind))}: choose a listed file.")
    return Path(path)


def model_folders() -> dict[str, Path | str]:
    """The tiny models, and the model folders one or two levels under models/diffusers."""
    found: dict[str, Path | str] = {name: name for name in TINY_MODELS}
    for root in map(Path, folder_paths.get_folder_paths("diffusers")):
        for pattern in ("*/transformer", "*/*/transformer", "*/sana_dit", "*/*/sana_dit"):
            for marker in sorted(root.glob(pattern)):
                found.setdefault(marker.parent.relative_to(root).as_posix(), marker.parent)
    return found


def stamp(*paths: Path | str | None) -> str:
    """Changes when one of the files does, or a part's file inside a model folder."""
    files = sorted(file for path in paths if path for file in _files_of(Path(path)))
    return repr([(str(file), file.stat().st_size, file.stat().st_mtime_ns) for file in files if file.is_file()])


def _files_of(path: Path) -> list[Path]:
    """The deepest parts are SANA-WM's, such as `refiner_diffusers/transformer/*`."""
    if not path.is_dir():
        return [path]
    return [file for pattern in ("*", "*/*", "*/*/*") for file in path.glob(pattern)]


def tokenizer_homes() -> list[Path]:
    return [Path(folder_paths.__file__).parent, *map(Path, folder_paths.get_folder_paths("text_encoders"))]


def dataset_folders() -> list[Path]:
    """Where the user's datasets are kept. New ones go in the first."""
    known = "datasets" in folder_paths.folder_names_and_paths
    datasets = folder_paths.get_folder_paths("datasets") if known else []
    return [*map(Path, datasets), Path(folder_paths.get_input_directory())]


def _data_folders() -> list[Path]:
    return [*dataset_folders(), Path(folder_paths.get_output_directory()), _EXAMPLE_DATASETS]


def listed_folders() -> list[Path]:
    return [*dataset_folders(), _EXAMPLE_DATASETS]


def editable_roots() -> Roots:
    """Where captions and uploads may be written: not among the runs and caches, nor in the pack itself."""
    return Roots(dataset_folders(), _ADD_A_ROOT)


def data_roots() -> Roots:
    return Roots([*_data_folders(), caches()], _ADD_A_ROOT)


def data_path(text: str) -> Path:
    """A relative path is looked for under each data folder in turn."""
    path = clean_path(text)
    roots = data_roots()
    folders = _data_folders()
    if path.is_absolute():
        return roots.check(path)
    candidates = [folder / path for folder in folders]
    return roots.check(next((c for c in candidates if roots.allows(c) and os.path.lexists(c)), candidates[0]))


def caches() -> Path:
    return Path(folder_paths.get_output_directory(), "framekiln", "cache")


def cache_folder(source: Path, name: str = "") -> Path:
    return named_cache(name.strip() or default_name(source))


def named_cache(name: str) -> Path:
    return named(caches(), name, "cache name", ("latents", "text", "start", "mask", "sound", "probes"))


def probes(source: Path) -> Path:
    """Where what was read from a dataset's files is remembered."""
    return cache_folder(source) / "probes"


def thumbnails() -> Path:
    return Path(folder_paths.get_temp_directory(), "framekiln-thumbnails")


def profiles() -> Path:
    return Path(folder_paths.get_output_directory(), "framekiln", "profiles")


def grids() -> Path:
    return Path(folder_paths.get_output_directory(), "framekiln", "compare")


def kept_latents() -> list[Path]:
    """The stock Load Latent lists what lies in the first. The second is for when that cannot be written."""
    return [Path(folder_paths.get_input_directory()), Path(folder_paths.get_output_directory(), "latents")]


def runs() -> Path:
    """The stock LoRA loaders list what lies here."""
    return Path(folder_paths.get_output_directory(), "loras")


def saved_models() -> Path:
    """The stock Load Diffusion Model lists what lies here."""
    return Path(folder_paths.get_output_directory(), "diffusion_models")


def served(files: Iterable[Path]) -> list[dict[str, str]]:
    """For each of these files in the output folder, the query that fetches it from the host's /view route."""
    paths = [file.relative_to(folder_paths.get_output_directory()) for file in files]
    return [
        {"filename": printable(path.name), "subfolder": printable("/".join(path.parts[:-1])), "type": "output"}
        for path in paths
    ]


def run_folders(name: str, inside: tuple[str, ...] = ()) -> list[Path]:
    """Where a run of this name goes, and where its two experts' would."""
    first = named(runs(), name, "run name", inside)
    return [first, *(first.with_name(first.name + suffix) for suffix in EXPERT_SUFFIXES)]


def named(parent: Path, name: str, what: str, inside: tuple[str, ...] = ()) -> Path:
    """The entry `name` of `parent`, provided that neither it nor the names `inside` it lead anywhere else."""
    entry = portable_name(name, what, parent)
    roots = Roots([parent], f"choose another {what}")
    for part in ("", *inside):
        roots.check(parent / entry / part)
    return parent / entry

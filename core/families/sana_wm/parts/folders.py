"""Finding the parts in either published folder: diffusers', and the streaming release's."""

import hashlib
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NoReturn

from ....errors import KilnError
from ....files import require_writable
from ....model.base import Part
from ....model.tokenizers import TokenizerFolder
from ....progress import Progress, silent
from ....settings.sana_wm import MODES
from ....weights.checkpoint import Checkpoint, read_config
from ....weights.spec import NetworkSpec
from .convert import MODE_KEY, convert
from .dit import DIFFUSERS_CLASS, DIT
from .roles import PARTS, REFINER_ROLES

PICKLE = "sana_dit/model.pt"
CONVERTED = "sana_dit/model.safetensors"

STREAMING_HOMES = {
    "text_encoder": "gemma-2-2b-it",
    "vae": "ltx2_causal_vae",
    "refiner": "refiner_diffusers/transformer",
    "refiner_connectors": "refiner_diffusers/connectors",
    "refiner_text_encoder": "gemma3_12b",
}
"""The release has no Gemma-2. That name is for a copy which the user puts beside the rest."""


def is_model_folder(folder: Path) -> bool:
    config = folder / "transformer/config.json"
    return (folder / "sana_dit").is_dir() or (
        config.is_file() and read_config(config).get("_class_name") == DIFFUSERS_CLASS
    )


def unconverted(folder: Path) -> Path | None:
    """The streaming pickle, if the folder has no DiT in a form that can be loaded."""
    return folder / PICKLE if (folder / PICKLE).is_file() and not (folder / CONVERTED).is_file() else None


def converted(folder: Path, conversions: Path, progress: Progress = silent) -> Path | None:
    """The pickle's conversion, made now if need be: beside it, or else in `conversions`. None if none is needed."""
    if (source := unconverted(folder)) is None:
        return None
    facts = source.stat()
    key = hashlib.sha256(os.fsencode(f"{source.resolve()} {facts.st_size} {facts.st_mtime_ns}")).hexdigest()[:16]
    target = conversions / f"sana-wm-streaming-{key}.safetensors"
    if not target.is_file():
        target = folder / CONVERTED if _is_free(folder / CONVERTED) else target
        convert(source, target, progress)
    return target


def _is_free(path: Path) -> bool:
    try:
        require_writable(path.parent)
    except KilnError:
        return False
    return not os.path.lexists(path)


def open_folder(folder: Path, dit: Path | None = None) -> dict[str, NetworkSpec]:
    """Every part that is there, by role. Reads no weights. `dit` is the converted file, if that lies elsewhere."""
    found = {"dit": _dit(folder, dit)}
    for role, name in STREAMING_HOMES.items():
        part = PARTS[role]
        if home := next((home for home in (folder / name, folder / part.subfolder) if home.is_dir()), None):
            try:
                found[role] = part.from_folder(Checkpoint.open(home), read_config(home / "config.json"))
            except KilnError as error:
                if role not in REFINER_ROLES:
                    raise
                found[role] = _unusable(part, home, str(error))
    return found


def _unusable(part: Part, home: Path, why: str) -> NetworkSpec:
    """Fails when it is first needed, so that half a download of the refiner stops only a run that refines."""

    def build(config: Mapping[str, Any]) -> NoReturn:
        raise KilnError(why)

    return NetworkSpec(part.title, Checkpoint(home, {}), build, {})


def _dit(folder: Path, file: Path | None) -> NetworkSpec:
    if file is None:
        if (folder / CONVERTED).is_file():
            file = folder / CONVERTED
        elif (home := folder / DIT.subfolder).is_dir():
            return DIT.from_folder(Checkpoint.open(home), read_config(home / "config.json"))
        elif (folder / PICKLE).is_file():
            raise KilnError(
                f"{folder / PICKLE} is a pickled training checkpoint of SANA-WM, a model for camera paths alone: "
                "open its folder with Load Model Folder or `framekiln world`, which convert it."
            )
        else:
            raise KilnError(f"{folder} has neither {DIT.subfolder} nor {PICKLE}: download the whole folder.")
    if spec := DIT.from_file(Checkpoint.open(file)):
        return spec
    raise KilnError(f"{file} does not hold a {DIT.title}: delete it and convert {PICKLE} again.")


def find_tokenizers(specs: Mapping[str, NetworkSpec], parents: Sequence[Path] = ()) -> dict[str, TokenizerFolder]:
    """For each text encoder that is there: among its own files, in a `tokenizer` folder beside it, or in `parents`."""
    wanted = {
        "text_encoder": ("tokenizer", "gemma2_tokenizer"),
        "refiner_text_encoder": ("refiner_tokenizer", "gemma3_tokenizer"),
    }
    found = {}
    for role, (key, shared_name) in wanted.items():
        if role in specs:
            path = specs[role].checkpoint.path
            home = path if path.is_dir() else path.parent
            # Gemma-2's and Gemma-3's vocabularies differ, so only an encoder's own folder is trusted without a name.
            own = [folder for folder in (home, path.with_name("tokenizer")) if (folder / "tokenizer.json").is_file()]
            if own and (path.is_dir() or path.name == "model.safetensors"):
                found[key] = TokenizerFolder((own[0].name,), (own[0].parent,))
            else:
                found[key] = TokenizerFolder((shared_name,), (path.parent, *parents))
    return found


def likely_mode(dit: NetworkSpec) -> str:
    """From a converted file's metadata, or else from the names of the file and its folder."""
    if (noted := dit.checkpoint.metadata.get(MODE_KEY)) in MODES:
        return str(noted)
    names = "/".join(dit.checkpoint.path.absolute().parts[-2:]).lower()
    return "streaming" if "stream" in names or "sana_dit" in names else "bidirectional"

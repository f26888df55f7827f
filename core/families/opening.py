"""From what the user names to a Model. Reads headers and configs, and weights only to convert them once."""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

from ..errors import KilnError
from ..limits import one_of
from ..model.base import Family, Part
from ..model.component import Component
from ..model.export import DEFAULTS
from ..model.model import Model
from ..progress import Progress, silent
from ..settings.model import PRECISIONS, TINY_MODELS, Defaults
from ..weights.checkpoint import Checkpoint, read_config
from ..weights.spec import NetworkSpec
from .registry import FAMILIES

ASSETS = Path(__file__).resolve().parents[2] / "assets"


def open_model(
    name: str | Path,
    files: Mapping[str, Path] | None = None,
    *,
    tokenizers: Sequence[Path] = (),
    precision: str = "auto",
    conversions: Path | None = None,
    progress: Progress = silent,
) -> Model:
    """`name` is a tiny model's name, a model folder or a DiT file. `files` adds or replaces parts, by role.

    `conversions` is as for `Family.open_folder`.
    """
    one_of("precision", precision, PRECISIONS)
    path = ASSETS / name if name in TINY_MODELS else Path(name)
    if not path.exists():
        raise KilnError(
            f"The model {path.absolute()} does not exist: give a DiT file, a diffusers folder or one of "
            f"{', '.join(TINY_MODELS)}."
        )
    folder = path if path.is_dir() else None
    family, specs = _from_folder(path, conversions, progress) if folder else _from_file(path)
    if precision == "fp16" and not family.parts["dit"].fp16_safe:
        raise KilnError(f"{family.title} is not known to stay within fp16's range: choose auto, bf16 or fp32.")
    for role, file in (files or {}).items():
        if role not in family.parts:
            raise KilnError(
                f"{family.title} has no {role.replace('_', ' ')}, but {file} was given as one: leave it out."
            )
        checkpoint = Checkpoint.open(file)
        part = family.parts[role]
        spec = _read(part, checkpoint)
        if spec is None:
            raise KilnError(f"{file} holds {_describe(checkpoint)}, but {family.title} needs the {part.title} here.")
        specs[role] = spec
    parents = (*([folder] if folder else []), *(p for root in tokenizers for p in (root, root / "comfy/text_encoders")))
    return Model(
        family,
        path.resolve().name if folder else path.stem,
        {role: Component(spec) for role, spec in specs.items()},
        family.find_tokenizers(specs, parents),
        _defaults(family, specs["dit"], folder),
        precision,
    )


def _from_file(path: Path) -> tuple[Family, dict[str, NetworkSpec]]:
    """An all-in-one checkpoint also yields its encoders."""
    checkpoint = Checkpoint.open(path)
    for family in FAMILIES:
        if _read(family.parts["dit"], checkpoint):
            found = {role: spec for role, part in family.parts.items() if (spec := _read(part, checkpoint))}
            for role in family.denoiser_roles:
                if role not in found:
                    raise KilnError(
                        f"{path} holds a DiT without the {family.parts[role].title}: "
                        f"use a complete {family.title} file."
                    )
            return family, found
    raise KilnError(f"{path} holds {_describe(checkpoint)}, but the diffusion model of {_titles()} is needed here.")


def _read(part: Part, checkpoint: Checkpoint) -> NetworkSpec | None:
    try:
        return part.from_file(checkpoint)
    except (ValueError, IndexError, ZeroDivisionError) as error:
        raise KilnError(
            f"{checkpoint.path} has the names of a {part.title} but not its shapes: download it again."
        ) from error


def _from_folder(folder: Path, conversions: Path | None, progress: Progress) -> tuple[Family, dict[str, NetworkSpec]]:
    for family in FAMILIES:
        if own := family.open_folder(folder, conversions, progress):
            return family, own
    if not (folder / "transformer").is_dir():
        raise KilnError(f"{folder} has no transformer folder: choose the top folder of a diffusers model.")
    kind = read_config(folder / "transformer/config.json").get("_class_name")
    for family in FAMILIES:
        if kind == family.diffusers_class:
            found = {}
            for role, part in family.parts.items():
                if (home := folder / part.subfolder).is_dir():
                    found[role] = part.from_folder(Checkpoint.open(home), read_config(home / "config.json"))
                elif role not in family.start_roles or role == "vae":
                    raise KilnError(f"{folder} lacks {part.subfolder}, the {part.title}: download the whole folder.")
            return family, found
    raise KilnError(f"{folder} holds a {kind}, but a diffusers folder of {_titles()} is needed here.")


def _defaults(family: Family, dit: NetworkSpec, folder: Path | None) -> Defaults:
    """A saved file carries its own, since its new name need not tell them."""
    defaults = family.defaults(dit, folder)
    if DEFAULTS in dit.checkpoint.metadata:
        try:
            stored = json.loads(dit.checkpoint.metadata[DEFAULTS])
        except (ValueError, TypeError, RecursionError):
            stored = None
        defaults = _overridden(defaults, stored, dit.checkpoint.path)
    if folder and (file := folder / "framekiln.json").is_file():
        defaults = _overridden(defaults, read_config(file).get("defaults", {}), file)
    return defaults


def _overridden(defaults: Defaults, values: Any, file: Path) -> Defaults:
    known = {field.name: field.type for field in fields(Defaults) if field.type is not str}
    if not isinstance(values, dict) or not all(k in known and type(v) in (int, float) for k, v in values.items()):
        raise KilnError(f'"defaults" in {file} may hold only numbers for {", ".join(known)}: correct it.')
    for name, value in values.items():
        if known[name] in (int, int | None):
            if value % 1 != 0:
                raise KilnError(f"{name} is {value} in {file}: give a whole number.")
            values[name] = int(value)
    return replace(defaults, **values)


def _describe(checkpoint: Checkpoint) -> str:
    if any("lora_" in key for key in checkpoint.tensors):
        return "a LoRA"
    first = next(iter(checkpoint.tensors), None)
    unknown = f"an unknown model ({len(checkpoint.tensors)} tensors, such as {first})" if first else "no tensors"
    return next(_recognised(checkpoint), unknown)


def _recognised(checkpoint: Checkpoint) -> Iterator[str]:
    for part in (part for family in FAMILIES for part in family.parts.values()):
        try:
            if _read(part, checkpoint):
                yield f"the {part.title}"
        except KilnError:
            yield f"an unusable {part.title}"


def _titles() -> str:
    return " or ".join(family.title for family in FAMILIES)

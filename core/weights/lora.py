"""Reading a LoRA file for a model: all of it finds its place, or the file is refused."""

import hashlib
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from ..errors import KilnError
from ..report import Report
from .checkpoint import Checkpoint
from .factors import TITLES
from .lora_checks import (
    blocks_among,
    fails_its_hash,
    in_first_block,
    other_depth,
    records_depth,
    refuse_broken,
    refuse_unknown,
    unknown_kind,
)
from .lora_keys import Contents, Module, flat, readings, sort_keys
from .lora_modules import ModuleReader, Site, index_sites, site_name
from .peft_config import SIDECAR, has_unclaimed_sidecar, read_peft_config
from .updates import Update

__all__ = ["Lora", "Site", "Update", "flat", "index_sites", "read_lora", "report_loras"]


Sites = Mapping[str, Sequence[Site]]


@dataclass(frozen=True, eq=False)
class Lora:
    path: Path
    digest: str
    """Changes with whatever changes its effect, but for the strength."""
    strength: float
    updates: tuple[Update, ...]
    matched: int
    """Modules of the file that found a layer."""
    unused: tuple[str, ...]
    """Tensors for a part of the model that is not loaded."""
    notes: tuple[str, ...] = ()
    """What its user should know. Each finishes a sentence that starts with the file's name."""

    def summary(self) -> str:
        kinds = sorted({TITLES[update.kind] for update in self.updates if update.kind != "lora"})
        text = f"{self.matched} modules matched, strength {self.strength:g}"
        return f"{text} ({', '.join(kinds)})" if kinds else text

    def warnings(self, name: str) -> list[str]:
        return [f"{name} {note}" for note in self.notes]


def report_loras(loras: Sequence[Lora], report: Report) -> None:
    """A line for each, under as much of its path as tells it from the others, and its warnings."""
    paths = {lora.path for lora in loras}
    seen = Counter[Path]()
    for lora in loras:
        parts = lora.path.parts
        depth = 2
        while any(other.parts[-depth:] == parts[-depth:] for other in paths - {lora.path}):
            depth += 1
        name = Path(*parts[-depth:]).as_posix()
        seen[lora.path] += 1
        repeat = f" ({seen[lora.path]})" if seen[lora.path] > 1 else ""
        report.engaged[f"LoRA {name}{repeat}"] = lora.summary()
        for warning in lora.warnings(name):
            report.note(warning)


def read_lora(
    path: Path,
    sites: Sites,
    strength: float,
    model: str,
    *,
    blocks: int | None = None,
    absent: Mapping[str, str] | None = None,
) -> Lora:
    """`model` is its title and `blocks` its depth. `absent` has the titles of parts not loaded, by their prefix."""
    file = Checkpoint.open(path)
    contents = sort_keys(file.tensors, sites)
    placed = [module for module in contents.modules if site_name(module) in sites]
    strays = [module for module in contents.modules if site_name(module) not in sites]
    if not any(module.target in sites for module in contents.modules):
        _refuse_deeper(file, strays, sites)
        _refuse_unknown_kind(file, contents, sites)
        example = f", such as {next(iter(file.tensors))}," if file.tensors else ""
        missing = f", or load its {' and '.join(sorted(set(absent.values())))}" if absent else ""
        raise KilnError(
            f"None of the {len(file.tensors)} tensors in {path}{example} is a LoRA weight for {model}: "
            f"choose a LoRA, LoKr or LoHa that was trained for {model}{missing}."
        )
    refuse_unknown(file, contents.unknown)
    refuse_broken(file, contents, placed)
    reader = ModuleReader(file, read_peft_config(file), strength)
    updates = reader.updates([(module, sites[site_name(module)]) for module in placed])
    depth_is_known = records_depth(file, blocks)
    waiting = _for_absent_parts(file, strays, sites, absent or {})

    notes = [
        *([] if depth_is_known else _doubts_about_depth(placed, sites)),
        *(f"also changes the {part}, which is not loaded: that part of it is not used." for part in waiting),
        *notes_on_the_file(file, [*contents.unknown, *contents.inert], reader),
        *reader.notes(),
    ]
    digest = file.digest
    if reader.config_scales or any(update.kind in ("dora", "diff") for update in updates):
        # A config may lie outside the file, and what was cached from such a file's factors alone is not its effect.
        digest = hashlib.sha256(f"{digest} {sorted(reader.config_scales.items())}".encode()).hexdigest()
    unused = tuple(key for keys in waiting.values() for key in keys)
    return Lora(path, digest, strength, tuple(updates), len({m.target for m in placed}), unused, tuple(notes))


def _for_absent_parts(
    file: Checkpoint, unplaced: Sequence[Module], sites: Sites, absent: Mapping[str, str]
) -> dict[str, list[str]]:
    """These modules' keys by the part that they are for. Raises if one is for none of them."""
    waiting: dict[str, list[str]] = defaultdict(list)
    strays = []
    for module in unplaced:
        names = list(readings(module.name))
        if part := next((part for start, part in absent.items() if any(n.startswith(start) for n in names)), None):
            waiting[part] += module.keys.values()
        else:
            strays.append(module)
    if not strays:
        return dict(waiting)
    _refuse_deeper(file, strays, sites)
    raise KilnError(
        f"{file.path} has {len(strays)} modules that this model has no place for, such as {strays[0].example}, and "
        "the rest alone would give another result: choose a LoRA that was made for this model."
    )


def _refuse_deeper(file: Checkpoint, strays: Sequence[Module], sites: Sites) -> None:
    """For modules that would have a place if their stack of blocks were longer."""
    names = (name for module in strays for name in readings(module.name) if in_first_block(name) in sites)
    stacks = blocks_among(sites)
    for stack, numbers in blocks_among(names).items():
        if max(numbers) > max(stacks[stack]):
            raise other_depth(file, f"is for a model of {max(numbers) + 1} blocks or more", max(stacks[stack]) + 1)


def _refuse_unknown_kind(file: Checkpoint, contents: Contents, sites: Sites) -> None:
    """For a file that names this model's layers, and is neither a whole model nor an adapter of a kind we know."""
    for key in contents.unknown:
        module, _, tensor = key.removesuffix(".weight").rpartition(".")
        if tensor != "bias" and any(name in sites for name in readings(module)):
            raise unknown_kind(file, key)


def _doubts_about_depth(placed: Sequence[Module], sites: Sites) -> Iterable[str]:
    stacks = blocks_among(name for name, own in sites.items() if own[0].role == "dit")
    for stack, numbers in blocks_among(module.target for module in placed).items():
        if stack in stacks and len(numbers) > 1 and max(numbers) < max(stacks[stack]):
            yield (
                f"reaches only the first {max(numbers) + 1} of this model's {max(stacks[stack]) + 1} blocks: "
                "if it was made for a shallower model, it changes the wrong ones."
            )


def notes_on_the_file(file: Checkpoint, spare: Sequence[str], reader: ModuleReader) -> Iterable[str]:
    if fails_its_hash(file):
        yield (
            "does not match the SHA-256 that it carries, so it is damaged or was edited since: "
            "if its results look wrong, download it again."
        )
    if spare:
        yield f"has {len(spare)} tensors that change no weight and are not used, such as {spare[0]}."
    if reader.lacks_alpha and has_unclaimed_sidecar(file.path):
        yield (
            f"has no alpha, and the {SIDECAR} beside it is not read: "
            "if that is its config, name the file adapter_model.safetensors."
        )

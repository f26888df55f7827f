"""Which files a MODEL's patches came from. The host keeps no names, so the LoRAs that we apply are noted on it."""

import uuid
from collections.abc import Collection
from pathlib import Path
from typing import Any, NamedTuple

_ATTACHMENT = "framekiln_loras"


class _Applied(NamedTuple):
    file: Path
    strength: float
    patches: list[Any]
    """The very entries that the MODEL and its clones hold."""


def record_lora(before: Any, after: Any, file: Path, strength: float) -> None:
    added = [patch for key, patches in after.patches.items() for patch in patches[len(before.patches.get(key, ())) :]]
    after.set_attachments(_ATTACHMENT, (*_applied(before), _Applied(file, strength, added)))


def known_loras(patcher: Any) -> list[tuple[Path, float]]:
    return [(lora.file, lora.strength) for lora in _applied(patcher)]


def unknown_patches(patcher: Any) -> bool:
    """Whether other nodes have applied LoRAs or merges."""
    known = sum(len(lora.patches) for lora in _applied(patcher))
    return bool(patcher.injections) or sum(map(len, patcher.patches.values())) > known


def last_lora_fits(patcher: Any) -> bool:
    return bool(_applied(patcher)[-1].patches)


def without_loras(patcher: Any, files: Collection[Path]) -> Any:
    if not (unwanted := {id(patch) for lora in _applied(patcher) if lora.file in files for patch in lora.patches}):
        return patcher
    clone = patcher.clone()
    kept = {key: [patch for patch in patches if id(patch) not in unwanted] for key, patches in clone.patches.items()}
    clone.patches, clone.patches_uuid = {key: patches for key, patches in kept.items() if patches}, uuid.uuid4()
    clone.set_attachments(_ATTACHMENT, tuple(lora for lora in _applied(patcher) if lora.file not in files))
    return clone


def _applied(patcher: Any) -> tuple[_Applied, ...]:
    return patcher.get_attachment(_ATTACHMENT) or ()

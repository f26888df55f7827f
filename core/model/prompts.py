"""Recent prompts are remembered, so that a new seed doesn't bring the text encoder back to the GPU."""

from collections.abc import Callable, Sequence
from typing import TypeVar

import torch

from ..progress import Progress
from ..report import Report, printable
from .base import Loaded
from .model import Model

_REMEMBERED = 16

Encoded = TypeVar("Encoded")


def encode_texts(
    model: Model,
    roles: Sequence[str],
    texts: Sequence[tuple[Callable[[Loaded, str, Report], Encoded], str]],
    device: torch.device,
    progress: Progress,
    report: Report,
    *,
    keep: bool = True,
) -> list[Encoded]:
    """Each text comes with the function that encodes it. A remembered text is reported like a new one."""
    encoder = model.identity(roles), model.arithmetic(roles, device)
    wanted = [((encoder, encode.__qualname__, text), encode, text) for encode, text in texts]
    placement = model.placement(device, report=report, roles=roles)
    for role in roles:
        placement.quantization(role, model.components[role])
    if unknown := {key: (encode, text) for key, encode, text in wanted if key not in model.prompts}:
        with model.use(roles, device, progress, keep=keep, report=report) as loaded:
            for key, (encode, text) in unknown.items():
                own = Report()
                if printable(text) != text:
                    own.note("A prompt is not valid Unicode, and a question mark stands for what could not be read.")
                model.prompts[key] = encode(loaded, text, own), own.notes
    results = []
    for key, _, _ in wanted:
        model.prompts[key] = encoded, notes = model.prompts.pop(key)  # It is now the most recent.
        results.append(encoded)
        for note in notes:
            report.note(note)
    for old in list(model.prompts)[:-_REMEMBERED]:
        del model.prompts[old]
    return results

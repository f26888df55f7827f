"""A walk's prompts, encoded. Recent ones are remembered, so that a new path or seed loads no text encoder."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace

from torch import Tensor

from ..families.sana_wm.parts.dit import REFINER_TEXT_ROLES
from ..families.sana_wm.prompt import encode_negative, encode_prompt
from ..families.sana_wm.refiner import encode_refiner_prompt
from ..model.base import Loaded
from ..progress import Progress
from ..report import Report
from .plan import WorldPlan

_REMEMBERED = 16
_Encode = Callable[[Loaded, str, Report], Tensor]


def encode_prompts(plan: WorldPlan, progress: Progress) -> list[Tensor]:
    """The prompt, then the negative prompt if the run is guided."""
    texts: dict[_Encode, str] = {encode_prompt: plan.request.prompt}
    if plan.job.settings.guided:
        texts[encode_negative] = plan.request.negative
    return _encode(plan, ["text_encoder"], "tokenizer", texts, progress, keep=True)


def encode_for_refiner(plan: WorldPlan, progress: Progress) -> Tensor:
    """Its text encoder is too large to wait in RAM afterwards."""
    texts: dict[_Encode, str] = {encode_refiner_prompt: plan.request.prompt}
    return _encode(plan, REFINER_TEXT_ROLES, "refiner_tokenizer", texts, progress, keep=False)[0]


def _encode(
    plan: WorldPlan,
    roles: Sequence[str],
    tokenizer: str,
    texts: Mapping[_Encode, str],
    progress: Progress,
    *,
    keep: bool,
) -> list[Tensor]:
    model, report = replace(plan.model, tokenizers={tokenizer: plan.model.tokenizers[tokenizer]}), plan.report
    encoder, stage = (
        (model.identity(roles), model.arithmetic(roles, plan.device)),
        model.stage(plan.device, report=report),
    )
    for role in roles:  # Reports the quantization of a remembered prompt too.
        stage.quantization(role, model.components[role])
    encoded, loaded = [], None
    with ExitStack() as stack:
        for encode, text in texts.items():
            key, notes = (encoder, encode.__name__, text), len(report.notes)
            if (tensors := model.prompts.pop(key, None)) is None:
                loaded = loaded or stack.enter_context(
                    model.use(roles, plan.device, progress, keep=keep, report=report)
                )
                tensors = {"states": encode(loaded, text, report)}
            if len(report.notes) == notes:  # A prompt that was cut short has to say so every time.
                model.prompts[key] = tensors
            encoded.append(tensors["states"])
    for old in list(model.prompts)[:-_REMEMBERED]:
        del model.prompts[old]
    return encoded

"""A walk's prompts, encoded."""

from dataclasses import replace

from torch import Tensor

from ..families.sana_wm.parts.roles import REFINER_TEXT_ROLES
from ..families.sana_wm.prompt import encode_negative, encode_prompt
from ..families.sana_wm.refiner import encode_refiner_prompt
from ..model.model import Model
from ..model.prompts import encode_texts
from ..progress import Progress
from .plan import WorldPlan


def encode_prompts(plan: WorldPlan, progress: Progress) -> list[Tensor]:
    """The prompt, then the negative prompt if the run is guided."""
    texts = [(encode_prompt, plan.request.prompt)]
    if plan.workload.settings.guided:
        texts.append((encode_negative, plan.request.negative))
    model = _with_only(plan.model, "tokenizer")
    return encode_texts(model, ["text_encoder"], texts, plan.device, progress, plan.report)


def encode_for_refiner(plan: WorldPlan, progress: Progress) -> Tensor:
    """Its text encoder is too large to wait in RAM afterwards."""
    texts = [(encode_refiner_prompt, plan.request.prompt)]
    model = _with_only(plan.model, "refiner_tokenizer")
    return encode_texts(model, REFINER_TEXT_ROLES, texts, plan.device, progress, plan.report, keep=False)[0]


def _with_only(model: Model, tokenizer: str) -> Model:
    """So that turning the refiner on or off leaves the other encoder's identity as it is."""
    return replace(model, tokenizers={tokenizer: model.tokenizers[tokenizer]})

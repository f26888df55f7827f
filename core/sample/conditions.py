"""A request's prompts and start image, encoded."""

import numpy as np
import torch

from ..data.pixels import fit
from ..model import vae
from ..model.base import Tensors
from ..model.memory import with_room_for_text
from ..model.model import Model
from ..progress import Progress
from ..report import Report
from ..settings.request import Request

_REMEMBERED_PROMPTS = 16


def encode_conditions(
    model: Model, request: Request, device: torch.device, progress: Progress, report: Report | None = None
) -> list[Tensors]:
    """The prompt's condition, then the negative prompt's unless CFG is 1."""
    texts = [request.prompt] if request.cfg == 1 else [request.prompt, request.negative]
    conditions, start = _encode_prompts(with_room_for_text(model, device), texts, device, progress, report), {}
    if request.start_image is not None:
        assert request.width and request.height
        frame = torch.from_numpy(np.array(fit(request.start_image, (request.width, request.height))))
        with model.use(model.family.start_roles, device, progress, precision=request.vae.precision) as loaded:
            start = vae.encode_start(model, loaded, vae.to_signed(frame[None]), request.vae)
    return [condition | start for condition in conditions]


def _encode_prompts(
    model: Model, texts: list[str], device: torch.device, progress: Progress, report: Report | None
) -> list[Tensors]:
    """Recent prompts are remembered, so that a new seed doesn't bring the text encoder back to the GPU."""
    roles, memo = model.family.text_roles, model.prompts
    encoder = model.identity(roles), model.arithmetic(roles, device)
    stage = model.stage(device, report=report)
    for role in roles:  # A remembered prompt was quantized all the same.
        stage.quantization(role, model.components[role])
    if unknown := [text for text in texts if (encoder, text) not in memo]:
        with model.use(roles, device, progress, report=report) as loaded:
            memo |= {(encoder, text): model.family.encode_text(loaded, text, weighted=True) for text in unknown}
    conditions = [memo.setdefault((encoder, text), memo.pop((encoder, text))) for text in texts]
    for key in list(memo)[:-_REMEMBERED_PROMPTS]:
        del memo[key]
    return conditions

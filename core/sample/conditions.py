"""A request's prompts and start image, encoded."""

import numpy as np
import torch

from ..data.pixels import fit
from ..model import vae
from ..model.base import Loaded, Tensors
from ..model.memory import with_room_for_text
from ..model.model import Model
from ..model.prompts import encode_texts
from ..progress import Progress
from ..report import Report
from ..settings.framing import describe_crop
from ..settings.request import Request


def encode_conditions(
    model: Model, request: Request, device: torch.device, progress: Progress, report: Report | None = None
) -> list[Tensors]:
    """The prompt's condition, then the negative prompt's unless CFG is 1."""

    def encode(loaded: Loaded, text: str, report: Report) -> Tensors:
        return model.family.encode_text(loaded, text, weighted=True)

    report = report or Report()
    prompts = [request.prompt] if request.cfg == 1 else [request.prompt, request.negative]
    for prompt in prompts:
        model.check_text(prompt, weighted=True)
    texts = [(encode, prompt) for prompt in prompts]
    conditions = encode_texts(
        with_room_for_text(model, device), model.family.text_roles, texts, device, progress, report
    )
    start = {}
    if request.start_image is not None:
        assert request.width and request.height
        size = request.width, request.height
        if crop := describe_crop(request.start_image.size, size, model.media.size_step):
            report.note(crop)
        frame = torch.from_numpy(np.array(fit(request.start_image, size)))
        with model.use(model.family.start_roles, device, progress, precision=request.vae.precision) as loaded:
            start = vae.encode_start(model, loaded, vae.to_signed(frame[None]), request.vae, report)
    return [condition | start for condition in conditions]

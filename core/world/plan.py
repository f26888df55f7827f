"""Everything about a walk that can be settled, or refused, before any weights load."""

from dataclasses import dataclass, replace

import torch
from PIL import Image

from ..errors import KilnError
from ..families.sana_wm.camera.path import CameraPath
from ..families.sana_wm.family import SanaWm
from ..families.sana_wm.parts.convert import MODE_KEY
from ..families.sana_wm.parts.folders import STREAMING_HOMES, find_tokenizers, likely_mode
from ..families.sana_wm.parts.roles import REFINER_ROLES, check_fit
from ..families.sana_wm.start import check_picture
from ..model.model import Model
from ..report import Report
from ..sample.guidance import CFG_PARALLEL
from ..settings.framing import describe_crop
from ..settings.sana_wm import CELL
from ..settings.world import WorldRequest
from ..wording import advice
from .memory import WorldWorkload, fitted


@dataclass(frozen=True)
class WorldPlan:
    model: Model
    """With the offload that makes the workload fit."""
    request: WorldRequest
    picture: Image.Image
    camera: CameraPath
    workload: WorldWorkload
    device: torch.device
    report: Report


def plan_walk(
    model: Model, request: WorldRequest, picture: Image.Image, camera: CameraPath, device: torch.device
) -> WorldPlan:
    if not isinstance(model.family, SanaWm):
        raise KilnError(
            f"{model.name} is {model.family.title}, which takes no camera path: load a {SanaWm.title} model, "
            "or use Sampler or `framekiln sample`."
        )
    settings = request.settings(model.defaults, likely_mode(model.spec("dit")))
    tile = model.defaults.vae_tile if request.vae_tile is None else request.vae_tile
    workload = WorldWorkload(settings, settings.length(len(camera)), request.refine, tile)
    report = Report(defaults=_defaults(request, workload))
    check_picture(picture, settings)
    if crop := describe_crop(picture.size, (settings.width, settings.height), CELL):
        report.note(crop)
    model, workload = fitted(_complete(model, request.refine), workload, device, report)
    _report_model(model, workload, report)
    _report_unused(model, request, workload, report)
    return WorldPlan(model, request, picture, camera, workload, device, report)


def _defaults(request: WorldRequest, workload: WorldWorkload) -> dict[str, object]:
    """Of the settings that this mode reads."""
    settings = workload.settings
    used: dict[str, object] = {"width": settings.width, "height": settings.height, "frames": workload.frames}
    if not settings.streaming:
        used |= {"steps": settings.steps, "cfg": settings.cfg, "shift": settings.shift}
    return {name: value for name, value in used.items() if getattr(request, name) is None}


def _complete(model: Model, refine: bool) -> Model:
    roles = ["dit", "vae", "text_encoder", *(REFINER_ROLES if refine else ())]
    for role in roles:
        if role not in model.components:
            part = model.family.parts[role]
            flag = f"--{role.replace('_', '-')}"
            if role in REFINER_ROLES:
                other = advice(nodes="turn refine off", command=f"pass {flag}, or leave --refine out")
            elif role == "text_encoder":
                other = advice(nodes="choose its file as the loader's text_encoder", command=f"pass {flag}")
            else:
                other = advice(nodes=f"choose its file as {role} in Load Model", command=f"pass {flag}")
            raise KilnError(
                f"{model.name} was loaded without the {part.title}: put it in the model's folder as "
                f"{STREAMING_HOMES[role]} or {part.subfolder}, or {other}."
            )
    specs = {role: model.spec(role) for role in roles}
    needed = {name: model.tokenizers.get(name, folder) for name, folder in find_tokenizers(specs).items()}
    model = replace(model, tokenizers=needed)
    model.check(roles)
    check_fit(specs)
    return model


def _report_model(model: Model, workload: WorldWorkload, report: Report) -> None:
    dit = model.spec("dit")
    if MODE_KEY in dit.checkpoint.metadata:
        report.engaged["converted checkpoint"] = str(dit.checkpoint.path)
    if (likely := likely_mode(dit)) != workload.settings.mode:
        report.note(f"{model.name} seems to be the {likely} model, and each mode is trained as a model of its own.")
    if not workload.refine:
        present = all(role in model.components for role in REFINER_ROLES)
        report.not_engaged["refiner"] = "refine is off" if present else f"{model.name} has none"


def _report_unused(model: Model, request: WorldRequest, workload: WorldWorkload, report: Report) -> None:
    if workload.settings.streaming:
        if model.step_cache:
            report.not_engaged[model.step_cache.method] = (
                "streaming is distilled to four steps a chunk and needs every one; it serves the bidirectional mode"
            )
        if given := [name for name in ("negative", "steps", "cfg", "shift") if getattr(request, name)]:
            report.not_engaged[", ".join(given)] = "streaming has one fixed schedule and no guidance"
    elif request.negative and not workload.settings.guided:
        report.not_engaged["negative"] = "at CFG 1 there is no guidance"
    if model.accel.cfg_parallel != "off":
        report.not_engaged[CFG_PARALLEL] = (
            "SANA-WM takes both prompts in one batch" if workload.settings.guided else "this run has only one branch"
        )
    if workload.vae_tile and workload.causal(model):
        report.not_engaged["VAE tiles"] = "the causal decode takes one latent frame at a time instead"

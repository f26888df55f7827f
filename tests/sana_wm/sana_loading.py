import torch

from framekiln.core.families.sana_wm.camera.path import CameraPath
from framekiln.core.families.sana_wm.parts.folders import find_tokenizers
from framekiln.core.families.sana_wm.parts.roles import check_fit
from framekiln.core.families.sana_wm.prompt import encode_negative, encode_prompt
from framekiln.core.families.sana_wm.shot import Shot
from framekiln.core.families.sana_wm.start import encode_start
from framekiln.core.model.base import Loaded
from framekiln.core.progress import silent
from framekiln.core.settings.sana_wm import WorldSettings
from framekiln.core.settings.world import WorldRequest
from framekiln.core.world.plan import plan_walk
from framekiln.core.world.walk import walk

PROMPT, NEGATIVE, FOV = "A path through a pine forest.", "blurry", 64.0


def load(specs, dtype=torch.float32, device="cpu"):
    check_fit(specs)
    nets = {role: spec.load(dtype, torch.device(device)) for role, spec in specs.items()}
    tokenizers = {name: folder.tokenizer for name, folder in find_tokenizers(specs).items()}
    return Loaded(nets, torch.device(device), dtype, tokenizers)


def only(loaded, *roles):
    return Loaded({role: loaded.nets[role] for role in roles}, loaded.device, loaded.dtype, loaded.tokenizers)


def make_shot(loaded, picture, actions, **options):
    """Each step is given only the networks that it says it needs."""
    settings, text = WorldSettings(**{"width": 96, "height": 64, "seed": 3} | options), only(loaded, "text_encoder")
    start = encode_start(only(loaded, "vae"), picture, settings)
    negative = encode_negative(text, NEGATIVE) if settings.guided else None
    return Shot(settings, CameraPath.from_actions(actions, FOV), start, encode_prompt(text, PROMPT), negative)


def planned(model, picture, actions="w-24", *, device="cpu", **options):
    request = WorldRequest(**{"prompt": PROMPT, "width": 96, "height": 64, "seed": 3} | options)
    return plan_walk(model, request, picture, CameraPath.from_actions(actions, FOV), torch.device(device))


def walked(model, picture, actions="w-24", *, profiles=None, progress=silent, **options):
    """The video and the result, by the route that the node and the command take."""
    pieces = []
    result = walk(planned(model, picture, actions, **options), pieces.append, profiles=profiles, progress=progress)
    return torch.cat(pieces), result

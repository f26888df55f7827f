"""Small datasets, model files and command-line calls for tests."""

import json
import random
import subprocess
import sysconfig
from pathlib import Path

import torch
from safetensors.torch import save_file

from framekiln.core.cache.builder import build_cache
from framekiln.core.cli.main import main
from framekiln.core.data.load import load_dataset
from framekiln.core.demo import shapes
from framekiln.core.families.anima import parts as anima
from framekiln.core.families.hunyuan15 import names as hunyuan
from framekiln.core.families.opening import open_model
from framekiln.core.media.writer import write_mp4
from framekiln.core.pipeline.encoders import FamilyEncoders
from framekiln.core.pipeline.trainable import FamilyTrainable
from framekiln.core.progress import silent
from framekiln.core.report import Report
from framekiln.core.settings.cache import CacheSettings
from framekiln.core.settings.dataset import DatasetOptions
from framekiln.core.train.adapter.adapter import Adapter
from framekiln.core.train.adapter.layers import chosen_layers
from framekiln.core.train.loop import train
from framekiln.core.train.plan import plan_run

CPU = torch.device("cpu")
FRAMEKILN = str(Path(sysconfig.get_path("scripts"), "framekiln"))


def pictures(folder, count=4, size=(64, 64)):
    folder.mkdir(parents=True, exist_ok=True)
    for n in range(count):
        colour, shape = list(shapes.COLOURS)[n % 6], shapes.SHAPES[n // 6 % 3]
        shapes.picture(random.Random(n), colour, shape, size).save(folder / f"{n}.png")
        (folder / f"{n}.txt").write_text(shapes.caption(colour, shape))
    return folder


def clips(folder, count=3):
    folder.mkdir(parents=True, exist_ok=True)
    for n, colour in enumerate(list(shapes.COLOURS)[:count]):
        write_mp4(folder / f"{n}.mp4", shapes.clip(random.Random(n), colour, "circle", "left"), 24)
        (folder / f"{n}.txt").write_text(shapes.caption(colour, "circle", "left"))
    return folder


def cached(model, source, folder, settings=None, **options):
    encoders = FamilyEncoders(model, CPU, (settings or CacheSettings()).vae)
    return build_cache(encoders, load_dataset(DatasetOptions(source, **options), model.media), folder, settings)


def training(model, cache, settings, run, report=None, progress=silent):
    """The events of a run on the CPU, as they come."""
    trainable = FamilyTrainable(model, CPU, cache.settings.vae)
    yield from train(trainable, plan_run(trainable, settings), cache, run, report or Report(), progress)


def adapter_for(model, settings, device=CPU):
    layers = chosen_layers(FamilyTrainable(model, device).layers(), settings, model.family.title)
    return Adapter(layers, settings.filled(model.defaults), device)


def in_file_naming(model, role, naming, prefix=""):
    """A loaded network's weights as a single file holds them."""
    pieces = {}
    for key, value in model.spec(role).load(torch.float32, CPU).named_parameters():
        source = naming(key)
        rows = value.data.roll(len(value) // 2, 0) if source.swapped else value.data
        pieces.setdefault(prefix + source.key, {})[source.part] = rows
    return {key: torch.cat([parts[part] for part in sorted(parts)]) for key, parts in pieces.items()}


def anima_tensors(prefix="net."):
    model = open_model("tiny-anima")
    adapter = in_file_naming(model, "adapter", anima.WeightSlice, prefix + "llm_adapter.")
    return in_file_naming(model, "dit", anima.dit_naming, prefix) | adapter


def hunyuan_tensors(naming=hunyuan.repackaged):
    return in_file_naming(open_model("tiny-hunyuan15"), "dit", naming)


def saved(tensors, path, metadata=None):
    path.parent.mkdir(parents=True, exist_ok=True)
    save_file({key: value.contiguous() for key, value in tensors.items()}, path, metadata)
    return path


def with_dit(name, path):
    """A tiny model whose DiT comes from this file."""
    return open_model(name, dict.fromkeys(open_model(name).family.denoiser_roles, path))


def command(capsys, *args, status=0):
    """Runs the command line in this process. Returns its JSON, or for a refusal its one line."""
    try:
        returned = main([*map(str, args), "--json"])
    except SystemExit as stop:
        returned = stop.code
    out, err = capsys.readouterr()
    assert returned == status, err
    if status != 2:
        return json.loads(out)
    lines = err.strip().splitlines()
    assert [line for line in lines if line.startswith("framekiln")] == lines[-1:] and "Traceback" not in err, err
    return lines[-1]


def run_process(*args, **settings):
    done = subprocess.run(list(map(str, args)), capture_output=True, text=True, **settings)
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
    return done.stdout

"""Anima at its real size with random weights: load, cache, train two steps, and compare with the stock LoRA loader.

Needs the reference layouts, a ComfyUI, about 6 GB of disk and 20 GB of RAM. Run it with `tests/support` on PYTHONPATH.
"""

import json
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import torch
from comfy_server import COMFYUI, Server, node
from kit import CPU, cached, pictures, training
from stock_files import random_layout

from framekiln.core.families.opening import open_model
from framekiln.core.sample.sampler import sample
from framekiln.core.settings.request import Request
from framekiln.core.settings.train import TrainSettings
from framekiln.core.train.run.folder import Run

PROMPT = "a red circle"


def resident_bytes(field: str) -> int:
    return 1024 * int(Path("/proc/self/status").read_text().split(f"{field}:")[1].split()[0])


def write_files(base: Path) -> tuple[Path, dict[str, Path]]:
    return random_layout("anima_dit", base / "models/diffusion_models/anima.safetensors", prefix="net."), {
        "text_encoder": random_layout("qwen3_06b", base / "models/text_encoders/qwen.safetensors"),
        "vae": random_layout("qwen_image_vae", base / "models/vae/vae.safetensors"),
    }


def ours(base: Path, dit: Path, others: dict[str, Path]) -> tuple[list[Any], dict[str, Any]]:
    model = open_model(dit, others, tokenizers=[COMFYUI])
    model.check(list(model.components))
    figures: dict[str, Any] = {}
    began, before = time.perf_counter(), resident_bytes("VmRSS")
    with model.use(model.family.denoiser_roles, CPU) as loaded:
        weights = sum(p.nbytes for net in loaded.nets.values() for p in net.parameters())
    figures["load_seconds"], began = time.perf_counter() - began, time.perf_counter()
    figures |= {"weights_gb": weights / 1e9, "load_peak_ratio": (resident_bytes("VmHWM") - before) / weights}
    cache = cached(model, pictures(base / "data", 2, (256, 256)), base / "cache", resolution=256)
    figures["cache_seconds"] = time.perf_counter() - began
    run = Run(base / "output/loras/full")
    events = list(training(model, cache, TrainSettings(steps=2, learning_rate=1e-3), run))
    figures["step_seconds"] = [event["seconds"] for event in events if event["event"] == "step"]
    figures["peak_ram_gb"] = resident_bytes("VmHWM") / 1e9
    request = Request(PROMPT, width=256, height=256, steps=1, cfg=1)
    plain, tuned = (sample(each, request, CPU).latent for each in (model, model.with_lora(run.lora)))
    figures["lora_effect"] = (tuned - plain).abs().max().item()
    return tuned.tolist(), figures


def stock(base: Path, figures: dict[str, Any]) -> torch.Tensor:
    settings = {"seed": 0, "steps": 1, "cfg": 1.0, "sampler_name": "euler", "scheduler": "simple", "denoise": 1.0}
    graph = {
        "unet": node("UNETLoader", unet_name="anima.safetensors", weight_dtype="default"),
        "lora": node("LoraLoaderModelOnly", model=["unet", 0], lora_name="full/lora.safetensors", strength_model=1.0),
        "clip": node("CLIPLoader", clip_name="qwen.safetensors", type="stable_diffusion"),
        "text": node("CLIPTextEncode", clip=["clip", 0], text=PROMPT),
        "empty": node("EmptyLatentImage", width=256, height=256, batch_size=1),
        "sample": node(
            "KSampler",
            model=["lora", 0],
            positive=["text", 0],
            negative=["text", 0],
            latent_image=["empty", 0],
            **settings,
        ),
        "save": node("ProbeSave", value=["sample", 0], name="latent"),
        "count": node("ProbePatches", model=["lora", 0]),
    }
    with Server(base) as server:
        figures["modules_matched"] = server.run(graph, 900)["count"]["patches"][0]
        figures["keys_not_loaded"] = server.log.read_text().count("lora key not loaded")
    return torch.load(base / "output/latent.pt", weights_only=True)["samples"]


def main(base: Path) -> None:
    # A process for each stage: memory that one frees would hide the next one's peak, and the host needs it all back.
    with ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as pool:
        files = pool.submit(write_files, base).result()
        latent, figures = pool.submit(ours, base, *files).result()
    print(json.dumps(figures), file=sys.stderr, flush=True)
    figures["difference"] = (stock(base, figures) - torch.tensor(latent)).abs().max().item()
    print(json.dumps(figures))
    sys.exit(figures["modules_matched"] != 280 or figures["keys_not_loaded"] or not figures["difference"] < 1e-3)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))

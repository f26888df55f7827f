"""The cache's size against sd-scripts', the 2D encode against diffusers' 3D one, and rechecking a large dataset."""

import io
import tempfile
import time
import tracemalloc
from functools import partial
from pathlib import Path

import numpy as np
import torch
from harness import DEVICE, finish, interleaved, relative_error
from models import DTYPE
from peers import TOLERANCE
from PIL import Image

from framekiln.core.cache.builder import build_cache
from framekiln.core.cache.index import Cache, index
from framekiln.core.cache.store import Store
from framekiln.core.data.load import load_dataset
from framekiln.core.families.anima import still
from framekiln.core.families.opening import open_model
from framekiln.core.model.base import compact
from framekiln.core.pipeline.encoders import FamilyEncoders
from framekiln.core.settings.cache import CacheSettings
from framekiln.core.settings.dataset import DatasetOptions

TOKENS = 55


def text_bytes(folder: Path) -> tuple[int, int]:
    """sd-scripts' file as it lays it out, and our entry, for one caption at the real width."""
    padded = {"prompt_embeds": np.zeros((512, 1024), np.float32), "attn_mask": np.zeros(512, np.int64)}
    padded |= {name: np.zeros(512, np.int32) for name in ("t5_input_ids", "t5_attn_mask")}
    np.savez(theirs := io.BytesIO(), **padded, caption_dropout_rate=np.float32(0))
    store = Store(folder)
    store.write("text/one", compact({"states": torch.randn(TOKENS, 1024), "t5_ids": torch.ones(TOKENS).int()}))
    return theirs.tell(), Path(store.path("text/one")).stat().st_size


@torch.no_grad()
def encode_seconds() -> tuple[dict[str, float], float]:
    from diffusers import AutoencoderKLQwenImage

    vae, pixels = AutoencoderKLQwenImage().to(DEVICE, DTYPE), torch.rand(1, 3, 256, 256).to(DEVICE, DTYPE) * 2 - 1
    cases = {
        "ours": lambda: still.encode(vae, pixels),
        "stock": lambda: vae.encode(pixels.unsqueeze(2)).latent_dist.mode()[:, :, 0],
    }
    error = relative_error(cases["ours"](), cases["stock"]())
    assert error < TOLERANCE, error
    return interleaved(cases, rounds=3, warmup=0), error


def recheck(folder: Path) -> Cache:
    """All that a second `framekiln cache` does, but for starting Python and importing."""
    model = open_model("tiny-anima")
    dataset = load_dataset(DatasetOptions(folder / "data"), model.media, memo_dir=folder / "cache/probes")
    return build_cache(FamilyEncoders(model, DEVICE), dataset, folder / "cache")


def fill(folder: Path, items: int) -> None:
    """Distinct pictures and captions. Their entries are written directly, as only the recheck is measured."""
    (data := folder / "data").mkdir(parents=True)
    for number in range(items):
        Image.new("RGB", (64, 64), (number % 256, number // 256, 0)).save(data / f"{number}.png")
        (data / f"{number}.txt").write_text(f"picture number {number}")
    time.sleep(2.5)  # The dataset does not trust the times of files that were written moments ago.
    model = open_model("tiny-anima")
    dataset = load_dataset(DatasetOptions(data), model.media, memo_dir=folder / "cache/probes")
    cache = index(FamilyEncoders(model, DEVICE), dataset, Store(folder / "cache"), CacheSettings())
    for key in cache.needed():
        cache.store.write(key, {"values": torch.zeros(1024)})
    assert recheck(folder).reused == {"latents": items, "text": items}


def recheck_bytes(folder: Path) -> int:
    tracemalloc.start()
    recheck(folder)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak


def main(folder: Path) -> None:
    (theirs, ours), (encoding_seconds, error) = text_bytes(folder), encode_seconds()
    sizes = {"1000": folder / "small", "10000": folder / "large"}
    for items, place in sizes.items():
        fill(place, int(items))
    seconds = interleaved({items: partial(recheck, place) for items, place in sizes.items()}, rounds=3, warmup=0)
    memory = {items: recheck_bytes(place) / 2**20 for items, place in sizes.items()}
    finish(
        text_size_ratio=theirs / ours,
        vae_speedup=encoding_seconds["stock"] / encoding_seconds["ours"],
        recheck_seconds=seconds["10000"],
        recheck_time_growth=seconds["10000"] / seconds["1000"],
        recheck_memory_growth=memory["10000"] / memory["1000"],
        text_bytes={"sd_scripts": theirs, "ours": ours},
        vae_seconds=encoding_seconds,
        vae_error=error,
        recheck_mib=memory,
    )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))

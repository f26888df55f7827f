"""tiny-stock learns an edit from a folder of pairs: the reference's shape, where it is, in blue."""

import random
from dataclasses import replace

import numpy as np
import torch
from task_files import SIDE, data_in, trainable

# isort: split
import comfy.sample
from comfy_extras.nodes_edit_model import ReferenceLatent
from pack.core.demo import shapes
from pack.core.demo.judge import colour_of, ink
from pack.core.pipeline.training import train_lora
from pack.core.settings.train import TrainSettings
from pack.nodes.host.stock.model import StockModel
from pack.nodes.host.stock.tiny import load_tiny_stock

INSTRUCTION = "recolour it"


def pairs(seed, count):
    rng = random.Random(seed)
    for _ in range(count):
        radius = rng.uniform(0.22, 0.36) * SIDE
        x, y = (rng.uniform(radius + 2, SIDE - radius - 2) for _ in range(2))
        colour = shapes.COLOURS[rng.choice([name for name in shapes.COLOURS if name != "blue"])]
        before = shapes.Figure(rng.choice(shapes.SHAPES), colour, x, y, radius)
        yield [shapes.draw([each], (SIDE, SIDE)) for each in (before, replace(before, colour=shapes.COLOURS["blue"]))]


def edited(stock, patcher, references):
    prompt = stock.clip.encode_from_tokens_scheduled(stock.clip.tokenize(INSTRUCTION))
    latent = stock.vae.encode(torch.from_numpy(references).float())
    (prompt,) = ReferenceLatent.execute(prompt, {"samples": latent})
    noise = comfy.sample.prepare_noise(latent, 0)
    result = comfy.sample.sample(patcher, noise, 10, 1.0, "euler", "simple", prompt, prompt, latent * 0)
    return stock.vae.decode(result).numpy()


def is_right(result, wanted):
    """Blue, and covering at least three quarters of what either covers."""
    found, shape = ink(result), ink(wanted)
    return colour_of(result) == "blue" and (found & shape).sum() >= 0.75 * (found | shape).sum()


@torch.inference_mode()
def test_an_edit_lora_recolours_held_out_references(tmp_path):
    (tmp_path / "data/references").mkdir(parents=True)
    for number, (before, after) in enumerate(pairs(0, 60)):
        before.save(tmp_path / f"data/references/{number}.png")
        after.save(tmp_path / f"data/{number}.png")
        (tmp_path / f"data/{number}.txt").write_text(INSTRUCTION)
    stock = StockModel(*load_tiny_stock())
    settings = TrainSettings(steps=300, schedule="cosine", gradient_checkpointing=False, save_every=0)
    trained = train_lora(trainable(stock), data_in(tmp_path, stock, batch_size=4), settings, tmp_path / "run")

    references, wanted = np.array(list(pairs(1, 40))).swapaxes(0, 1) / 255
    results = [edited(stock, model.patcher, references) for model in (stock, stock.with_lora(trained.run.lora))]
    np.save(tmp_path / "pictures.npy", [references, wanted, *results])
    before, after = (sum(map(is_right, each, wanted)) for each in results)
    print(f"right edits of {len(wanted)}: {before} -> {after}")
    assert before <= 0.2 * len(wanted) and after >= 0.8 * len(wanted)

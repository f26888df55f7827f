"""Train tiny-anima from nothing: `python scripts/tiny/anima.py assets/tiny-anima`."""

import random
import sys
from pathlib import Path
from typing import Any

import numpy as np
import torch
from common import fit, flow_batch, save, save_index, to_tensor, tokenizer
from diffusers import AnimaTextConditioner, AutoencoderKLQwenImage, CosmosTransformer3DModel
from torch import Tensor, nn
from torch.nn import functional
from transformers import Qwen3Config, Qwen3Model

from framekiln.core.demo import shapes
from framekiln.core.families.anima import still

SIZES = ((64, 64), (64, 64), (64, 64), (48, 80), (80, 48))
KINDS = [(colour, shape) for colour in shapes.COLOURS for shape in shapes.SHAPES]


def clutter(rng: random.Random, side: int) -> np.ndarray:
    """Overlapping shapes in any colour, so that the VAE learns more than its DiT will ever draw."""

    def colour() -> shapes.Colour:
        if rng.random() < 0.6:
            return rng.choice([*shapes.COLOURS.values(), shapes.PAPER])
        return (rng.randrange(256), rng.randrange(256), rng.randrange(256))

    paper = shapes.PAPER if rng.random() < 0.7 else colour()
    figures = [
        shapes.Figure(
            rng.choice(shapes.SHAPES), colour(), rng.uniform(0, side), rng.uniform(0, side), rng.uniform(7, 26)
        )
        for _ in range(rng.choice((1, 1, 2, 3)))
    ]
    return np.asarray(shapes.draw(figures, (side, side), paper))


def train_vae(rng: random.Random) -> Any:
    vae = AutoencoderKLQwenImage(base_dim=16, dim_mult=[1, 2, 2, 2], num_res_blocks=1)
    for module in vae.modules():
        if isinstance(module, nn.Conv3d):
            # Stills never meet the earlier time slices; zeros there also keep the repository small.
            module.weight.data[:, :, :-1] = 0

    def loss() -> Tensor:
        pixels = to_tensor(np.stack([clutter(rng, 32) for _ in range(12)]))
        latent = still.encode(vae, pixels)
        error = still.decode(vae, latent + 0.15 * torch.randn_like(latent)) - pixels
        return error.square().mean() + 0.3 * error.abs().mean() + 2e-3 * latent.square().mean()

    fit("vae", vae, loss, 3000, 3e-3)
    return vae.half().float().requires_grad_(False)


def encode_world(rng: random.Random, vae: Any) -> dict[tuple[int, int], Tensor]:
    """Model-space latents per size. Row i shows KINDS[i % len(KINDS)]."""
    raw = {}
    for size in dict.fromkeys(SIZES):
        batches = [
            np.stack([shapes.picture(rng, *kind, size) for kind in KINDS]) for _ in range(100 * SIZES.count(size))
        ]
        raw[size] = torch.cat([still.encode(vae, to_tensor(batch)) for batch in batches])
    std, mean = torch.std_mean(raw[SIZES[0]], dim=(0, 2, 3), keepdim=True)
    std = std.clamp_min(0.5 * std.max())  # Quiet channels stay quiet, so the DiT spends little on them.
    vae.register_to_config(latents_mean=mean.flatten().tolist(), latents_std=std.flatten().tolist())
    return {size: ((latent - mean) / std).unsqueeze(2) for size, latent in raw.items()}


def phrase(rng: random.Random, colour: str, shape: str) -> str:
    """Some captions carry a nonsense word, so that unknown words don't derail the model."""
    if rng.random() < 0.1:
        return ""
    noise = "".join(rng.choices("abcdefghijklmnopqrstuvwxyz", k=rng.randint(2, 4)))
    plain = shapes.caption(colour, shape)
    return rng.choice([plain] * 4 + [f"{colour} {shape}", f"{noise}, {plain}", f"a {colour} {noise}"])


def padded(rows: list[list[int]]) -> tuple[Tensor, Tensor]:
    ids = nn.utils.rnn.pad_sequence([torch.tensor(row) for row in rows], batch_first=True)
    return ids, torch.arange(ids.shape[1]) < torch.tensor([len(row) for row in rows])[:, None]


def main(out: Path) -> None:
    torch.manual_seed(0)
    rng = random.Random(0)
    vae = train_vae(rng)
    world = encode_world(rng, vae)
    save(out / "vae", vae)

    corpus = [text for c, s in KINDS for text in (shapes.caption(c, s), f"{c} {s}")]
    qwen_ids, t5_ids = tokenizer(corpus, ["<|endoftext|>"]), tokenizer(corpus, ["<pad>", "</s>"], end="</s>")
    qwen = Qwen3Model(
        Qwen3Config(
            vocab_size=len(qwen_ids),
            hidden_size=64,
            intermediate_size=128,
            num_hidden_layers=2,
            num_attention_heads=2,
            num_key_value_heads=1,
            head_dim=32,
            rope_parameters={"rope_type": "default", "rope_theta": 1e6},
        )
    )
    adapter = AnimaTextConditioner(64, 64, 64, num_layers=2, num_attention_heads=2, target_vocab_size=len(t5_ids))
    # The padding mask is passed as a 17th channel, as the family does: diffusers' own route needs torchvision.
    dit = CosmosTransformer3DModel(
        in_channels=17,
        concat_padding_mask=False,
        num_attention_heads=2,
        attention_head_dim=64,
        num_layers=6,
        text_embed_dim=64,
        adaln_lora_dim=16,
        rope_scale=(1.0, 4.0, 4.0),
        extra_pos_embed_type=None,
    )
    nn.init.zeros_(dit.proj_out.weight)

    def loss() -> Tensor:
        latents = world[rng.choice(SIZES)]
        rows = torch.randint(len(latents), (40,))
        texts = [phrase(rng, *KINDS[row % len(KINDS)]) for row in rows.tolist()]
        source, source_mask = padded([row or [0] for row in qwen_ids(texts)["input_ids"]])
        target, mask = padded(t5_ids(texts)["input_ids"])
        context = adapter(qwen(source).last_hidden_state, target, mask, source_mask)[:, : target.shape[1] + 1]
        # One zero row, biased by the log of their count, stands for all the zero rows up to 512.
        bias = functional.pad(torch.zeros(mask.shape), (0, 1), value=float(np.log(512 - target.shape[1])))
        noisy, sigma, velocity = flow_batch(latents[rows])
        noisy = functional.pad(noisy, (0, 0, 0, 0, 0, 0, 0, 1))
        return functional.mse_loss(dit(noisy, sigma, context, attention_mask=bias).sample, velocity)

    fit("dit", nn.ModuleList([qwen, adapter, dit]), loss, 5000, 2e-3)
    dit.register_to_config(in_channels=16, concat_padding_mask=True)
    save(out / "transformer", dit)
    save(out / "text_conditioner", adapter)
    save(out / "text_encoder", qwen)
    qwen_ids.save_pretrained(out / "tokenizer")
    t5_ids.save_pretrained(out / "t5_tokenizer")
    defaults = {"resolution": 64, "width": 64, "height": 64, "rank": 16, "learning_rate": 2e-3}
    save_index(out, "AnimaModularPipeline", defaults)


if __name__ == "__main__":
    main(Path(sys.argv[1]))

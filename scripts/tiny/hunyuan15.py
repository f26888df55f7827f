"""Train tiny-hunyuan15 from nothing: `python scripts/tiny/hunyuan15.py assets/tiny-hunyuan15`.

The stock loader fixes the ByT5 and vision widths at 1472 and 1152. Matrices of those sizes are frozen random
Kronecker products, stored as their two factors.
"""

import math
import random
import sys
from pathlib import Path
from typing import Any

import numpy as np
import torch
from common import fit, flow_batch, save, save_index, to_tensor, tokenizer
from diffusers import AutoencoderKLHunyuanVideo15, HunyuanVideo15Transformer3DModel
from torch import Tensor, nn
from torch.nn import functional
from transformers import (
    Qwen2_5_VLTextConfig,
    Qwen2_5_VLTextModel,
    SiglipVisionConfig,
    SiglipVisionModel,
    T5Config,
    T5EncoderModel,
)

from framekiln.core.demo import shapes
from framekiln.core.families.hunyuan15 import prompt, vae_layers, vision

KINDS = [(colour, shape, motion) for colour in shapes.COLOURS for shape in shapes.SHAPES for motion in shapes.MOTIONS]


def factorize(net: nn.Module, prefixes: tuple[str, ...] = ("",)) -> dict[str, tuple[Tensor, Tensor]]:
    """Replace and freeze the large matrices under `prefixes`. The factors' products are exact in fp16."""
    factors = {}
    for key, weight in net.state_dict(keep_vars=True).items():
        if key.startswith(prefixes) and weight.ndim > 1 and weight.numel() > 30_000:
            inner = [math.gcd(side, 32) for side in weight.shape]
            a = torch.randn([side // part for side, part in zip(weight.shape, inner, strict=True)])
            a, b = (a / math.sqrt(weight[0].numel())).half().float(), torch.randn(inner).sign()
            weight.data.copy_(torch.kron(a, b))
            weight.requires_grad_(False)
            factors[key] = (a, b)
    return factors


def train_vae(rng: random.Random) -> Any:
    # A temporal downsampler's convolution has an eighth of the next stage's channels, and colour needs three.
    vae = AutoencoderKLHunyuanVideo15(block_out_channels=(8, 16, 16, 32, 64), layers_per_block=0)
    vae_layers.use_lean_attention(vae)

    def crop(side: int, frames: int) -> np.ndarray:
        """Some clips are drawn larger, so that the VAE knows bigger shapes than its DiT does."""
        whole = rng.choice((64, 64, 64, 80, 112))
        top, left = (round(rng.triangular(0, whole - side)) for _ in range(2))
        return shapes.clip(rng, *rng.choice(KINDS), side=whole)[:frames, top : top + side, left : left + side]

    def loss(side: int, frames: int, batch: int) -> Tensor:
        pixels = to_tensor(np.stack([crop(side, frames) for _ in range(batch)]))
        with torch.autocast("cpu", enabled=torch.cpu._is_avx512_bf16_supported()):
            latent = vae.encoder(pixels)[:, :32].float()
            error = vae.decoder(latent + 0.1 * torch.randn_like(latent)).float() - pixels
        # Three latent channels are told to hold each cell's colour. Left alone, green, blue and cyan become one teal.
        cells = functional.avg_pool3d(pixels[:, :, ::4], (1, 16, 16))
        guide = functional.mse_loss(latent[:, :3], 3 * (cells - cells.mean(dim=1, keepdim=True)) + cells - 0.8)
        hue = (error - error.roll(1, dims=1)).square().mean()
        return error.square().mean() + 0.3 * error.abs().mean() + hue + guide + 2e-3 * latent.square().mean()

    fit("vae, small crops", vae, lambda: loss(32, 5, 4), 1200, 4e-3)
    fit("vae, whole clips", vae, lambda: loss(64, 9, 2), 1400, 3e-3)
    return vae.half().float().requires_grad_(False)


def main(out: Path) -> None:
    torch.manual_seed(0)
    rng = random.Random(0)
    vae = train_vae(rng)
    save(out / "vae", vae)

    captions = [shapes.caption(*kind) for kind in KINDS] + [""]
    ids = tokenizer([prompt.templated(text) for text in captions], ["<|endoftext|>", "<|im_start|>", "<|im_end|>"])
    rope = {"rope_type": "default", "rope_theta": 1e6, "mrope_section": [4, 6, 6]}
    qwen = Qwen2_5_VLTextModel(
        Qwen2_5_VLTextConfig(
            vocab_size=len(ids),
            hidden_size=64,
            intermediate_size=64,
            num_hidden_layers=3,
            num_attention_heads=2,
            num_key_value_heads=1,
            rms_norm_eps=1e-6,
            rope_parameters=rope,
            bos_token_id=0,
            eos_token_id=0,
        )
    )
    nn.init.normal_(qwen.embed_tokens.weight)
    byt5 = T5EncoderModel(
        T5Config(
            vocab_size=384, d_model=1472, d_kv=16, d_ff=32, num_layers=1, num_heads=2, feed_forward_proj="gated-gelu"
        )
    )
    siglip = SiglipVisionModel(
        SiglipVisionConfig(
            hidden_size=1152,
            intermediate_size=32,
            num_hidden_layers=1,
            num_attention_heads=16,
            image_size=16,
            patch_size=8,
            layer_norm_eps=1e-5,
            vision_use_head=False,
        )
    )
    save(out / "text_encoder", qwen.half().float())
    save(out / "text_encoder_2", byt5, factorize(byt5))
    save(out / "image_encoder", siglip, factorize(siglip))
    siglip.half().float()
    ids.save_pretrained(out / "tokenizer")

    with torch.no_grad():
        states = []
        for text in captions:
            tokens, crop = prompt.token_ids(ids, text)
            states.append(qwen(torch.tensor([tokens]), output_hidden_states=True).hidden_states[-3][0, crop:])
        texts = nn.utils.rnn.pad_sequence(states, batch_first=True)
        masks = torch.arange(texts.shape[1]) < torch.tensor([len(state) for state in states])[:, None]
        raw, seen = [], []
        for row in range(0, 48 * len(KINDS), 8):
            pixels = to_tensor(np.stack([shapes.clip(rng, *KINDS[(row + i) % len(KINDS)]) for i in range(8)]))
            raw.append(vae.encoder(pixels)[:, :32])
            seen.append(siglip(vision.preprocess(pixels[:, :, 0], 16)).last_hidden_state)
        world, features = torch.cat(raw) * vae.config.scaling_factor, torch.cat(seen)

    dit = HunyuanVideo15Transformer3DModel(num_attention_heads=1, num_layers=3, text_embed_dim=64, target_size=64)
    factors = factorize(dit, ("context_embedder_2.", "image_embedder."))
    nn.init.zeros_(dit.proj_out.weight)

    def loss() -> Tensor:
        rows = torch.randint(len(world), (24,))
        said = torch.where(torch.rand(len(rows)) < 0.1, len(KINDS), rows % len(KINDS))
        clean = world[rows][:, :, : 1 if rng.random() < 0.08 else None]
        noisy, sigma, velocity = flow_batch(clean)
        start, image = torch.zeros(len(rows), 33, *clean.shape[2:]), features[rows, :0]
        if rng.random() < 0.4:
            start[:, :32, 0], start[:, 32, 0], image = clean[:, :, 0], 1, features[rows]
        with torch.autocast("cpu", enabled=torch.cpu._is_avx512_bf16_supported()):
            predicted = dit(
                torch.cat([noisy, start], dim=1),
                sigma * 1000,
                texts[said],
                masks[said],
                encoder_hidden_states_2=torch.zeros(len(rows), 0, 1472),
                encoder_attention_mask_2=masks[said, :0],
                image_embeds=image,
            ).sample
        return functional.mse_loss(predicted.float(), velocity)

    fit("dit", dit, loss, 3600, 2e-3)
    save(out / "transformer", dit, factors)
    defaults = {"resolution": 64, "width": 64, "height": 64, "frames": 9, "clip_frames": 9, "cfg": 3.0, "shift": 3.0}
    save_index(out, "HunyuanVideo15Pipeline", defaults | {"rank": 16, "alpha": 16, "learning_rate": 2e-3})


if __name__ == "__main__":
    main(Path(sys.argv[1]))

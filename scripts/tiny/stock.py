"""Train tiny-stock from nothing, with ComfyUI's Python and ComfyUI's own model classes:

    PYTHONPATH=<ComfyUI>:<the folder that holds framekiln> python scripts/tiny/stock.py assets/tiny-stock

A VAE that is already in the folder is kept. Delete it to train that again too.
"""

# ruff: noqa: E402

import random
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import comfy.cli_args

# The host reads these as it is imported.
comfy.cli_args.args.cpu = True
comfy.cli_args.args.use_pytorch_cross_attention = True

import comfy.latent_formats
import comfy.ldm.flux.model
import comfy.model_management
import comfy.ops
import comfy.sd1_clip
import comfy.taesd.taesd
import numpy as np
import torch
from common import Float32Muon, fit, flow_batch, to_tensor
from PIL import Image
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks
from torch.nn import functional

from framekiln.core.demo import shapes
from framekiln.nodes.host.stock.tiny import CLIP_CONFIG, CLIP_FILE, MODEL_FILE, VAE_FILE

SIZES = ((64, 64),) * 6 + ((48, 80), (80, 48))
KINDS = [(colour, shape) for colour in shapes.COLOURS for shape in shapes.SHAPES]
FORMAT = comfy.latent_formats.Flux()

VAE_WIDTHS = (16, 16, 32, 48)
"""Channels in use, from full size to an eighth. TAESD always has 64; the rest are stored as zeros."""

TOKENS = 12
"""In place of CLIP-L's 77; longer prompts take several rows. Below 9 the host's tokenizer can loop for ever."""


@dataclass(frozen=True)
class Stage:
    steps: int
    rate: float
    noise_logits: tuple[float, float]
    """Their mean and spread."""
    copy_share: float
    """The share of batches that copy a reference picture, given no prompt: a start for edit LoRAs."""


STAGES = (
    Stage(3000, 3e-3, (0.8, 1.4), 0.15),
    Stage(1500, 2e-3, (1.6, 0.9), 0.05),  # High noise, where the parts of an outline have to agree.
)


def save(path: Path, tensors: dict[str, Tensor]) -> None:
    save_file({key: value.half().contiguous() for key, value in tensors.items()}, path)


def corner(shape: torch.Size) -> tuple[slice, ...]:
    return tuple(map(slice, shape))


def narrow_vae() -> Any:
    """The host's TAESD with its convolutions cut to VAE_WIDTHS, which makes a step about ten times cheaper."""
    vae = comfy.taesd.taesd.TAESD(latent_channels=16).requires_grad_(False)
    halves = (vae.taesd_encoder, 3, VAE_WIDTHS, 16), (vae.taesd_decoder, 16, VAE_WIDTHS[::-1], 3)
    for half, width, levels, last in halves:
        widths = iter([*levels, last])
        for name, conv in half.named_modules():
            if isinstance(conv, nn.Conv2d):
                in_block = "." in name
                fresh = nn.Conv2d(width, width if in_block else next(widths), 3, bias=conv.bias is not None)
                nn.init.kaiming_normal_(fresh.weight, nonlinearity="relu" if in_block else "linear")
                if name.endswith("conv.4"):
                    fresh.weight.data.zero_()  # Each block starts close to the identity.
                conv.weight, conv.bias, width = fresh.weight, fresh.bias, fresh.out_channels
    to_pixels = vae.taesd_decoder[-1]
    to_pixels.weight.data *= 0.1
    to_pixels.bias.data.fill_(0.5)
    return vae


def widened(vae: Any) -> dict[str, Tensor]:
    full = {key: torch.zeros_like(t) for key, t in comfy.taesd.taesd.TAESD(latent_channels=16).state_dict().items()}
    for key, value in vae.state_dict().items():
        full[key][corner(value.shape)] = value
    return full


def read_vae(path: Path) -> Any:
    vae, full = narrow_vae(), load_file(path)
    vae.load_state_dict({key: full[key][corner(value.shape)] for key, value in vae.state_dict().items()})
    return vae.requires_grad_(False)


def clutter(rng: random.Random, side: int) -> np.ndarray:
    """Overlapping shapes, rings too. Some lie under smooth noise, which stands in for photographs."""

    def colour() -> shapes.Colour:
        if rng.random() < 0.6:
            return rng.choice(list(shapes.COLOURS.values()))
        return (rng.randrange(256), rng.randrange(256), rng.randrange(256))

    def figure() -> shapes.Figure:
        shape = rng.choice([*shapes.SHAPES, shapes.NEW_SHAPE])
        return shapes.Figure(shape, colour(), rng.uniform(0, side), rng.uniform(0, side), rng.uniform(8, 26))

    figures = [figure() for _ in range(rng.choice((1, 1, 2, 3)))]
    picture = shapes.draw(figures, (side, side), shapes.PAPER if rng.random() < 0.7 else colour())
    if rng.random() < 0.3:
        cells = rng.choice((1, 2, 3, 5, 8))
        noise = Image.frombytes("RGB", (cells, cells), rng.randbytes(3 * cells**2))
        noise = Image.blend(noise, noise.convert("L").convert("RGB"), rng.random())
        picture = Image.blend(picture, noise.resize((side, side), Image.Resampling.BICUBIC), rng.uniform(0.5, 1))
    return np.asarray(picture)


def examples(rng: random.Random, size: tuple[int, int]) -> Tensor:
    """One picture of each of KINDS."""
    return to_tensor(np.stack([shapes.picture(rng, *kind, size) for kind in KINDS]))


def train_vae(path: Path) -> None:
    torch.manual_seed(0)
    rng = random.Random(0)
    vae = narrow_vae()

    def loss() -> Tensor:
        pixels = to_tensor(np.stack([clutter(rng, 32) for _ in range(10)]))
        latent = vae.encode(pixels)
        error = vae.decode(latent + 0.1 * torch.randn_like(latent)) - pixels
        return error.square().mean() + 0.3 * error.abs().mean() + 5e-3 * latent.square().mean()

    fit("vae", nn.ModuleDict({"blocks": vae}), loss, 2400, 3e-3, Float32Muon)
    vae.requires_grad_(False)
    # Flux's fixed scale and shift are to leave latents of unit size.
    latents = torch.cat([vae.encode(examples(rng, SIZES[0])) for _ in range(8)])
    vae.vae_scale.fill_(FORMAT.scale_factor * latents.square().mean().sqrt())
    vae.vae_shift.fill_(FORMAT.shift_factor)
    save(path, widened(vae))


def initialised(net: nn.Module) -> Any:
    """The host's layers leave their weights unset."""
    for module in net.modules():
        for kind in (nn.Linear, nn.Embedding, nn.LayerNorm, nn.RMSNorm):
            if isinstance(module, kind):
                kind.reset_parameters(module)  # type: ignore[arg-type]
    return net


def new_clip() -> Any:
    options = {"clip_l_model_config": CLIP_CONFIG | {"max_position_embeddings": TOKENS}}
    clip = initialised(comfy.sd1_clip.SD1CheckpointClipModel(dtype=torch.float32, model_options=options))
    text_model = clip.transformer.text_model.requires_grad_(True)
    text_model.embeddings.position_embedding.weight.data *= 0.2
    # Words keep their random vectors, so those that training never meets stay as distinct as the rest.
    text_model.embeddings.token_embedding.requires_grad_(False)
    clip.logit_scale.requires_grad_(False)
    return clip


def new_dit() -> Any:
    """Only the widths and depths are ours to choose: the host assumes the rest of any Flux file."""
    dit = comfy.ldm.flux.model.Flux(
        hidden_size=128,
        depth=1,
        depth_single_blocks=4,
        context_in_dim=CLIP_CONFIG["hidden_size"],
        vec_in_dim=CLIP_CONFIG["hidden_size"],
        in_channels=16,
        out_channels=16,
        patch_size=2,
        num_heads=1,
        axes_dim=[16, 56, 56],
        theta=10000,
        mlp_ratio=4.0,
        qkv_bias=True,
        guidance_embed=True,
        txt_ids_dims=[],
        operations=comfy.ops.disable_weight_init,
    )
    for name, parameter in initialised(dit).named_parameters():
        if name.startswith(("final_layer.", "guidance_in.")) or ".lin." in name:
            parameter.data.zero_()
    # Guidance has no effect. Without its layers the host would take this for Flux Schnell, and not shift the noise.
    dit.guidance_in.requires_grad_(False)
    return dit


def phrase(rng: random.Random, words: list[str], colour: str, shape: str) -> str:
    """Some captions carry other words, so that unknown words don't derail the model."""
    if rng.random() < 0.1:
        return ""
    plain = shapes.caption(colour, shape)
    other = " ".join(rng.choices(words, k=rng.randint(1, 5)))
    varied = [f"{colour} {shape}", f"{other}, {plain}", f"{other} {plain}", f"{plain} {other}"]
    unknown = f"a {colour} {rng.choice(words)}"
    return rng.choice([plain] * 4 + varied + [unknown, f"{other}, {unknown}"])


def train_dit(out: Path, index: int) -> None:
    """One of STAGES, for the DiT and the text encoder together. A later stage goes on from the saved files."""
    stage = STAGES[index]
    torch.manual_seed(index)
    rng = random.Random(index)
    vae = read_vae(out / VAE_FILE)
    world = {
        size: FORMAT.process_in(torch.cat([vae.encode(examples(rng, size)) for _ in range(40 * SIZES.count(size))]))
        for size in dict.fromkeys(SIZES)
    }
    tokenizer = comfy.sd1_clip.SDTokenizer(max_length=TOKENS)
    taken = {*shapes.COLOURS, *shapes.SHAPES, shapes.NEW_SHAPE}
    vocabulary = [token.removesuffix("</w>") for token in tokenizer.inv_vocab.values() if token.endswith("</w>")]
    words = sorted(word for word in vocabulary if word.isascii() and word.isalpha() and word not in taken)
    clip, dit = new_clip(), new_dit()
    if index:
        clip.transformer.load_state_dict(load_file(out / CLIP_FILE))
        dit.load_state_dict(load_file(out / MODEL_FILE))

    def encode(texts: list[str]) -> tuple[Tensor, Tensor]:
        """Tokens and the pooled vector, of each text's first row."""
        return clip([[token for token, _ in tokenizer.tokenize_with_weights(text)[0]] for text in texts])

    def loss() -> Tensor:
        latents = world[rng.choice(SIZES)]
        copying = rng.random() < stage.copy_share
        rows = torch.randint(len(latents), (16 if copying else 32,))
        texts = ["" if copying else phrase(rng, words, *KINDS[row % len(KINDS)]) for row in rows.tolist()]
        noisy, sigma, velocity = flow_batch(latents[rows], *stage.noise_logits)
        # The host's blocks overwrite tensors that backward needs, so it gets copies.
        with saved_tensors_hooks(lambda tensor: tensor.detach().clone(), lambda tensor: tensor):
            context, pooled = encode(texts)
            if not copying and rng.random() < 0.05:  # The second row of a long prompt.
                tails = [" ".join(rng.choices(words, k=rng.randint(1, TOKENS - 2))) for _ in texts]
                context = torch.cat([context, encode(tails)[0]], 1)
            predicted = dit(noisy, sigma, context, pooled, ref_latents=[latents[rows]] if copying else None)
        return functional.mse_loss(predicted, velocity)

    comfy.model_management.in_training = True  # Chooses the rotary embedding that has a backward.
    fit("dit", nn.ModuleList([clip, dit]), loss, stage.steps, stage.rate, Float32Muon)
    save(out / CLIP_FILE, clip.transformer.state_dict())
    save(out / MODEL_FILE, dit.state_dict())


def main(out: Path) -> None:
    out.mkdir(parents=True, exist_ok=True)
    if not (out / VAE_FILE).exists():
        train_vae(out / VAE_FILE)
    for index in range(len(STAGES)):
        train_dit(out, index)


if __name__ == "__main__":
    main(Path(sys.argv[1]))

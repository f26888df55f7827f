"""Pieces that several families use."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from ..accel.quantize import Quantizable
from ..devices import uploaded
from ..errors import KilnError
from ..weights.checkpoint import Checkpoint, read_config
from ..weights.spec import NetworkSpec

DIT_PREFIXES = ("", "net.", "model.diffusion_model.", "model.model.", "model.", "diffusion_model.")
VAE_PREFIXES = ("", "vae.", "first_stage_model.")

TYPICAL_PROMPT = 64
"""Tokens."""
MAX_TOKENS = 8192
"""Of a prompt or caption: thousands of words. Attention over it takes time in proportion to its square."""

QWEN_LAYERS = Quantizable(r"layers\..*", sensitive=r"layers\.\d+\.mlp\.down_proj")
"""A language model's few huge activations enter through its down projections."""
VAE_LAYERS = Quantizable(r"(en|de)coder\.(down|mid|up)_block.*")


def padded(rows: Sequence[Tensor], device: torch.device, dtype: torch.dtype | None = None) -> tuple[Tensor, Tensor]:
    """Rows of unequal length as one batch, and a mask of what is not padding."""
    batch = pad_sequence([uploaded(row, device, dtype) for row in rows], batch_first=True)
    mask = torch.arange(batch.shape[1]) < torch.tensor([len(row) for row in rows])[:, None]
    return batch, uploaded(mask, device)


def as_stream(tokens: Tensor) -> Tensor:
    """A residual stream sums every block's gated updates, and outgrows fp16. It is then held in fp32."""
    return tokens.float() if tokens.dtype == torch.float16 else tokens


def qwen_config(weights: Checkpoint, head_size: int) -> dict[str, Any]:
    """What the shapes of a Qwen language model say. The constants are the same in every Qwen that we load."""
    vocabulary, width = weights.shape("embed_tokens.weight")
    return {
        "vocab_size": vocabulary,
        "hidden_size": width,
        "intermediate_size": weights.shape("layers.0.mlp.up_proj.weight")[0],
        "num_hidden_layers": weights.count("layers"),
        "num_attention_heads": weights.shape("layers.0.self_attn.q_proj.weight")[0] // head_size,
        "num_key_value_heads": weights.shape("layers.0.self_attn.k_proj.weight")[0] // head_size,
        "rms_norm_eps": 1e-6,
        "rope_parameters": {"rope_type": "default", "rope_theta": 1e6},
    }


def config_beside(weights: Checkpoint, diffusers_class: str) -> dict[str, Any] | None:
    """For weights that still lie in their diffusers folder. It holds what no shape tells, such as latent statistics."""
    if weights.path.is_dir():
        file = weights.path / "config.json"
    elif weights.path.name.startswith("diffusion_pytorch_model"):
        file = weights.path.with_name("config.json")
    else:
        return None
    config = read_config(file) if file.is_file() else {}
    return config if config.get("_class_name") == diffusers_class else None


def check_length(tokens: int) -> None:
    if tokens > MAX_TOKENS:
        raise KilnError(f"The text has {tokens:,} tokens, more than the {MAX_TOKENS:,} that are allowed: shorten it.")


def embeddable(ids: Sequence[int], table: torch.nn.Embedding) -> Tensor:
    """Token ids beside their embedding table. On a GPU an id past its end would take the whole process down."""
    if max(ids) >= table.num_embeddings:
        raise KilnError(
            f"The tokenizer gave id {max(ids)} to a model that knows {table.num_embeddings}: "
            "use the tokenizers that belong to this text encoder."
        )
    return torch.tensor(ids, device=table.weight.device)


def check_statistic(vae: NetworkSpec, key: str, shape: tuple[int, ...], *, positive: bool) -> None:
    """The library builds a VAE whatever its config says of the latents' mean and deviation."""
    values = np.array(getattr(vae.settings, key), dtype=object)
    low = 0 if positive else -math.inf
    if values.shape != shape or not all(
        type(value) in (int, float) and low < value < math.inf for value in values.flat
    ):
        raise KilnError(f"The config of {vae.checkpoint.path} has no usable {key}: download it again.")


def check_widths(specs: Mapping[str, NetworkSpec], links: Sequence[tuple[str, str, str, str]]) -> None:
    """Each link is (role, its output's config key, role, its input's config key)."""
    for giver, gives, taker, takes in links:
        if giver in specs and taker in specs:
            source, target = specs[giver], specs[taker]
            found, needed = getattr(source.settings, gives), getattr(target.settings, takes)
            if found != needed:
                raise KilnError(
                    f"{source.checkpoint.path} is a {source.title} of width {found}, but {target.checkpoint.path} "
                    f"needs width {needed}: choose the file that belongs to this model."
                )

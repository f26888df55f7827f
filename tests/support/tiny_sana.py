"""Tiny SANA-WM models with random weights, in each published layout. They run the production code and draw noise.

Head sizes that no shape reveals are the real ones, so every file here also loads on its own, without its config.
"""

import json
import string

import torch

CHANNELS, TEXT_WIDTH, REFINER_TEXT_WIDTH = 8, 20, 128
DIT_CONFIG = {
    "in_channels": CHANNELS,
    "num_layers": 2,
    "hidden_size": 48,
    "num_attention_heads": 2,
    "linear_head_dim": 24,
    "softmax_every_n": 2,
    "caption_channels": TEXT_WIDTH,
}
SHIFT = 9.8


def diffusers_folder(folder, *, refiner=False):
    """The bidirectional model as diffusers saves it, with the refiner's own pipeline folder in `refiner/`."""
    from diffusers import FlowMatchEulerDiscreteScheduler, SanaWMPipeline

    scheduler = FlowMatchEulerDiscreteScheduler(shift=SHIFT)
    SanaWMPipeline(tokenizer(), gemma2(), vae(causal=False), dit(), scheduler).save_pretrained(folder)
    if refiner:
        parts = {"transformer": refiner_dit(), "connectors": connectors(), "text_encoder": gemma3()}
        for name, part in (parts | {"tokenizer": tokenizer()}).items():
            part.save_pretrained(folder / "refiner" / name)
    return folder


def streaming_folder(folder, *, refiner=False, text_encoder=True):
    """The streaming release, with its pickle. The release has no Gemma-2: `text_encoder` adds one, as a user would."""
    weights = {f"model.{key}": value for key, value in published_weights().items()}
    training = {"critic": {"model.weight": torch.ones(3)}, "generator_optimizer": {"state": {}}, "step": 7}
    (folder / "sana_dit").mkdir(parents=True)
    torch.save({"generator": weights, **training}, folder / "sana_dit/model.pt")

    vae(causal=True).save_pretrained(folder / "ltx2_causal_vae")
    config = folder / "ltx2_causal_vae/config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"_class_name": "AutoencoderKLCausalLTX2Video"}))
    if text_encoder:
        for part in (gemma2(), tokenizer()):
            part.save_pretrained(folder / "gemma-2-2b-it")
    if refiner:
        refiner_dit().save_pretrained(folder / "refiner_diffusers/transformer")
        connectors().save_pretrained(folder / "refiner_diffusers/connectors")
        for part in (gemma3(), tokenizer()):
            part.save_pretrained(folder / "gemma3_12b")
    return folder


def single_files(folder):
    """The DiT, Gemma-2 and the causal VAE as lone files, by role, with `gemma2_tokenizer/` beside them."""
    from safetensors.torch import save_file

    weights = {
        "dit": ("sana_wm_streaming", published_weights()),
        "text_encoder": ("gemma_2_2b", {f"model.{key}": value for key, value in gemma2().model.state_dict().items()}),
        "vae": ("ltx2_causal_vae", vae(causal=True).state_dict()),
    }
    tokenizer().save_pretrained(folder / "gemma2_tokenizer")
    for name, tensors in weights.values():
        save_file(tensors, folder / f"{name}.safetensors")
    return {role: folder / f"{name}.safetensors" for role, (name, _) in weights.items()}


def published_weights():
    """The DiT under its authors' names, with the tensors that nothing reads."""
    weights = {
        key.replace("t_embedder.linear_1", "t_embedder.mlp.0").replace("t_embedder.linear_2", "t_embedder.mlp.2"): value
        for key, value in dit().state_dict().items()
    }
    unused = {"pos_embed": (1, 4, DIT_CONFIG["hidden_size"]), "y_embedder.y_embedding": (3, TEXT_WIDTH)}
    return weights | {key: torch.zeros(shape) for key, shape in unused.items()}


def dit(**sizes):
    from diffusers import SanaWMTransformer3DModel

    return randomised(lambda: SanaWMTransformer3DModel(**DIT_CONFIG | sizes))


def vae(*, causal, **others):
    from diffusers import AutoencoderKLLTX2Video

    sizes = {
        "latent_channels": CHANNELS,
        "block_out_channels": (8, 16, 16, 32),
        "layers_per_block": (1, 2, 1, 1, 1),
        "decoder_block_out_channels": (8, 16, 32),
        "decoder_layers_per_block": (1, 1, 2, 1),
        "spatial_compression_ratio": 32,
        "temporal_compression_ratio": 8,
    }
    net = randomised(lambda: AutoencoderKLLTX2Video(**sizes | others, decoder_causal=causal))
    net.latents_mean.copy_(torch.linspace(-0.3, 0.4, CHANNELS))
    net.latents_std.copy_(torch.linspace(0.6, 1.3, CHANNELS))
    return net


def gemma2():
    from transformers import Gemma2Config, Gemma2ForCausalLM

    return randomised(lambda: Gemma2ForCausalLM(Gemma2Config(**_gemma_sizes(TEXT_WIDTH, 2, 256))))


def gemma3():
    from transformers import Gemma3Config, Gemma3ForConditionalGeneration

    text = _gemma_sizes(REFINER_TEXT_WIDTH, 6, 16) | {"sliding_window": 1024, "query_pre_attn_scalar": 16}
    text |= {"rope_scaling": {"rope_type": "linear", "factor": 8.0}}
    vision = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = Gemma3Config(text_config=text, vision_config=vision | {"image_size": 32}, mm_tokens_per_image=4)
    return randomised(lambda: Gemma3ForConditionalGeneration(config))


def refiner_dit():
    from diffusers import SanaWMLTX2RefinerTransformer3DModel

    video = {"in_channels": CHANNELS, "out_channels": CHANNELS, "num_attention_heads": 1, "cross_attention_dim": 128}
    audio = {"audio_num_attention_heads": 1, "audio_attention_head_dim": 8, "audio_cross_attention_dim": 8}
    rest = {"num_layers": 2, "caption_channels": REFINER_TEXT_WIDTH, "rope_type": "split"}
    return randomised(lambda: SanaWMLTX2RefinerTransformer3DModel(**video, **audio, **rest))


def connectors():
    from diffusers import LTX2TextConnectors

    sizes = {"caption_channels": REFINER_TEXT_WIDTH, "text_proj_in_factor": 7, "rope_type": "split"}
    for kind in ("video", "audio"):
        sizes |= {f"{kind}_connector_num_attention_heads": 1, f"{kind}_connector_num_layers": 1}
    return randomised(lambda: LTX2TextConnectors(**sizes))


def tokenizer():
    """Gemma's tokenizer class on single characters, and a space that joins the next letter as Gemma's does."""
    from transformers import GemmaTokenizer

    return GemmaTokenizer(
        vocab=_vocabulary(), merges=[("▁", letter) for letter in string.ascii_letters], add_bos_token=True
    )


def randomised(build):
    """No layer is zero or one, as some are at initialisation, so leaving any out changes the result."""
    with torch.random.fork_rng([]), torch.no_grad():
        torch.manual_seed(7)
        net = build().eval()
        for name, parameter in net.named_parameters():
            if parameter.ndim > 1:
                parameter.normal_(std=0.7 * parameter[0].numel() ** -0.5)
            elif name.endswith("A_log"):
                parameter.normal_(std=0.3)
            else:
                parameter.add_(torch.randn_like(parameter), alpha=0.1)
    return net.requires_grad_(False)


def _vocabulary():
    characters = string.ascii_letters + string.digits + string.punctuation + "\n▁"
    tokens = ["<pad>", "<eos>", "<bos>", "<unk>", "<mask>", *characters, *(f"▁{c}" for c in string.ascii_letters)]
    return {token: index for index, token in enumerate(tokens)}


def _gemma_sizes(width, layers, head_size):
    return {
        "vocab_size": len(_vocabulary()),
        "hidden_size": width,
        "intermediate_size": 32,
        "num_hidden_layers": layers,
        "num_attention_heads": 2,
        "num_key_value_heads": 1,
        "head_dim": head_size,
    }

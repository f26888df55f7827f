"""Small encoders for the tiny random models, inside the host's own CLIP, VAE and CLIP vision classes."""

import json

import natives  # noqa: F401
import torch
from torch.nn import functional

# isort: split
import comfy.clip_vision
import comfy.ldm.lightricks.vae.causal_audio_autoencoder as ltx_sound
import comfy.sd
from pack.nodes.host.stock.tiny import load_tiny_stock


def randomised(net):
    generator = torch.Generator().manual_seed(0)
    for name, tensor in net.state_dict().items():
        if tensor.is_floating_point() and "filter" not in name and "position_ids" not in name:
            values = torch.randn(tensor.shape, generator=generator)
            tensor.copy_(values / tensor[0].numel() ** 0.5 if tensor.ndim > 1 else 1 + 0.1 * values)
    return net


class Pooling(torch.nn.Module):
    """Averages cells and spans of frames, and mixes the colours into many channels."""

    def __init__(self, channels, cell, shorter, longer):
        super().__init__()
        self.mix = torch.randn(channels, 3, generator=torch.Generator().manual_seed(0))
        self.cell, self.shorter, self.longer = cell, shorter, longer

    def encode(self, pixels):
        size = [side // self.cell for side in pixels.shape[-2:]]
        if pixels.ndim == 4:
            return torch.einsum("lc,bc...->bl...", self.mix, functional.adaptive_avg_pool2d(pixels, size))
        pooled = functional.adaptive_avg_pool3d(pixels, [self.shorter(pixels.shape[2]), *size])
        return torch.einsum("lc,bc...->bl...", self.mix, pooled)

    def decode(self, latent):
        size = [side * self.cell for side in latent.shape[-2:]]
        size = size if latent.ndim == 4 else [self.longer(latent.shape[2]), *size]
        return functional.interpolate(torch.einsum("cl,bl...->bc...", self.mix.pinverse(), latent), size)


def vae(channels, cell, frame_step=0):
    """A step of 17 is MiniMax H3's, whose clips of 17n+5 frames have 5n+2 latent ones."""
    first, latents, least = (5, 5, 2) if frame_step == 17 else (1, 1, 1)

    def shorter(frames):
        return (frames - first) // frame_step * latents + least if frames > 1 else 1

    def longer(length):
        return (length - least) // latents * frame_step + first if length > 1 else 1

    made = comfy.sd.VAE({"pixel_space_vae": torch.tensor(1.0)})
    made.first_stage_model = Pooling(channels, cell, shorter, longer)
    made.latent_channels, made.latent_dim = channels, 3 if frame_step else 2
    made.downscale_ratio = (shorter, cell, cell) if frame_step else cell
    made.upscale_ratio = (longer, cell, cell) if frame_step else cell
    return made


def ltx_audio_metadata():
    config = ltx_sound.CausalAudioAutoencoder.get_default_config(None)
    config["model"]["params"]["ddconfig"] |= {"ch": 8, "num_res_blocks": 1}
    vocoder = {"upsample_initial_channel": 32, "resblock_kernel_sizes": [3], "resblock_dilation_sizes": [[1, 3, 5]]}
    return {"config": json.dumps({"audio_vae": config, "vocoder": vocoder})}


def ltx_audio_vae():
    """The real architecture, narrow."""
    made = comfy.sd.VAE({"vocoder.resblocks.0.convs1.0.weight": torch.zeros(16, 16, 3)}, metadata=ltx_audio_metadata())
    randomised(made.first_stage_model)
    return made


def h3_audio_vae(monkeypatch):
    """The real architecture, narrow."""
    import comfy.ldm.minimax.audio_vae as module

    narrow = module.MiniMaxH3AudioVAE(encoder_dim=2, latent_dim=64, decoder_dim=128)
    monkeypatch.setattr(module, "MiniMaxH3AudioVAE", lambda: narrow)
    made = comfy.sd.VAE({"pre_block.attn.zero_k_bias": torch.zeros(64)})
    randomised(made.first_stage_model)
    return made


def seeing_clip(width, masked=False):
    """tiny-stock's CLIP-L, with a token more for each picture that it is shown."""
    clip = load_tiny_stock()[1]
    tokenize, encode = clip.tokenize, clip.encode_from_tokens_scheduled

    def tokens(text, images=(), image_embeds=None, **unused):
        return tokenize(text), [*images, *([] if image_embeds is None else [image_embeds])]

    def encoded(both, **unused):
        ((context, options),) = encode(both[0])
        seen = [functional.adaptive_avg_pool1d(picture.reshape(1, 1, -1), context.shape[-1]) for picture in both[1]]
        context = torch.cat([*seen, context], dim=1).repeat(1, 1, width // context.shape[-1])
        mask = {"attention_mask": torch.ones(context.shape[:2], dtype=torch.long)} if masked else {}
        return [[context, {"pooled_output": options["pooled_output"][:, :8], **mask}]]

    clip.tokenize, clip.encode_from_tokens_scheduled = tokens, encoded
    return clip


def clip_vision(width, projected=False):
    config = {"hidden_size": width, "intermediate_size": 8, "num_attention_heads": 2, "num_hidden_layers": 2}
    config |= {"hidden_act": "gelu", "image_size": 28, "patch_size": 14, "num_channels": 3, "projection_dim": 8}
    config |= {"model_type": "clip_vision_model", **({"projector_type": "llava3"} if projected else {})}
    made = comfy.clip_vision.ClipVisionModel(config)
    randomised(made.model)
    return made

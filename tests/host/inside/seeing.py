"""Tiny random text encoders that can see, of the host's own classes and opened by its own loader."""

import importlib.util
import io
import string
from contextlib import ExitStack
from functools import cache
from pathlib import Path
from unittest.mock import patch

import natives  # noqa: F401
import sentencepiece
import tokenizers
import torch
import transformers

# isort: split
import comfy.sd
import comfy.sd1_clip
from comfy.text_encoders import gemma4, llama, qwen3vl, qwen35, qwen_vl

_spec = importlib.util.spec_from_file_location("probe_nodes", Path(__file__).parents[2] / "support" / "probe_nodes.py")
probe_nodes = importlib.util.module_from_spec(_spec)
_spec.loader.exec_module(probe_nodes)

WORDS = 200
"""Only the first ids are ever answered, as the stand-in vocabularies hold few others."""

_TEXT = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2}
_TEXT |= {"num_attention_heads": 1, "num_key_value_heads": 1}
_QWEN_VISION = {"hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "depth": 1}
_GEMMA_VISION = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2, "num_hidden_layers": 1}
_OWN_SIZES = {
    "QWEN35_08B": {"layer_types": ["linear_attention", "full_attention"]}
    | dict.fromkeys(("linear_num_key_heads", "linear_num_value_heads"), 1),
    "GEMMA_4_E2B": {"hidden_size_per_layer_input": 4, "num_kv_shared_layers": 0},
}
_QWEN35_IDS = {"<|endoftext|>": 248044, "<|im_start|>": 248045, "<|im_end|>": 248046, "<|vision_start|>": 248053}
_QWEN35_IDS |= {"<|vision_end|>": 248054, "<|image_pad|>": 248056}
_GEMMA4_IDS = {"<pad>": 0, "<eos>": 1, "<bos>": 2, "<|channel>": 100, "<channel|>": 101, "<|turn>": 105, "<turn|>": 106}
_GEMMA4_IDS |= {"<|image>": 255999, "<|image|>": 258880, "<image|>": 258882, "<|video|>": 258884}


def _by_letter(special):
    """A tokenizer with the special ids of a real one."""
    letters = [*string.printable, *map(chr, range(256, 256 + WORDS))]
    free = (number for number in range(WORDS + len(special)) if number not in special.values())
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(dict(zip(letters, free, strict=False)) | special, []))
    tokenizer.add_special_tokens(list(special))
    tokenizer.decoder = tokenizers.decoders.Fuse()
    return tokenizer


def _bytes(data):
    return torch.tensor(list(data), dtype=torch.uint8)


@cache
def _gemma3_vocabulary():
    """The turn marks have their real ids, 105 and 106."""
    marks = [*(f"<unused{number}>" for number in range(4, 104)), "\n", "<start_of_turn>", "<end_of_turn>"]
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter([string.printable]),
        model_writer=model,
        model_type="char",
        vocab_size=1000,
        user_defined_symbols=[*marks, "<start_of_image>", "<end_of_image>"],
        add_dummy_prefix=False,
        remove_extra_whitespaces=False,
        normalization_rule_name="identity",
        minloglevel=2,
        **{"pad_id": 0, "eos_id": 1, "bos_id": 2, "unk_id": 3},
    )
    return _bytes(model.getvalue())


_qwen_vocabulary = cache(transformers.Qwen2Tokenizer.from_pretrained)


def _qwen_tokenizer(path):
    if path.endswith("qwen35_tokenizer"):
        return transformers.PreTrainedTokenizerFast(tokenizer_object=_by_letter(_QWEN35_IDS))
    return _qwen_vocabulary(path)


def encoder(model, kind="STABLE_DIFFUSION"):
    """What Load CLIP of type `kind` makes of a file that the host takes for its TEModel `model`."""
    build = comfy.sd1_clip.SDClipModel.__init__

    def build_small(self, *args, **options):
        build(self, *args, **options | {"textmodel_json_config": _TEXT | _OWN_SIZES.get(model, {}), "layer": "last"})

    file = {"spiece_model": _gemma3_vocabulary(), "tokenizer_json": _bytes(_by_letter(_GEMMA4_IDS).to_str().encode())}
    files = [file, {"text_embedding_projection.audio_aggregate_embed.bias": torch.zeros(1)}][: 1 + (kind == "LTXV")]
    small = [
        patch.object(comfy.sd1_clip.SDClipModel, "__init__", build_small),
        patch.object(comfy.sd, "detect_te_model", lambda _: comfy.sd.TEModel[model]),
        patch.object(comfy.sd.CLIP, "load_sd", lambda *_: ([], [])),
        patch.object(transformers.Qwen2Tokenizer, "from_pretrained", _qwen_tokenizer),
        patch("comfy.text_encoders.lt.DualLinearProjection", torch.nn.Identity),
        patch.object(qwen_vl, "Qwen2VLVisionTransformer", torch.nn.Identity),
        *(patch.dict(sizes, _QWEN_VISION, deepstack_visual_indexes=[0]) for sizes in qwen3vl.QWEN3VL_VISION.values()),
        patch.dict(qwen35.QWEN35_MODELS["qwen35_08b"]["vision"], _QWEN_VISION),
        patch.dict(llama.GEMMA3_VISION_CONFIG, _GEMMA_VISION, image_size=224),
        patch.dict(gemma4.GEMMA4_VISION_CONFIG, _GEMMA_VISION, head_dim=8),
        patch.dict(gemma4.GEMMA4_AUDIO_CONFIG, hidden_size=16, num_hidden_layers=0),
        patch.dict(gemma4.GEMMA4_UNIFIED_VISION_CONFIG, mm_embed_dim=16, output_proj_dims=16),
    ]
    with ExitStack() as patches:
        for each in small:
            patches.enter_context(each)
        options = {"dtype": torch.float32}
        clip = comfy.sd.load_text_encoder_state_dicts(files, None, comfy.sd.CLIPType[kind], options)
    generator = torch.Generator().manual_seed(0)
    for name, weight in clip.cond_stage_model.state_dict().items():
        if name.endswith(("_min", "_max")):  # Gemma 4 clamps activations to these.
            weight.fill_(-100 if name.endswith("_min") else 100)
        else:
            weight.normal_(std=0.3, generator=generator)
        if name.endswith(("embed_tokens.weight", "lm_head.weight")):
            weight[WORDS:] *= 0.01
    return clip


def network(clip):
    return next(part for part in clip.cond_stage_model.modules() if hasattr(part, "transformer")).transformer

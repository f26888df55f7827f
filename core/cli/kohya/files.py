"""The keys that name the model's files, the dataset and the output."""

from pathlib import Path
from typing import Any

from ...data.sources import schema
from ...data.sources.locate import is_foreign
from ...errors import KilnError
from ...paths import clean_path
from ...settings.model import TINY_MODELS
from ...settings.stock import TINY_STOCK
from ...train.run.config import DATASET
from .keys import SAME_THERE, Keys, listed, number, whole
from .scripts import Script

_TEXT_ENCODERS = (
    *("clip_l", "clip_g", "t5xxl", "qwen3", "gemma2", "t5", "text_encoder", "text_encoder1", "text_encoder2"),
    *("text_encoder_qwen", "text_encoder_clip"),
)
_VISION_ENCODERS = ("image_encoder", "clip")
_FP8_MODEL = ("fp8_base", "fp8_base_unet", "fp8_scaled")
_FP8_TEXT = ("fp8_vl", "fp8_llm", "fp8_t5", "fp8_text_encoder")
_FAMILIES = ("", "anima", "hv_1_5", "loha", "lokr", "kohya")
"""The scripts' names that a model which trains without ComfyUI may hide behind."""
_PRECISIONS = {"no": "fp32", "fp16": "fp16", "bf16": "bf16"}
_VAE_PRECISIONS = {"float32": "fp32", "float16": "fp16", "bfloat16": "bf16"}

_DATASET_FLAGS = {
    "train_batch_size": "batch_size",
    "shuffle_caption": "shuffle_tags",
    "keep_tokens": "keep_tags",
    "caption_tag_dropout_rate": "tag_dropout",
    "caption_dropout_rate": "caption_dropout",
    "flip_aug": "flip",
    "alpha_mask": "alpha_mask",
    "validation_split": "validation_split",
    "validation_seed": "dataset_seed",
}
_SAME_IN_DATASET_CONFIGS = (
    *("enable_bucket", "bucket_no_upscale", "min_bucket_reso", "max_bucket_reso", "bucket_reso_steps"),
    *("caption_extension", "caption_prefix", "caption_suffix", "caption_separator", "keep_tokens_separator"),
    *("secondary_separator", "enable_wildcard", "caption_dropout_every_n_epochs", "prior_loss_weight"),
    *("resize_interpolation", "skip_image_resolution", "resolution"),
)
_DATASET_KEYS = {
    **{key: key for key in _SAME_IN_DATASET_CONFIGS},
    "caption_extention": "caption_extension",
    "dataset_repeats": "num_repeats",
}


def translate_model(keys: Keys, script: Script, stock: bool) -> None:
    flags = keys.flags
    flags["model"] = _first(keys, "dit", "pretrained_model_name_or_path")
    model = keys.passed("model") or flags["model"]
    if model in (*TINY_MODELS, TINY_STOCK):
        keys.drop(f"{model} has its own", "vae", "ae", "byt5", *_TEXT_ENCODERS, *_VISION_ENCODERS)
    elif not stock and not keys.passed("model") and script.name not in _FAMILIES:
        raise KilnError(
            f"{keys.file} is for {script.name}, which trains through ComfyUI: add --comfyui with ComfyUI's folder."
        )
    flags["vae"] = _first(keys, "ae", "vae")
    text_encoders = [keys.path(key) for key in _TEXT_ENCODERS if keys.has(key)]
    if stock:
        text_encoders += [keys.path("byt5")] if keys.has("byt5") else []
    else:
        flags["glyph_encoder"] = keys.path("byt5")
    flags["text_encoder"] = text_encoders or None
    flags["clip_vision" if stock else "vision_encoder"] = _first(keys, *_VISION_ENCODERS)
    flags["start_from"] = keys.path("network_weights")
    if loras := keys.take("base_weights", listed(keys.locate)):
        strengths = keys.take("base_weights_multiplier", listed(number(-100, 100)), [])
        flags |= {"lora": loras, "lora_strength": strengths[: len(loras)]}
    _experts(keys, stock)
    _task(keys)
    if precision := keys.take("mixed_precision", schema.one_of(tuple(_PRECISIONS))):
        flags["precision"] = _PRECISIONS[precision]
    (_stock_memory if stock else _family_memory)(keys)
    if keys.has("output_dir"):
        name = keys.take("output_name", default="last")
        if not keys.passed("run"):
            flags["run"] = _run(keys, name)
        keys.drop("--run names the folder", "output_dir")
    keys.drop("the run's folder gives the name", "output_name")


def _first(keys: Keys, *names: str) -> str | None:
    """Of keys that mean the same in different scripts."""
    given = list(filter(keys.has, names))
    keys.drop(SAME_THERE, *given[1:])
    return keys.path(given[0]) if given else None


def _run(keys: Keys, name: str) -> str:
    folder = clean_path(keys.take("output_dir"))
    if is_foreign(folder) and hasattr(keys.args, "run"):
        raise KilnError(f"{keys.file} has output_dir = {folder}, on a drive that this system lacks: give --run.")
    return str(folder / name)


def _experts(keys: Keys, stock: bool) -> None:
    if not keys.has("dit_high_noise") or not stock:
        return
    flags = keys.flags
    flags |= {"low_noise_model": flags["model"], "model": keys.path("dit_high_noise")}
    flags |= {"low_noise_lora": flags.get("lora"), "low_noise_lora_strength": flags.get("lora_strength")}
    if boundary := keys.take("timestep_boundary", number(0, 999)):
        flags["expert_boundary"] = round(boundary if boundary > 1 else boundary * 1000)
    keys.notes.append("Each expert gets a LoRA of its own and all the steps, where musubi-tuner trains one for both.")


def _task(keys: Keys) -> None:
    task = str(keys.left.get("task", "")).lower()
    if "i2v" in task or "t2v" in task or "t2i" in task:
        keys.take("task")
        keys.flags["task"] = "image-to-video" if "i2v" in task else "text"
    elif task not in ("text", "image-to-video"):
        keys.drop("the model and the dataset decide it", "task")


def _stock_memory(keys: Keys) -> None:
    keys.drop("ComfyUI offloads as much as it must", "blocks_to_swap")
    if keys.left.get("fp8_scaled") is True:
        keys.drop("ComfyUI scales no weights as it loads them; give the model's scaled fp8 file", *_FP8_MODEL)
    elif any(list(map(keys.switch, _FP8_MODEL))):
        keys.flags["weight_dtype"] = "fp8_e4m3fn"


def _family_memory(keys: Keys) -> None:
    flags = keys.flags
    flags["offload_blocks"] = keys.take("blocks_to_swap", whole(0, 1000))
    if any(list(map(keys.switch, _FP8_MODEL))):
        flags["quantize"] = "fp8_storage"
    if any(list(map(keys.switch, _FP8_TEXT))):
        flags["quantize_text_encoder"] = "fp8_storage"
    if dtype := keys.take("vae_dtype"):
        flags["vae_precision"] = _VAE_PRECISIONS.get(dtype, dtype)
    if keys.switch("no_half_vae"):
        flags["vae_precision"] = "fp32"
    if keys.switch("vae_enable_patch_conv"):
        flags["vae_patch_conv"] = True


def translate_dataset(keys: Keys) -> None:
    """What no flag stands for goes into the dataset table, which a dataset config's own values win over."""
    for key, flag in _DATASET_FLAGS.items():
        keys.move(key, flag)
    table: dict[str, Any] = {}
    for key, name in _DATASET_KEYS.items():
        if keys.has(key):
            value = keys.left[key]
            keys.take(key, schema.KEYS[name].parse)
            table[name] = value
    if keys.has("dataset_config"):
        keys.drop("dataset_config takes its place, as it does there", "train_data_dir", "reg_data_dir", "in_json")
        keys.flags["source"] = keys.path("dataset_config")
    else:
        if folder := keys.path("train_data_dir"):
            keys.flags["source"] = folder
            table.setdefault("enable_bucket", False)
        for key, name in {"in_json": "metadata_file", "reg_data_dir": "reg_data_dir"}.items():
            if found := keys.path(key):
                table[name] = str(Path(found).absolute()) if Path(found).exists() else found
    keys.flags[DATASET] = table

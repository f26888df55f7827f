"""The metadata that LoRA browsers read. It names no absolute path, and no caption unless asked to."""

import hashlib
import json
from collections import Counter, defaultdict
from collections.abc import Sequence

import safetensors.torch
from torch import Tensor

from ...cache.index import Cache
from ...data.batches import steps_per_epoch
from ...data.types import Item
from ...settings.optimizer_args import parse_arguments
from ...settings.train import TrainSettings
from ..adapter.layers import block_count
from ..trainable import Trainable

_DORA_ARGUMENTS = {"algo": "lora", "dora_wd": "True", "wd_on_output": "False"}


def describe_run(model: Trainable, cache: Cache, settings: TrainSettings, name: str, started: str) -> dict[str, str]:
    if not settings.store_metadata:
        return _kind(model, settings)
    items = [item for item in cache.dataset.items if not item.validation]
    folders: dict[str, dict[str, int]] = {}
    tags: dict[str, Counter[str]] = defaultdict(Counter)
    for item in items:
        folders.setdefault(item.subset, {"n_repeats": item.repeats, "img_count": 0})["img_count"] += 1
        tags[item.subset].update(filter(None, map(str.strip, item.caption.replace("\n", ",").split(","))))
    buckets = Counter(item.bucket for item in items)
    width, height = buckets.most_common(1)[0][0]
    dataset = {
        "batch_size_per_device": items[0].batch_size,
        "num_train_images": sum(item.repeats for item in items if not item.regularisation),
        "num_reg_images": sum(item.repeats for item in items if item.regularisation),
        "resolution": [width, height],
        "bucket_info": {
            "buckets": {i: {"resolution": size, "count": n} for i, (size, n) in enumerate(buckets.items())}
        },
    }
    values = {
        **_kind(model, settings),
        "modelspec.sai_model_spec": "1.0.1",
        "modelspec.implementation": "framekiln",
        "modelspec.title": name,
        "modelspec.date": started,
        "modelspec.resolution": f"{width}x{height}",
        "ss_output_name": name,
        "ss_sd_model_name": model.name,
        "ss_network_dim": settings.rank,
        "ss_network_alpha": settings.alpha,
        "ss_learning_rate": settings.learning_rate,
        "ss_lr_scheduler": settings.schedule,
        "ss_lr_warmup_steps": settings.warmup_steps,
        "ss_optimizer": settings.optimizer,
        "ss_max_train_steps": settings.steps,
        "ss_gradient_accumulation_steps": settings.accumulation,
        "ss_max_grad_norm": settings.max_grad_norm,
        "ss_caption_dropout_rate": settings.caption_dropout,
        "ss_seed": settings.seed,
        "ss_timestep_sampling": settings.timestep_sampling,
        "ss_weighting_scheme": settings.loss_weighting,
        "ss_min_timestep": settings.min_timestep,
        "ss_max_timestep": settings.max_timestep,
        "ss_discrete_flow_shift": settings.timestep_shift,
        "ss_num_train_images": dataset["num_train_images"],
        "ss_dataset_dirs": json.dumps(folders),
        "ss_datasets": json.dumps([dataset]),
        "framekiln.format": 1,
        "framekiln.task": settings.task,
        **_options(settings, items),
    }
    if trigger := cache.dataset.options.trigger_word:
        values["modelspec.trigger_phrase"] = trigger
    if settings.store_tags:
        values["ss_tag_frequency"] = json.dumps(tags)
    return {key: str(value).encode(errors="replace").decode() for key, value in values.items()}


def _options(settings: TrainSettings, items: Sequence[Item]) -> dict[str, object]:
    """Only those that are on. kohya's names are used where it has any."""
    values: dict[str, object] = {}
    if arguments := ",".join(f"{name}={value}" for name, value in parse_arguments(settings.optimizer_args).items()):
        values["ss_optimizer"] = f"{settings.optimizer}({arguments})"
    if settings.epochs:
        values |= {"ss_num_epochs": settings.epochs, "ss_num_batches_per_epoch": steps_per_epoch(items)}
    used = {
        "schedule_cycles": settings.schedule == "cosine_with_restarts",
        "cut_below": settings.cuts,
        "cut_above": settings.cuts,
        "int8_products": settings.int8_products != "off",
        "ema_decay": bool(settings.ema_decay),
        "preservation_weight": any(item.class_variants for item in items),
    }
    return values | {f"framekiln.{name}": getattr(settings, name) for name, on in used.items() if on}


def _kind(model: Trainable, settings: TrainSettings) -> dict[str, str]:
    kind = {**model.lora_metadata, "framekiln.blocks": str(block_count(model.layers()))}
    if settings.adapter == "lora":
        return kind
    arguments = _DORA_ARGUMENTS if settings.adapter == "dora" else {"algo": settings.adapter}
    return kind | {"ss_network_module": "lycoris.kohya", "ss_network_args": json.dumps(arguments)}


def hash_metadata(sha256: str) -> dict[str, str]:
    """For the hash of a file's tensors."""
    return {"sshs_model_hash": sha256, "modelspec.hash_sha256": f"0x{sha256}"}


def lora_bytes(tensors: dict[str, Tensor], metadata: dict[str, str]) -> bytes:
    """The whole file. safetensors orders metadata at random; sorted, equal LoRAs are equal files."""
    plain = safetensors.torch.save(tensors)
    start = 8 + int.from_bytes(plain[:8], "little")
    digest = hashlib.sha256(memoryview(plain)[start:]).hexdigest()
    header = json.dumps(
        {"__metadata__": dict(sorted((metadata | hash_metadata(digest)).items())), **json.loads(plain[8:start])}
    ).encode()
    header += b" " * (-len(header) % 8)
    return b"".join([len(header).to_bytes(8, "little"), header, memoryview(plain)[start:]])

"""Writing the diffusion model as an 8-bit file that the host's stock loader opens."""

import json
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from pathlib import Path

import torch
from torch import Tensor

from ..errors import KilnError
from ..files import replacing, sweep_partials
from ..limits import one_of
from ..progress import Progress, silent
from ..report import Report, printable
from ..settings.accel import SAVED_FORMATS, AccelSettings
from ..share.picking import name_of
from ..weights.header import header_bytes
from ..weights.lora import report_loras
from ..weights.naming import WeightSlice
from ..weights.quantized import to_8_bits
from ..weights.updates import merged, steps_of
from .model import Model

DEFAULTS = "framekiln.defaults"
"""In a saved file's metadata: the numbers among the model's `Defaults`, as JSON."""
_MERGED_FROM = "modelspec.merged_from"
_FORMATS = {"fp8": ("float8_e4m3fn", torch.float8_e4m3fn), "int8": ("int8_tensorwise", torch.int8)}


@dataclass(frozen=True)
class _Weight:
    """One tensor of the file, and the network's parameters that make up its rows."""

    role: str
    members: list[tuple[WeightSlice, str]]
    shape: tuple[int, ...]
    dense_dtype: torch.dtype
    note: bytes
    """The host's description of a quantized layer. Empty for a dense one."""


def save_quantized(model: Model, path: Path, format: str, progress: Progress = silent) -> int:
    """One tensor at a time, with the model's LoRAs merged in. Returns how many layers were quantized."""
    one_of("The format", format, SAVED_FORMATS)
    family = model.family
    name, dtype = _FORMATS[format]
    if not all(family.parts[role].lora_namings for role in family.denoiser_roles):
        raise KilnError(f"ComfyUI has no loader for {family.title}: quantize it with Accelerate as it loads instead.")
    sweep_partials(path.parent)
    if path.exists():
        raise KilnError(f"{path} already exists: choose another name, or delete it first.")
    model.check(family.denoiser_roles)
    weights = _plan(model, name)
    entries = (entry for key, weight in weights.items() for entry in _entries(key, weight, dtype))
    with replacing(path) as partial, partial.open("wb") as file:
        file.write(header_bytes(entries, _metadata(model)))
        for done, (key, weight) in enumerate(weights.items()):
            progress("Quantizing", done, len(weights))
            for tensor in _tensors(model, key, weight, dtype):
                file.write(tensor.contiguous().flatten().view(torch.uint8).numpy().data)
    return sum(bool(weight.note) for weight in weights.values())


def _metadata(model: Model) -> dict[str, str]:
    numbers = {name: value for name, value in asdict(model.defaults).items() if isinstance(value, int | float)}
    metadata = {"format": "pt", "framekiln.format": "1", DEFAULTS: json.dumps(numbers)}
    sources = str(model.spec("dit").checkpoint.metadata.get(_MERGED_FROM, ""))
    if loras := _merged_loras(model):
        sources = f"{sources or model.name}, {loras}"
    return metadata | ({_MERGED_FROM: printable(sources)} if sources else {})


def _merged_loras(model: Model) -> str:
    roles = model.family.denoiser_roles
    loras = (lora for lora in model.loras if any(update.role in roles for update in lora.updates))
    return ", ".join(f"{name_of(lora.path)} at {lora.strength:g}" for lora in loras)


def describe_saved(model: Model) -> Report:
    """The LoRAs that a saved file holds, what of the model it cannot hold, and whether the host can open it."""
    report = Report()
    family = model.family
    dit = model.spec("dit")
    for name, assumed in family.sizes_in_the_host(dit).items():
        if dit.settings[name] != assumed:
            report.note(
                f"ComfyUI's own loader will fail on this file or misread it, as it takes {name} to be {assumed} and "
                f"{model.name} has {dit.settings[name]:g}: open it with Load Model (Framekiln)."
            )
            break
    report_loras(model.loras, report)
    for lora in model.loras:
        for role in sorted({update.role for update in lora.updates} - set(family.denoiser_roles)):
            report.note(
                f"{name_of(lora.path)} also changes the {family.parts[role].title}, which is not in the saved file: "
                "to keep that part, apply the LoRA in Load LoRA too, with a strength_model of 0."
            )
    if model.step_cache or model.accel != AccelSettings():
        report.note("The settings of Accelerate and MagCache are not stored in a file: apply them after loading it.")
    return report


def saved_line(model: Model, file: Path, layers: int, format: str) -> str:
    merged = f", with {loras} merged in" if (loras := _merged_loras(model)) else ""
    return f"{layers} layers in {format}, {file.stat().st_size / 1e6:,.1f} MB{merged}"


def _plan(model: Model, format: str) -> dict[str, _Weight]:
    members: dict[tuple[str, str], list[tuple[WeightSlice, str]]] = {}
    for role in model.family.denoiser_roles:
        for key, _ in model.spec(role).skeleton.named_parameters():
            source = model.family.parts[role].lora_namings[0](key)
            members.setdefault((role, source.key), []).append((source, key))
    weights = {}
    for (role, name), parts in members.items():
        spec = model.spec(role)
        layers = model.family.parts[role].quantizable
        key = parts[0][1]
        rows, *rest = spec.skeleton.get_parameter(key).shape
        path = key.rpartition(".")[0]
        stored = spec.checkpoint.dtype(spec.naming(key).key)
        note = b""
        if layers and len(rest) == 1 and layers.scheme_of(path, spec.skeleton.get_submodule(path), "int8"):
            # The host heeds the flag for fp8 only.
            note = json.dumps({"format": format, "full_precision_matrix_mult": layers.is_sensitive(path)}).encode()
        dense = stored if stored.itemsize > 1 else torch.bfloat16
        ordered = sorted(parts, key=lambda part: part[0].part)
        weights[name] = _Weight(role, ordered, (rows * len(parts), *rest), dense, note)
    # Wide types first, which keeps every tensor aligned to its own size for readers that map the file.
    return dict(sorted(weights.items(), key=lambda pair: (not pair[1].note, -pair[1].dense_dtype.itemsize)))


def _entries(key: str, weight: _Weight, dtype: torch.dtype) -> Iterator[tuple[str, torch.dtype, tuple[int, ...]]]:
    yield key, dtype if weight.note else weight.dense_dtype, weight.shape
    if weight.note:
        layer = key.removesuffix(".weight")
        yield f"{layer}.weight_scale", torch.float32, (weight.shape[0], 1) if dtype == torch.int8 else ()
        yield f"{layer}.comfy_quant", torch.uint8, (len(_padded(weight.note)),)


def _padded(note: bytes) -> bytes:
    return note + b" " * (-len(note) % 4)


def _tensors(model: Model, key: str, weight: _Weight, dtype: torch.dtype) -> Iterator[Tensor]:
    spec = model.spec(weight.role)
    rows = []
    stored = {member: spec.read(member) for _, member in weight.members}
    base = {member: own.dequantize(own.values.shape, torch.float32) for member, own in stored.items()}
    updates = (update for lora in model.loras for update in lora.updates if update.role == weight.role)
    steps = steps_of([update for update in updates if update.key in base], base.__getitem__)
    for source, member in weight.members:
        value = merged(base.pop(member), steps.get(member, ()))
        rows.append(value.roll(len(value) // 2, 0) if source.swapped else value)
    value = torch.cat(rows)
    if not value.isfinite().all():
        raise KilnError(f"{spec.checkpoint.path} holds NaN or infinite values in {key}: download it again.")
    if not weight.note:
        yield value.to(weight.dense_dtype)
        return
    values, scale = to_8_bits(value, dtype, per_row=dtype == torch.int8)  # The host's fp8 takes one scale per layer.
    assert scale is not None
    yield from (values, scale, torch.tensor(list(_padded(weight.note)), dtype=torch.uint8))

"""What a run's report says of a stock model."""

from collections.abc import Iterator
from pathlib import Path

from ....core.report import Report
from ....core.weights.checkpoint import Checkpoint
from .merging import merge_noise
from .model import StockModel

_NOTICEABLE_NOISE = 0.1


def cautions(stock: StockModel) -> Iterator[str]:
    """What may spoil the LoRA."""
    if stock.recipe.distilled and not stock.training_adapter:
        yield (
            f"{stock.name} is distilled for few steps, and training undoes that, so its pictures go soft: "
            f"{stock.recipe.distilled}."
        )
    if stock.recipe.track and not stock.audio_vae:
        yield f"No sound is read from the clips, as {stock.title}'s audio VAE is not connected: connect audio_vae."
    if stock.expert_in_name and not stock.partner:
        yield (
            f"{stock.name} is one of two experts, and previews show it alone: connect both, as model and "
            "low_noise_model, or keep it to its own noise levels with cut_below or cut_above."
        )


def describe(stock: StockModel, formats: str, lora: Path, layers: list[str], report: Report) -> None:
    weights = "" if formats == "off" else f", with its weights kept in {formats}"
    report.engaged["model"] = f"{stock.name}, trained on its own {stock.prediction} objective{weights}"
    for caution in cautions(stock):
        report.note(caution)
    if stock.has_recipe:
        report.engaged["recipe"] = stock.title
    else:
        report.note(f"{stock.title} has no recipe of its own, so the general one gave the defaults.")
    if stock.training_adapter:
        report.engaged["training adapter"] = f"{stock.training_adapter.name}; it is not in the previews or the LoRA"
    if stock.clip_vision and not stock.recipe.vision_crop:
        report.not_engaged["clip_vision"] = f"{stock.title} does not take it"
    if stock.patcher.patches or stock.patcher.injections:
        report.note("The MODEL already had LoRAs or merges, which the new LoRA does not contain: use them together.")
    dora = any(key.endswith(".dora_scale") for key in Checkpoint.open(lora).tensors)
    if dora:
        report.note("Apply this DoRA with Load LoRA: ComfyUI's bypass loaders ignore its magnitudes.")
    if formats != "off" and (noise := merge_noise(stock.with_lora(lora), layers)) > _NOTICEABLE_NOISE:
        remedy = "A plain LoRA can avoid it." if dora else "Load LoRA (Bypass, Model Only) applies it exactly."
        report.note(
            f"Load LoRA merges this LoRA into the {formats} weights, and adds rounding noise of {noise:.0%} of "
            f"its change to them. The previews include that. {remedy}"
        )

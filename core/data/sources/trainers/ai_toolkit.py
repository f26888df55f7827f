"""The datasets of an ai-toolkit job."""

from typing import Any

from ....errors import KilnError
from ...limits import MAX_WINDOW_FRAMES
from ...notes import Notes
from ..schema import KEYS, PRESERVATION_ADVICE, flag, folder_list, text, whole
from .concepts import Concept
from .table import Table, several


def recognises(document: Any) -> bool:
    """A whole job, or its `datasets` alone."""
    if not isinstance(document, dict):
        return False
    config, datasets = document.get("config"), document.get("datasets")
    if isinstance(config, dict) and "process" in config:
        return True
    return isinstance(datasets, list) and any(
        isinstance(dataset, dict) and dataset.keys() & {"folder_path", "dataset_path"} for dataset in datasets
    )


def concepts(job: Table, notes: Notes) -> list[Concept]:
    processes = job.table("config").tables("process", "process") or [job]
    training = [(process, datasets) for process in processes if (datasets := process.tables("datasets", "dataset"))]
    if not training:
        raise KilnError(f"{job.path} is an ai-toolkit job with no datasets: give a job that trains a LoRA.")
    if len(training) > 1:
        raise KilnError(f"{job.path} is an ai-toolkit job of {len(training)} trainings: keep one process in it.")
    [(process, datasets)] = training
    train = process.table("train")
    shared = train.settings(batch_size="batch_size")
    if train.peek("diff_output_preservation") is True:
        train.get("diff_output_preservation", flag)
        shared["class_word"] = train.get("diff_output_preservation_class", text, "")
        if not shared["class_word"].strip():
            notes.warn(f"diff_output_preservation has no diff_output_preservation_class: {PRESERVATION_ADVICE}.")
    if trigger := process.get("trigger_word", text):
        shared["trigger_word"] = trigger
    return [_concept(dataset, shared) for dataset in datasets]


def _concept(dataset: Table, shared: dict[str, Any]) -> Concept:
    key = "dataset_path" if dataset.get("dataset_path", text) else "folder_path"
    if not (path := dataset.get(key, text)):
        raise KilnError(f"{dataset.path} has no folder_path in {dataset.label}: name its folder of pictures.")
    settings = shared | dataset.settings(
        batch_size="batch_size",
        caption_extension="caption_ext",
        is_reg="is_reg",
        flip_aug="flip_x",
        alpha_mask="alpha_mask",
        shuffle_caption="shuffle_tokens",
        keep_tokens="keep_tokens",
        caption_tag_dropout_rate="token_dropout_rate",
        caption_dropout_rate="caption_dropout_rate",
    )
    settings |= dataset.settings(caption_extension="caption_type")
    settings["default_caption"] = dataset.get("default_caption", text, "")
    settings["loss_weight"] = dataset.get("loss_multiplier", KEYS["prior_loss_weight"].parse, 1.0)
    if trigger := dataset.get("trigger_word", text):
        settings["trigger_word"] = trigger
    frames = dataset.get("num_frames", whole(1, MAX_WINDOW_FRAMES), 1)
    if frames > 1:
        settings |= {"target_frames": (frames,), "max_frames": frames}
    numbered = [folder for number in (1, 2, 3) if (folder := dataset.get(f"control_path_{number}", text))]
    settings["control_path"] = tuple(numbered) or dataset.get("control_path", folder_list, ())
    masks = dataset.get("mask_path", text, "")
    if (masks or settings.get("alpha_mask")) and dataset.get("invert_mask", flag):
        raise KilnError(
            f"{dataset.path} has invert_mask in {dataset.label}, which is not supported: "
            "invert the masks themselves, and remove the key."
        )
    return Concept(
        key,
        path,
        settings,
        [{"resolution": size} for size in dataset.get("resolution", several(KEYS["resolution"].parse), [])],
        repeats=dataset.get("num_repeats", KEYS["num_repeats"].parse, 1),
        nested=True,
        media="both" if frames > 1 else "pictures",
        mask_folder=masks,
    )

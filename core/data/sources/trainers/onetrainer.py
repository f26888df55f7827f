"""OneTrainer's concepts file, or a training config that holds its concepts."""

from typing import Any

from ....errors import KilnError
from ...limits import MAX_EPOCH_SAMPLES, MAX_WINDOW_FRAMES
from ...notes import Notes
from ..metadata import holds_caption
from ..schema import KEYS, PRESERVATION_ADVICE, flag, number, one_of, text, whole
from .concepts import Concept
from .table import Table, several

_CONCEPT_KEYS = {"name", "enabled", "include_subdirectories", "balancing", "repeats", "image", "text"}


def recognises(document: Any) -> bool:
    if isinstance(document, dict):
        listed = document.get("concepts")
        return "concept_file_name" in document or (isinstance(listed, list) and recognises(listed))
    first = document[0] if isinstance(document, list) and document else None
    if not (isinstance(first, dict) and "path" in first and first.keys() & _CONCEPT_KEYS):
        return False
    return not holds_caption(first)


def concepts(top: Table, notes: Notes) -> list[Concept]:
    """A concepts file comes as `{"concepts": [...]}`."""
    tables = top.tables("concepts", "concept")
    if not tables:
        named = top.get("concept_file_name", text, "")[:200]
        raise KilnError(f"{top.path} is OneTrainer's training config without concepts: give the concepts, {named!r}.")
    found = []
    for table in tables:
        if table.get("enabled", flag, True):
            found.append(_concept(table, top, notes))
        else:
            notes.name("Concept that is switched off", table.get("name", text) or table.label)
            table.pass_over()
    if not found:
        raise KilnError(f"{top.path} has no concept that is enabled: switch one on in OneTrainer.")
    # OneTrainer draws one of a concept's resolutions for each sample, so more of them give it no more weight.
    most = max(len(concept.sizes) or 1 for concept in found)
    for concept in found:
        share = most / (len(concept.sizes) or 1)
        concept.repeats *= share
        concept.samples = concept.samples and concept.samples * share
    return found


def _concept(table: Table, top: Table, notes: Notes) -> Concept:
    if not (path := table.get("path", text)):
        raise KilnError(f"{table.path} has no path in {table.label}: name its folder of pictures, or switch it off.")
    image, words = table.table("image"), table.table("text")
    settings = top.settings(batch_size="batch_size") | image.settings(flip_aug="enable_random_flip")
    settings |= _tag_settings(words)
    settings["loss_weight"] = table.get("loss_weight", KEYS["prior_loss_weight"].parse, 1.0)
    if frames := top.get("frames", _frames):
        settings |= {"target_frames": (frames,), "max_frames": frames}
    sizes = top.get("resolution", _sizes, [])
    if image.get("enable_resolution_override", flag):
        sizes = image.get("resolution_override", _sizes, sizes)
    source = words.get("prompt_source", one_of(("sample", "concept", "filename")))
    concept = Concept(
        "path",
        path,
        settings,
        sizes,
        name=table.get("name", text, ""),
        nested=table.get("include_subdirectories", flag, False),
        masks_beside=top.get("masked_training", flag, True),
        alternatives=True,
        caption_file=words.get("prompt_path", text, "") if source == "concept" else "",
        caption_from_name=source == "filename",
    )
    if source == "concept" and not concept.caption_file:
        raise KilnError(
            f"{table.path} takes the captions of {table.label} from one file, but has no prompt_path: set it."
        )

    kind = table.get("type", one_of(("standard", "validation", "prior_prediction")))
    if table.get("validation_concept", flag) or kind == "validation":
        settings["validation_split"] = 1.0
        concept.group = 1
        return concept
    if kind == "prior_prediction":
        problem = "Prior prediction is not supported, so this concept serves for regularisation"
        notes.name(f"{problem}; {PRESERVATION_ADVICE}", concept.name or path)
        settings["is_reg"] = True
    amount = number(0, MAX_EPOCH_SAMPLES)
    concept.repeats = table.get("balancing", amount, table.get("repeats", amount, 1))
    if table.get("balancing_strategy", one_of(("repeats", "samples"))) == "samples":
        concept.samples = concept.repeats
    return concept


def _tag_settings(words: Table) -> dict[str, Any]:
    settings = words.settings(shuffle_caption="enable_tag_shuffling", caption_separator="tag_delimiter")
    # Its other modes drop all tags at once, or the later ones more often.
    if words.peek("tag_dropout_mode") == "RANDOM" and words.get("tag_dropout_enable", flag):
        words.get("tag_dropout_mode", text)
        settings |= words.settings(caption_tag_dropout_rate="tag_dropout_probability")
    if settings.get("shuffle_caption") or settings.get("caption_tag_dropout_rate"):
        settings["keep_tokens"] = words.get("keep_tags_count", KEYS["keep_tokens"].parse, 1)
    return settings


def _sizes(value: Any) -> list[dict[str, Any]]:
    """Text such as "512,768". "640x480" is that very shape."""
    parts = [part for part in value.split(",") if part.strip()] if isinstance(value, str) else [value]
    sizes = several(KEYS["resolution"].parse)(parts)
    return [
        {"resolution": size, "enable_bucket": "x" not in str(part)} for part, size in zip(parts, sizes, strict=True)
    ]


def _frames(value: Any) -> int:
    return whole(1, MAX_WINDOW_FRAMES)(int(value) if isinstance(value, str) and value.isdecimal() else value)

"""What a shared LoRA says about itself, under the keys that LoRA browsers read."""

import base64
import io
import json
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from PIL import Image

from ..errors import KilnError
from ..media.limits import Unusable
from ..media.pictures import flatten, opened
from ..report import printable
from ..settings.share import ShareSettings
from ..weights.lora_checks import BLOCKS, HASHES
from .source import Source

TITLE = "modelspec.title"
TRIGGER = "modelspec.trigger_phrase"
THUMBNAIL = "modelspec.thumbnail"
ARCHITECTURE = "modelspec.architecture"
BASE_MODEL = "ss_base_model_version"

_THUMBNAIL_SIDE = 512
_OF_THE_MODEL = (
    *(ARCHITECTURE, BASE_MODEL, BLOCKS, "ss_v2"),
    *("modelspec.implementation", "modelspec.resolution", "modelspec.prediction_type"),
)
_OF_THE_NETWORK = ("ss_network_module", "ss_network_args")
_OUTDATED = (*HASHES, "sshs_legacy_hash", "lora_adapter_metadata")
"""The last is PEFT's config, whose alpha is multiplied into the tensors."""


def read_thumbnail(path: Path) -> Image.Image:
    try:
        with opened(path) as picture:
            return picture.frame()
    except Unusable as error:
        raise KilnError(f"The thumbnail {path} is {error}: choose a PNG, JPEG or WebP picture.") from error


def exported_metadata(source: Source, settings: ShareSettings) -> dict[str, str]:
    def is_kept(key: str) -> bool:
        public = key.startswith("modelspec.") or key in (*_OF_THE_MODEL, *_OF_THE_NETWORK, "format")
        return key not in _OUTDATED and (public or settings.training_metadata)

    return {key: _as_text(value) for key, value in source.file.metadata.items() if is_kept(key)}


def merged_metadata(sources: Sequence[Source], recipe: Sequence[Mapping[str, object]]) -> dict[str, str]:
    """What the sources agree on about their model, and all their trigger words, authors and licences."""
    metadata = {key: values[0] for key in _OF_THE_MODEL if len(values := distinct(sources, key)) == 1}
    metadata |= {key: ", ".join(distinct(sources, key)) for key in (TRIGGER, "modelspec.author", "modelspec.license")}
    metadata["modelspec.merged_from"] = ", ".join(str(entry["name"]) for entry in recipe)
    metadata["framekiln.merge"] = json.dumps(recipe)
    return {key: value for key, value in metadata.items() if value}


def distinct(sources: Iterable[Source], key: str) -> list[str]:
    return list(dict.fromkeys(filter(None, (source.text(key) for source in sources))))


def with_card(
    metadata: Mapping[str, str], title: str, settings: ShareSettings, thumbnail: Image.Image | None
) -> dict[str, str]:
    """What is left empty stays as `metadata` has it."""
    card = {
        TITLE: title,
        "ss_output_name": title,
        TRIGGER: settings.trigger_word,
        "modelspec.author": settings.author,
        "modelspec.license": settings.license,
        "modelspec.description": settings.description,
        THUMBNAIL: _data_url(thumbnail) if thumbnail else "",
    }
    given = {key: value.strip() for key, value in card.items() if value.strip()}
    whole = {"modelspec.sai_model_spec": "1.0.1", **metadata, **given}
    return {printable(key): printable(value) for key, value in whole.items()}


def with_network(metadata: Mapping[str, str], ranks: set[int], alphas: set[float], only_pairs: bool) -> dict[str, str]:
    """For a file whose factors are no longer the trained ones. kohya's word for a value that varies is "Dynamic"."""
    network = {
        key: f"{next(iter(values)):g}" if len(values) == 1 else "Dynamic"
        for key, values in (("ss_network_dim", ranks), ("ss_network_alpha", alphas))
        if values
    }
    result = {**metadata, **network}
    if only_pairs and "lycoris" in result.get("ss_network_module", ""):
        result["ss_network_module"] = "networks.lora"
        result.pop("ss_network_args", None)
    return result


def _as_text(value: object) -> str:
    """The format allows only text, but some tools write JSON's other values."""
    return value if isinstance(value, str) else json.dumps(value)


def _data_url(picture: Image.Image) -> str:
    small = flatten(picture.copy())
    small.thumbnail((_THUMBNAIL_SIDE, _THUMBNAIL_SIDE))
    small.save(data := io.BytesIO(), "JPEG", quality=85)
    return f"data:image/jpeg;base64,{base64.b64encode(data.getvalue()).decode()}"

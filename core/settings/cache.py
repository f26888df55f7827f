"""How to build a cache."""

import hashlib
import os
import re
from dataclasses import dataclass, field
from pathlib import Path

from .declaring import setting
from .model import VaeOptions


@dataclass(frozen=True)
class CacheSettings:
    vae: VaeOptions = field(default_factory=VaeOptions)
    start_frames: bool = setting(False, "Also encode what image-to-video training needs.")
    import_foreign: bool = setting(
        False, "Take sd-scripts' or musubi-tuner's cache files unless stale.", public="import_kohya"
    )
    prune: bool = setting(False, "Delete entries that this dataset and model no longer use.")

    @property
    def kinds(self) -> tuple[str, ...]:
        """Of entries."""
        return ("latents", "text", "mask", "start") if self.start_frames else ("latents", "text", "mask")


def default_name(source: Path) -> str:
    """A folder name per dataset, so that pruning one cache spares the others."""
    real = Path(os.path.realpath(source))  # Path.resolve raises at a loop of links.
    label = re.sub(r"[^\w-]+", "_", real.stem)[:40]
    return f"{label}-{hashlib.sha256(bytes(real)).hexdigest()[:8]}"

"""The sizes that a dataset is cut to. They are the model's, which the page cannot ask until a node has run."""

from pathlib import Path

from ....core.settings.dataset import STAND_IN, MediaSpec

_specs: dict[Path, MediaSpec] = {}


def note_spec(source: Path, spec: MediaSpec) -> None:
    _specs[source] = spec


def spec_for(source: Path) -> tuple[MediaSpec, bool]:
    """That of the model that last read `source`, and whether there was one."""
    return _specs.get(source, STAND_IN), source in _specs

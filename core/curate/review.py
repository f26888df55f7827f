"""What training would make of each file, and what the user should look at."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from ..data.items.buckets import cover
from ..data.items.probe_cache import ProbeCache
from ..data.load import Sources, read_sources
from ..data.notes import LEFT_OUT, base_folder, counted, short_name
from ..data.report import shape_label
from ..data.types import Item
from ..progress import Progress
from ..settings.dataset import MediaSpec
from . import looks

NEAR_COPY = "Near-duplicate"
LEAKS = "Held out, but nearly repeats a training picture"
BLURRED = "Blurred"
SMALL = "Too small for the chosen size"
SKIPPED = "Skipped"

_UPSCALED = "Upscaled more than"
_MOST_NAMED = 12


@dataclass
class Findings:
    """Of one file. Without `facts`, it is not trained on."""

    facts: str = ""
    crop: tuple[float, float] | None = None
    """The shares of its width and height that are kept, around the centre."""
    size: tuple[int, int] | None = None
    held_out: bool = False
    warnings: dict[str, str] = field(default_factory=dict)
    """Each kind with its details."""
    twins: int | None = None
    """A number that near-duplicates share."""


@dataclass(frozen=True)
class Review:
    files: dict[str, Findings]
    """By path."""
    remarks: list[str]
    """About the dataset as a whole, and about files that belong to no item."""


def review(sources: Sources, spec: MediaSpec, memo_dir: Path | None, progress: Progress) -> Review:
    dataset, _ = read_sources(sources, spec, memo_dir, progress)
    base = base_folder(sources.source)
    entries = [entry for subset in sources.subsets for entry in subset.entries]
    files = {entry.media.path: Findings() for entry in entries}
    items: dict[str, list[Item]] = defaultdict(list)
    for item in dataset.items:
        items[str(item.path)].append(item)
    for path, own in items.items():
        files[path] = _trained(own)

    general: dict[str, list[str]] = defaultdict(list)
    for skipped in dataset.skipped:
        if skipped.reason.startswith(LEFT_OUT):
            continue
        if findings := files.get(str(skipped.path)):
            findings.warnings[SKIPPED] = skipped.reason
        else:
            general[f"{SKIPPED}, {skipped.reason}"].append(short_name(skipped.path, base))
    by_name = {short_name(path, base): findings for path, findings in files.items()}
    for problem, names in sources.notes.named().items():
        for findings in filter(None, map(by_name.get, names)):
            findings.warnings[SMALL if problem.startswith(_UPSCALED) else problem] = ""
        if not names or any(name not in by_name for name in names):
            general[problem] = [name for name in names if name not in by_name]

    stills = [entry.media for entry in entries if (made := items.get(entry.media.path)) and not made[0].timeline]
    memo = ProbeCache(memo_dir, sources.source, f"looks {looks.FORMAT}")
    try:
        seen = memo.read("details", stills, lambda path, _: looks.look_at(path), progress)
    finally:
        memo.save(sources.scanner.seen)
    paths = [path for path in items if not isinstance(seen.get(path, ""), str)]
    judged = [looks.Look(*seen[path]) for path in paths]
    for path, look in zip(paths, judged, strict=True):
        if look.blur >= looks.BLURRED:
            files[path].warnings[BLURRED] = ""
    _name_near_copies([files[path] for path in paths], judged, [short_name(path, base) for path in paths], progress)
    return Review(files, [_remark(problem, names) for problem, names in general.items()])


def _trained(items: list[Item]) -> Findings:
    """With several resolutions, the crop is that of the largest."""
    item = max(items, key=lambda item: item.bucket[0] * item.bucket[1])
    resized = item.resized or cover(item.size, item.bucket)
    shapes = dict.fromkeys(shape_label(each.bucket, each.frames) for each in items)
    facts = [f"{item.size[0]}x{item.size[1]} → {'; '.join(shapes)}"]
    if (windows := len({(each.start, each.frames) for each in items})) > 1:
        facts.append(counted(windows, "window"))
    facts += ["held out"] * item.validation + ["regularisation"] * item.regularisation
    crop = round(item.bucket[0] / resized[0], 4), round(item.bucket[1] / resized[1], 4)
    return Findings(", ".join(facts), crop, item.size, item.validation)


def _name_near_copies(files: list[Findings], judged: list[looks.Look], names: list[str], progress: Progress) -> None:
    held_out = np.array([findings.held_out for findings in files], bool)
    twin, leak, group = np.full((3, len(files)), -1)
    for own, near in looks.near_copies(judged, lambda: progress("Comparing", 0, 1)):
        group[own] = own if group[own] < 0 else group[own]
        first_met = near[twin[near] < 0]
        twin[first_met], group[first_met] = own, group[own]
        twin[own] = near[0] if twin[own] < 0 else twin[own]
        across = near[held_out[near] != held_out[own]]
        if not held_out[own]:
            leak[across] = own
        elif len(across):
            leak[own] = across[0]
    for place in np.flatnonzero(twin >= 0):
        files[place].warnings[NEAR_COPY] = names[twin[place]]
        files[place].twins = int(group[place])
    for place in np.flatnonzero(leak >= 0):
        files[place].warnings[LEAKS] = names[leak[place]]


def _remark(problem: str, names: Sequence[str]) -> str:
    more = f" and {len(names) - _MOST_NAMED:,} more" if len(names) > _MOST_NAMED else ""
    return f"{problem}: {', '.join(names[:_MOST_NAMED])}{more}" if names else problem

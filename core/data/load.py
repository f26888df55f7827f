"""Loading a dataset, and telling cheaply whether it has changed."""

import hashlib
from collections.abc import Sequence
from pathlib import Path

from ..errors import KilnError
from ..media.probe import Prober
from ..media.text import read_text
from ..paths import ANYWHERE, Roots
from ..progress import Progress, silent
from ..settings.dataset import DatasetOptions, MediaSpec
from .items.balance import Split, hold_out, match_regularisation
from .items.builder import Contents, ItemMaker
from .items.probe_cache import ProbeCache
from .items.rules import Rules, option_settings, rules_for
from .limits import MAX_CAPTION_BYTES, MAX_EPOCH_SAMPLES, MAX_ITEMS
from .notes import Notes, base_folder, count_reasons
from .sources.entries import discover
from .sources.scan import File, Scanner
from .sources.subsets import Subset
from .types import Clip, Dataset, Item

_ITEMS_PER_REPORT = 1000


def load_dataset(
    options: DatasetOptions,
    spec: MediaSpec,
    *,
    roots: Roots = ANYWHERE,
    memo_dir: Path | None = None,
    progress: Progress = silent,
) -> Dataset:
    """Read a folder, a config or a metadata file. With `memo_dir`, unchanged files are not opened again."""
    option_settings(options)
    source = roots.check(options.source)
    scanner, notes = Scanner(roots, progress), Notes(base_folder(source))
    parts = [(subset, rules_for(subset, options, spec, notes)) for subset in discover(source, scanner, notes)]

    memo = ProbeCache(memo_dir, source)
    try:
        contents = _read(parts, memo, progress)
    finally:
        memo.save(scanner.seen)

    items: list[Item] = []
    splits: list[Split] = []
    clips: list[Clip] = []
    captioned = False
    entries = sum(len(subset.entries) for subset, _ in parts)
    for subset, rules in parts:
        maker = ItemMaker(subset, rules, spec.fps, contents, notes)
        split = (rules.settings["validation_split"], rules.settings["validation_seed"])
        for item in maker.items():
            items.append(item)
            splits.append(split)
            if len(items) > MAX_ITEMS:
                raise KilnError(f"{source} gives over {MAX_ITEMS:,} items: use fewer files or a larger frame stride.")
            if not len(items) % _ITEMS_PER_REPORT:
                progress("Sorting into buckets", min(len(items), entries), entries)
        clips += maker.clips
        captioned |= maker.captioned

    items = match_regularisation(hold_out(items, splits, notes), notes)
    _name_copies(items, notes)
    dataset = Dataset(options, tuple(items), notes.skipped(), notes.warnings(), tuple(dict.fromkeys(clips)))
    _check_trainable(dataset, source, captioned)
    return dataset


def fingerprint(source: Path, roots: Roots = ANYWHERE) -> str:
    """A value that changes when a file that the dataset reads is edited, added or removed. It never raises."""
    scanner, notes = Scanner(roots), Notes(Path())
    try:
        discover(roots.check(source), scanner, notes)
        failure = ""
    except KilnError as error:
        failure = str(error)
    return hashlib.sha256(ascii((scanner.seen, notes.warnings(), notes.skipped(), failure)).encode()).hexdigest()


def _read(parts: Sequence[tuple[Subset, Rules]], memo: ProbeCache, progress: Progress) -> Contents:
    pictures: list[File] = []
    motion: list[File] = []
    captions: list[File] = []
    for subset, rules in parts:
        for entry in subset.entries if rules.settings["num_repeats"] else ():
            if entry.frames:
                pictures += entry.frames if rules.windows else ()
            else:
                (motion if rules.windows else pictures).append(entry.media)
            if entry.mask:
                pictures.append(entry.mask)
            if entry.caption_file:
                captions.append(entry.caption_file)
    return Contents(
        pictures=memo.read("pictures", pictures, Prober(motion=False), progress),
        motion=memo.read("pictures and clips", motion, Prober(motion=True), progress),
        captions=memo.read("captions", captions, lambda path, _: read_text(path, MAX_CAPTION_BYTES), progress),
    )


def _name_copies(items: Sequence[Item], notes: Notes) -> None:
    first: dict[tuple[int, str], Item] = {}
    for item in items:
        original = first.setdefault((item.group, item.digest), item)
        if original is not item and original.path != item.path:
            notes.name("Exact copy of another file, so it is trained on more often", item.path)


def _check_trainable(dataset: Dataset, source: Path, captioned: bool) -> None:
    if not dataset.items and dataset.skipped:
        example = dataset.skipped[0]
        raise KilnError(
            f"Nothing in {source} can be trained on ({count_reasons(dataset.skipped)}; for example "
            f"{example.path.name}, {example.reason}): replace those files or change the settings."
        )
    if not dataset.items:
        raise KilnError(f"{source} leads to no pictures or clips: name the folder that holds them.")
    samples = sum(item.repeats for item in dataset.items if not item.validation)
    if not samples:
        raise KilnError(f"All of {source} is held out for validation: lower validation_split.")
    if samples > MAX_EPOCH_SAMPLES:
        raise KilnError(f"{source} gives {samples:,} samples an epoch, over {MAX_EPOCH_SAMPLES:,}: lower the repeats.")
    if not (captioned or dataset.options.allow_uncaptioned):
        raise KilnError(
            f"No caption was found in {source}: put a .txt file of the same name beside each picture or clip, "
            "or allow uncaptioned training."
        )

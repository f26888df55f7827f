"""Loading a dataset, and telling cheaply whether it has changed."""

import hashlib
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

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
from .notes import NOT_NEEDED, OURS, UNUSED_REFERENCE, Notes, base_folder, count_reasons, counted, short_name
from .sources.entries import discover
from .sources.scan import File, Scanner
from .sources.subsets import Subset
from .strays import without_strays
from .types import Clip, Dataset, Item

_ITEMS_PER_REPORT = 1000


@dataclass(frozen=True)
class Sources:
    """The files that a source leads to. Only configs and metadata files have been opened."""

    options: DatasetOptions
    source: Path
    subsets: list[Subset]
    scanner: Scanner
    notes: Notes


def load_dataset(
    options: DatasetOptions,
    spec: MediaSpec,
    *,
    roots: Roots = ANYWHERE,
    memo_dir: Path | None = None,
    progress: Progress = silent,
) -> Dataset:
    """Read a folder, a config or a metadata file. With `memo_dir`, unchanged files are not opened again."""
    sources = find_sources(options, spec, roots, progress)
    dataset, captioned = read_sources(sources, spec, memo_dir, progress)
    _check_trainable(dataset, sources.source, captioned, sources.notes)
    return dataset


def find_sources(options: DatasetOptions, spec: MediaSpec, roots: Roots, progress: Progress = silent) -> Sources:
    option_settings(options)
    source = roots.check(options.source)
    scanner, notes = Scanner(roots, progress), Notes(base_folder(source))
    keys = dict(options.config_keys)
    if options.resolution or options.resolutions:
        keys.pop("resolution", None)
    subsets = discover(source, scanner, notes, spec.references > 0, options.reference_folders, keys)
    return Sources(options, source, subsets, scanner, notes)


def read_sources(sources: Sources, spec: MediaSpec, memo_dir: Path | None, progress: Progress) -> tuple[Dataset, bool]:
    """The dataset, even if nothing in it can be trained on, and whether any item has a caption."""
    options, source, subsets, notes = sources.options, sources.source, sources.subsets, sources.notes
    parts = [(subset, rules) for subset in subsets for rules in rules_for(subset, options, spec, notes)]
    _check_epoch(sum(_expected_samples(subset, rules) for subset, rules in parts), source)
    _check_class_word(parts, options, notes)

    memo = ProbeCache(memo_dir, source)
    try:
        contents = _read(parts, memo, progress)
    finally:
        memo.save(sources.scanner.seen)

    subsets = without_strays([subset for subset, _ in parts], contents, notes)
    parts = [(subset, rules) for subset, (_, rules) in zip(subsets, parts, strict=True)]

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
    _name_uneven(items, notes)
    # A LoRA's metadata names the trigger word, which a config may have set.
    triggers = {rules.settings["trigger_word"] for _, rules in parts if not rules.settings["is_reg"]}
    if len(triggers) == 1 and all(triggers) and not options.trigger_word:
        options = replace(options, trigger_word=triggers.pop())
    dataset = Dataset(options, tuple(items), notes.skipped(), notes.warnings(), tuple(dict.fromkeys(clips)))
    return dataset, captioned


def fingerprint(source: Path, roots: Roots = ANYWHERE, reference_folders: str = "") -> str:
    """A value that changes when a file that the dataset reads is edited, added or removed. It never raises."""
    scanner, notes = Scanner(roots), Notes(Path())
    failure = ""
    # References that cannot be found stop only a model that takes them.
    for takes_references in (True, False):
        try:
            discover(roots.check(source), scanner, notes, takes_references, reference_folders)
            break
        except KilnError as error:
            failure += str(error)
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
            pictures += entry.references
            if entry.caption_file:
                captions.append(entry.caption_file)
    return Contents(
        pictures=memo.read("pictures", pictures, Prober(motion=False), progress),
        motion=memo.read("pictures and clips", motion, Prober(motion=True), progress),
        captions=read_captions(memo, captions, progress),
    )


def read_captions(memo: ProbeCache, files: Sequence[File], progress: Progress) -> dict[str, Any]:
    return memo.read("captions", files, lambda path, _: read_text(path, MAX_CAPTION_BYTES), progress)


def _name_copies(items: Sequence[Item], notes: Notes) -> None:
    first: dict[tuple[object, ...], Item] = {}
    for item in items:
        original = first.setdefault((item.group, item.digest, *(each.digest for each in item.references)), item)
        if original is not item and original.path != item.path:
            notes.name("Exact copy of another file, so it is trained on more often", item.path)


def _name_uneven(items: Sequence[Item], notes: Notes) -> None:
    """A last reference that was forgotten looks like one that is not needed, so it can only be pointed out."""
    concept = [item for item in items if not item.regularisation]
    counts = Counter((item.group, len(item.references)) for item in concept)
    # The commonest comes last, and of equally common ones the largest.
    usual = dict(sorted(counts, key=lambda key: (counts[key], key)))
    for item in concept:
        if (count := len(item.references)) != usual[item.group]:
            notes.name(f"Trained with {counted(count, 'reference')}, where others have {usual[item.group]}", item.path)


def _expected_samples(subset: Subset, rules: Rules) -> int:
    """Known before any file is read. Regularisation pictures are cut to size later, and a clip may give more."""
    share = 0 if rules.settings["is_reg"] else 1 - rules.settings["validation_split"]
    return int(len(subset.entries) * rules.settings["num_repeats"] * share)


def _check_class_word(parts: Sequence[tuple[Subset, Rules]], options: DatasetOptions, notes: Notes) -> None:
    """A config's class word is only warned of, as the rest of that config can be trained on."""
    preserved = [(subset, rules.captions.trigger) for subset, rules in parts if rules.captions.class_word]
    if options.class_word.strip() and preserved and not any(trigger for _, trigger in preserved):
        raise KilnError(
            f"The class word for {options.source} takes the place of a trigger word, and none is set: "
            "give a trigger_word, or leave class_word empty."
        )
    for subset, trigger in preserved:
        if not trigger:
            notes.name("No trigger word for the class word to replace, so no output preservation in", subset.name)


def _check_epoch(samples: int, source: Path) -> None:
    if samples > MAX_EPOCH_SAMPLES:
        raise KilnError(f"{source} gives {samples:,} samples an epoch, over {MAX_EPOCH_SAMPLES:,}: lower the repeats.")


def _check_trainable(dataset: Dataset, source: Path, captioned: bool, notes: Notes) -> None:
    if not dataset.items and dataset.skipped:
        last = (NOT_NEEDED, OURS, UNUSED_REFERENCE)
        example = min(dataset.skipped, key=lambda entry: [entry.reason.startswith(category) for category in last])
        if example.reason.startswith(NOT_NEEDED):
            name = short_name(example.path, base_folder(source))
            raise KilnError(
                f"{source} holds only regularisation pictures, such as {name}: "
                "add the pictures to learn from, or give that folder as the source."
            )
        raise KilnError(
            f"Nothing in {source} can be trained on ({count_reasons(dataset.skipped)}; for example "
            f"{example.path.name}, {example.reason}): replace those files or change the settings."
        )
    if not dataset.items:
        raise KilnError(f"{source} leads to no pictures or clips: name the folder that holds them.")
    samples = sum(item.repeats for item in dataset.items if not item.validation)
    if not samples:
        raise KilnError(f"All of {source} is held out for validation: lower validation_split.")
    _check_epoch(samples, source)
    if captioned or dataset.options.allow_uncaptioned:
        return
    found, remedy = "", "put a .txt file of the same name beside each picture or clip"
    if notes.lead:
        problem, remedy, name = notes.lead
        found = f" ({name}: {problem})"
    raise KilnError(f"No caption was found in {source}{found}: {remedy}, or allow uncaptioned training.")

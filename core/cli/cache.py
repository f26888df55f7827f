"""Encode a dataset's latents and text. Only what changed is encoded again."""

import signal
import threading
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from ..data.types import Dataset
from ..progress import Progress
from ..requirements import require
from ..settings.dataset import MediaSpec
from . import options, stock
from .display import Bars, CommandResult

if TYPE_CHECKING:
    from ..cache.index import Cache
    from ..train.ranks import Ranks
    from ..train.trainable import Trainable


def add_arguments(parser: ArgumentParser) -> None:
    options.add_cache(parser)


def run(args: Namespace, progress: Bars) -> CommandResult:
    with launched(args, progress) as launch:
        encoders = launch.model.encoders
        from ..train.sharding import build_together

        folder, settings = options.cache_settings_from(args)
        dataset = read_dataset(args, encoders.media, launch)
        cache = build_together(encoders, dataset, folder, settings, launch.ranks, launch.progress)
    return CommandResult(cache.describe(), as_json(cache)) if launch.ranks.is_main else CommandResult("", {})


@dataclass(frozen=True)
class Launch:
    ranks: "Ranks"
    model: "Trainable"
    library: stock.Library | None
    progress: Progress


@contextmanager
def launched(args: Namespace, bars: Bars) -> Iterator[Launch]:
    """Alone or under torchrun, where only the first rank shows anything.

    A signal to stop cancels at the next call of `progress`, so never halfway through a step or a save. A second
    Ctrl-C does not wait.
    """
    library = stock.library_from(args)
    require("safetensors")
    from ..train.ranks import joined

    signals: list[int] = []

    def remember(number: int, frame: object) -> None:
        signals.append(number)
        if ranks.count == 1 and signals.count(signal.SIGINT) > 1:
            raise KeyboardInterrupt

    def progress(stage: str, done: int, total: int) -> None:
        if signals:
            raise KeyboardInterrupt
        if ranks.is_main:
            bars(stage, done, total)

    with ExitStack() as handlers, joined(args.device) as (ranks, device):
        if threading.current_thread() is threading.main_thread():
            for number in _stop_signals():
                handlers.callback(signal.signal, number, signal.signal(number, remember))
        args.json = args.json and ranks.is_main
        with options.trainable_from(args, library, device, progress, ranks.is_main) as model:
            yield Launch(ranks, model, library, progress)


def _stop_signals() -> list[signal.Signals]:
    """With a closed terminal, unless under `nohup`, and Windows' Ctrl-Break."""
    more = [number for number in signal.Signals if number.name in ("SIGHUP", "SIGBREAK")]
    return [signal.SIGINT, signal.SIGTERM, *(number for number in more if signal.getsignal(number) != signal.SIG_IGN)]


def read_dataset(args: Namespace, media: MediaSpec, launch: Launch) -> Dataset:
    from ..data.report import describe

    dataset = options.dataset_from(args, media, launch.progress, options.cache_settings_from(args)[0] / "probes")
    if launch.ranks.is_main:
        print(describe(dataset))  # Before the long part, while there is still time to stop it.
    return dataset


def as_json(cache: "Cache") -> dict[str, Any]:
    return {
        "cache_dir": str(cache.store.folder),
        "bytes": cache.store.size(),
        "encoded": cache.encoded,
        "reused": cache.reused,
        "imported": cache.imported,
        "skipped": [{"path": str(skip.path), "reason": skip.reason} for skip in cache.dataset.skipped],
        "warnings": [*cache.dataset.warnings, *cache.notes],
    }

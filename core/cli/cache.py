"""Encode a dataset's latents and text. Only what changed is encoded again."""

from argparse import ArgumentParser, Namespace
from typing import TYPE_CHECKING, Any

from . import options
from .display import Bars, Outcome

if TYPE_CHECKING:
    from ..cache.index import Cache
    from ..families.model import Model


def add_arguments(parser: ArgumentParser) -> None:
    options.add_cache(parser)


def run(args: Namespace, progress: Bars) -> Outcome:
    cache = build(args, options.runnable_model(args), progress)
    return Outcome(cache.describe(), as_json(cache))


def build(args: Namespace, model: "Model", progress: Bars) -> "Cache":
    from ..cache.builder import build_cache
    from ..data.report import describe
    from ..families.precision import pick_device

    (folder, settings), device = options.cache_settings_from(args), pick_device(args.device)
    dataset = options.dataset_from(args, model, progress, folder / "probes")
    print(describe(dataset))  # Before the long part, while there is still time to stop it.
    return build_cache(model, dataset, folder, device, settings, progress=progress)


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

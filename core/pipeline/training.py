"""Plan, cache, train: what the nodes, the command and the demo all do, for any `Trainable`."""

from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass, field, replace
from pathlib import Path

from ..cache.index import Cache
from ..data.types import Dataset
from ..files import require_writable
from ..held import HeldError
from ..media.charts import save_png
from ..paths import ANYWHERE, Roots
from ..progress import Progress, silent
from ..report import Report
from ..settings.cache import CacheSettings
from ..settings.train import TrainSettings
from ..train.loop import train
from ..train.plan import plan_run
from ..train.ranks import Ranks
from ..train.run.best import current_best
from ..train.run.changes import Asked
from ..train.run.choice import choose_run
from ..train.run.events import Event
from ..train.run.folder import Run
from ..train.run.forks import Fork
from ..train.run.lock import locked
from ..train.run.plot import loss_plot
from ..train.sharding import build_together
from ..train.steering import Steering
from ..train.trainable import Trainable


@dataclass(frozen=True)
class Uncached:
    """A dataset, and where its cache goes."""

    load: Callable[[], Dataset]
    """Called once the plan stands, as a large folder takes long to read."""
    folder: Path
    settings: CacheSettings = field(default_factory=CacheSettings)
    roots: Roots = ANYWHERE


@dataclass(frozen=True)
class Trained:
    run: Run
    cache: Cache
    settings: TrainSettings
    """With the defaults filled in, and the step that the run ended at."""
    report: Report

    @property
    def lora(self) -> Path:
        return self.run.newest_lora()

    @property
    def best(self) -> Path | None:
        """Only if the file is the step that the report names."""
        return self.run.best if current_best(self.run) else None


def train_lora(
    model: Trainable,
    data: Uncached | Cache,
    settings: TrainSettings,
    folder: Path,
    progress: Progress = silent,
    *,
    ranks: Ranks | None = None,
    in_series: bool = False,
    steering: Steering | None = None,
    on_event: Callable[[Run, Event], None] = lambda run, event: None,
) -> Trained:
    """Starts or continues the run in `folder`. Whatever can be refused is, before anything is encoded.

    If that run has other settings or data, `settings.on_change` decides, and a fork is `folder-2`. With `in_series`
    the folder stands for its forks too, whatever the choice, as a node's run name does.
    """
    ranks = ranks or Ranks()
    report = Report()
    plan = plan_run(model, settings, ranks.count)
    folder = folder if folder.name not in ("", "..") else folder.resolve()  # A fork is named after it.
    fork = _check_folders(folder, settings) if ranks.is_main else None

    if isinstance(data, Cache):
        cache = data
    else:
        wanted = replace(data.settings, start_frames=settings.task == "image-to-video")
        model.encoders.check(wanted.kinds)
        cache = build_together(model.encoders, data.load(), data.folder, wanted, ranks, progress, data.roots)
    plan, run = plan.counted(cache), Run(folder)
    if ranks.is_main:
        asked = Asked(plan.record(), plan.model, cache)
        run, fork = choose_run(folder, asked, settings.on_change, fork, report, in_series=in_series)
        plan = replace(plan, fork=fork)
    run = replace(run, folder=folder.with_name(ranks.gather(run.folder.name)[0]))

    with closing(train(model, plan, cache, run, report, progress, ranks, steering)) as events:
        for event in events:
            on_event(run, event)
    if ranks.is_main:
        try:
            save_png(run.plot, loss_plot(run.events()))
        except HeldError:
            report.note(f"{run.plot.name} is in use or read-only, so it does not show the latest steps.")
    finished_at = (run.recorded() or {}).get("finished_at") if ranks.is_main else None
    return Trained(run, cache, replace(plan.settings, steps=finished_at or plan.settings.steps), report)


def _check_folders(folder: Path, settings: TrainSettings) -> Fork | None:
    """A run that another process is training can be forked, and nothing else."""
    run, fork = Run(folder), Fork.at(settings.fork_from) if settings.fork_from else None
    if (fork or settings.on_change == "fork") and run.recorded():
        require_writable(folder.parent)
    else:
        with locked(run):
            run.recorded()
    return fork

"""Plan, cache, train: what the nodes, the command and the demo all do, for any `Trainable`."""

from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass, field, replace
from pathlib import Path

from ..cache.index import Cache
from ..data.types import Dataset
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
from ..train.run.events import Event
from ..train.run.folder import Run
from ..train.run.lock import locked
from ..train.run.plot import loss_plot
from ..train.run.series import run_for_data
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
    """With the defaults filled in."""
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
    fork: bool = False,
    steering: Steering | None = None,
    on_event: Callable[[Run, Event], None] = lambda run, event: None,
) -> Trained:
    """Starts or continues the run in `folder`. Whatever can be refused is, before anything is encoded.

    With `fork`, a run that was trained on other data is kept, and this one is `folder-2`. Otherwise that is refused.
    """
    ranks = ranks or Ranks()
    report = Report()
    plan = plan_run(model, settings, ranks.count)
    run = Run(folder)
    if ranks.is_main:
        with locked(run):
            run.recorded()

    if isinstance(data, Cache):
        cache = data
    else:
        wanted = replace(data.settings, start_frames=settings.task == "image-to-video")
        model.encoders.check(wanted.kinds)
        cache = build_together(model.encoders, data.load(), data.folder, wanted, ranks, progress, data.roots)
    if fork:
        run = run_for_data(folder, cache, report)

    with closing(train(model, plan, cache, run, report, progress, ranks, steering)) as events:
        for event in events:
            on_event(run, event)
    if ranks.is_main:
        try:
            save_png(run.plot, loss_plot(run.events()))
        except HeldError:
            report.note(f"{run.plot.name} is in use or read-only, so it does not show the latest steps.")
    return Trained(run, cache, plan.counted(cache).settings, report)

"""What a KILN_MODEL carries: a model of one of our families, or the user's own MODEL, CLIP and VAE."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from ..core.errors import KilnError, brief
from ..core.requirements import MODELS, TRAINING
from ..core.settings.model import VaeOptions
from .host.job import Bar, device_job, job

if TYPE_CHECKING:
    from ..core.train.trainable import Trainable


def is_stock(model: Any) -> bool:
    return not hasattr(model, "family")


def require_family(model: Any, instead: str) -> None:
    """For a node that runs our own forward. `instead` is what does the same for a stock model."""
    if is_stock(model):
        raise KilnError(f"This node takes a model from Load Model (Framekiln): for ComfyUI's own, use {instead}.")


@contextmanager
def stock_job() -> Iterator[Bar]:
    """The host manages the device itself. A host that has changed costs this feature and no other."""
    with job(*TRAINING) as bar:
        try:
            from .host.stock import trainable  # noqa: F401
        except (ImportError, AttributeError) as error:
            raise KilnError(
                f"Framekiln cannot train the models of this version of ComfyUI ({brief(error)}): update both."
            ) from error
        yield bar


@contextmanager
def training_job(model: Any, vae: VaeOptions) -> Iterator[tuple["Trainable", Bar]]:
    if is_stock(model):
        with stock_job() as bar:
            from .host.stock.encoders import StockEncoders
            from .host.stock.trainable import StockTrainable

            yield StockTrainable(StockEncoders(model, vae)), bar
        return
    with device_job(*TRAINING, *MODELS) as (device, bar):
        from ..core.pipeline.trainable import FamilyTrainable

        yield FamilyTrainable(model, device, vae), bar

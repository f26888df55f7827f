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


def is_host_model(model: Any) -> bool:
    """Whether it is a MODEL. Through the API, MagCache's output and any `*` output fit every socket."""
    return hasattr(model, "model_options")


def is_stock(model: Any) -> bool:
    """Refuses what is no KILN_MODEL."""
    if hasattr(model, "family"):
        return False
    if hasattr(model, "low_noise"):
        return True
    given = "ComfyUI's own MODEL" if is_host_model(model) else f"a {type(model).__name__}"
    raise KilnError(f"This node's model is {given}: connect Use Stock Model, Load Model or Load Model Folder.")


def require_family(model: Any, instead: str) -> None:
    """For a node that runs our own forward. `instead` is what does the same for a stock model."""
    if is_host_model(model) or is_stock(model):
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

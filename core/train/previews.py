"""Samples of the LoRA in training. They draw their own noise and change nothing, and one that fails ends nothing."""

import io
import os
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from PIL import ExifTags, Image, ImageOps, ImageSequence

from ..cache.index import Cache
from ..cache.pixels import given_pictures
from ..errors import KilnError, explained
from ..files import write_bytes
from ..media.charts import save_png, to_image
from ..media.parameters import lora_field, parameters_text, request_fields
from ..media.writer import write_mp4
from ..progress import Progress
from ..settings.request import Request
from ..settings.train import TrainSettings
from .run.events import Event
from .run.folder import Run
from .trainable import Trainable, TrainingNetwork

_MOST_DEFAULT_STEPS = 20

Tick = Callable[[], None]
"""Called now and then. It may raise to cancel."""


class Previews:
    def __init__(self, model: Trainable, cache: Cache, settings: TrainSettings) -> None:
        self._model = model
        self._cache = cache
        self._lines = settings.preview_prompts
        self._requests = [filled_preview(request, model, cache) for request in settings.previews()]
        self._own_size = [not (request.width or request.height) for request in settings.previews()]
        self._encoded: dict[int, Any] = {}
        self._failures: dict[int, str] = {}

    def encode(self, tick: Tick) -> None:
        """Once, before the network takes the device."""
        for number, request in enumerate(self._requests):
            with self._attempt(number, tick) as progress:
                self._requests[number] = request = self._with_pictures(request, number)
                self._encoded[number] = self._model.encode_preview(request, progress)

    def _with_pictures(self, request: Request, number: int) -> Request:
        """From a held-out item, if there is one. With references, each prompt takes another item's."""
        items = sorted((entry.item for entry in self._cache.entries), key=lambda item: not item.validation)
        edits = [item for item in items if item.references]
        item = edits[number % len(edits)] if edits else items[0]
        given = given_pictures(item, False, self._cache.settings.start_frames)
        if edits and self._own_size[number]:
            request = replace(request, width=given.width, height=given.height)
        references = tuple(Image.fromarray(pixels[0].numpy()) for pixels in given.references)
        start = None if given.start is None else Image.fromarray(given.start[0].numpy())
        return replace(request, start_image=start, references=references)

    def make(self, number: int, network: TrainingNetwork, run: Run, step: int, tick: Tick) -> Event:
        about = {"step": step, "number": number, "prompt": self._lines[number]}
        if number in self._encoded:
            with self._attempt(number, tick) as progress:
                request = self._requests[number]
                pixels, sound = network.preview(request, self._encoded[number], progress)
                if not pixels.isfinite().all():
                    raise KilnError("The sample holds NaN or infinite values: lower the learning rate, or use fp32.")
                progress("Saving", 0, 1)  # The last chance to learn that the folder has been moved.
                frames = [_after(request.references, to_image(frame)) for frame in pixels]
                fps, parameters = self._model.defaults.fps, self._parameters(number, run, step)
                file = run.preview(step, number, ".png" if len(frames) == 1 else ".webp")
                _save(file, frames, fps, parameters)
                event = {"event": "preview", **about, "file": run.relative(file)}
                if sound:
                    write_mp4(video := file.with_suffix(".mp4"), np.stack(frames), fps, parameters, sound)
                    event["with_sound"] = run.relative(video)
                return event
        return {"event": "preview_failed", **about, "reason": self._failures[number]}

    def _parameters(self, number: int, run: Run, step: int) -> str:
        request = self._requests[number]
        own = run.checkpoint(step) if run.checkpoint(step).exists() else run.lora
        loras = [*getattr(self._model, "loras", ()), (own, 1.0)]
        fields = request_fields(request) | {
            "Model": self._model.name,
            "LoRAs": lora_field(loras if step else loras[:-1]),
        }
        fields |= {"Run": run.folder.name, "Training step": step}
        return parameters_text(request.prompt, request.negative, fields)

    @contextmanager
    def _attempt(self, number: int, tick: Tick) -> Iterator[Progress]:
        """Keeps the reason for a failure, and lets a cancel through."""
        ticking = False

        def progress(stage: str, done: int, total: int) -> None:
            nonlocal ticking
            ticking = True
            tick()
            ticking = False

        try:
            with explained():
                yield progress
        except Exception as error:
            if ticking:
                raise
            self._failures[number] = str(error) if isinstance(error, KilnError) else f"{type(error).__name__}: {error}"


def latest_previews(run: Run, events: Sequence[Event]) -> list[Path]:
    """The whole files of the last step that has any, in the order of their prompts."""
    return [file for file in _latest(run, events) if _frames(file)]


def lost_previews(run: Run, events: Sequence[Event]) -> list[Path]:
    return [file for file in _latest(run, events) if not _frames(file)]


def preview_frames(files: Sequence[Path]) -> list[Image.Image]:
    """Every frame, centred on black if others are larger."""
    frames = [frame for file in files for frame in _frames(file)]
    width = max((frame.width for frame in frames), default=0)
    height = max((frame.height for frame in frames), default=0)
    corners = [((frame.width - width) // 2, (frame.height - height) // 2) for frame in frames]
    return [frame.crop((x, y, x + width, y + height)) for frame, (x, y) in zip(frames, corners, strict=True)]


def _latest(run: Run, events: Sequence[Event]) -> list[Path]:
    made = [event for event in events if event["event"] == "preview"]
    last = {event["number"]: Path(event["file"]).suffix for event in made if event["step"] == made[-1]["step"]}
    return [run.preview(made[-1]["step"], number, last[number]) for number in sorted(last)]


def _frames(file: Path) -> list[Image.Image]:
    """None at all of a missing or damaged file. Previews are not flushed to disk, so a power cut can leave one."""
    if not os.path.isfile(file):
        return []
    try:
        with Image.open(file, formats=("PNG", "WEBP")) as picture:
            return [frame.convert("RGB") for frame in ImageSequence.Iterator(picture)]
    except (OSError, ValueError, SyntaxError, EOFError, Image.DecompressionBombError):
        return []


def filled_preview(request: Request, model: Trainable, cache: Cache) -> Request:
    """By default a preview has the commonest shape of the data, which the device is known to hold."""
    (width, height), frames = Counter((e.item.bucket, e.item.frames) for e in cache.entries).most_common(1)[0][0]
    step = model.encoders.media.size_step
    return replace(
        request,
        width=request.width or max(step, width - width % step),
        height=request.height or max(step, height - height % step),
        frames=request.frames or frames,
        steps=request.steps or min(model.defaults.steps, _MOST_DEFAULT_STEPS),
        vae=cache.settings.vae,
    ).filled(model.defaults)


def _after(references: Sequence[Image.Image], result: Image.Image) -> Image.Image:
    """Side by side, at the result's height."""
    pictures = [*(ImageOps.contain(each, (4 * result.width, result.height)) for each in references), result]
    row = Image.new("RGB", (sum(picture.width for picture in pictures), result.height))
    left = 0
    for picture in pictures:
        row.paste(picture, (left, 0))
        left += picture.width
    return row


def _save(file: Path, frames: Sequence[Image.Image], fps: int, parameters: str) -> None:
    first, *rest = frames
    if not rest:
        save_png(file, first, parameters)
        return
    buffer, exif = io.BytesIO(), Image.Exif()
    exif.get_ifd(ExifTags.IFD.Exif)[ExifTags.Base.UserComment] = b"UNICODE\0" + parameters.encode("utf-16-be")
    first.save(buffer, "WEBP", save_all=True, append_images=rest, duration=round(1000 / fps), quality=90, exif=exif)
    write_bytes(file, buffer.getvalue(), durable=False)

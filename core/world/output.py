"""Writing a walk's frames as they come."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from torch import Tensor

from ..files import sweep_partials, unused_name
from ..media.charts import save_png, to_image
from ..media.writer import mp4_writer
from ..settings.sana_wm import FPS


class Recording:
    """An "mp4" file, or a folder with a "png" file per frame, under a name that is not yet taken."""

    def __init__(self, folder: Path, stem: str, format: str, parameters: str = "") -> None:
        sweep_partials(folder)
        self._parameters = parameters
        self._video = format == "mp4"
        self.path = unused_name(folder, stem, ".mp4" if self._video else "")
        self.files = [self.path] if self._video else []
        self.frames = 0

    @contextmanager
    def taking(self) -> Iterator[Callable[[Tensor], None]]:
        """Yields what takes each chunk, as [frames, height, width, 3] in 0..1."""
        if not self._video:
            yield self._save_pictures
            return
        with mp4_writer(self.path, FPS, self._parameters) as video:

            def encode(frames: Tensor) -> None:
                try:
                    video.add(frames.mul(255).round_().byte().numpy())
                finally:
                    self.frames = video.frames

            yield encode

    def _save_pictures(self, frames: Tensor) -> None:
        for frame in frames:
            save_png(file := self.path / f"{self.frames:05}.png", to_image(frame), self._parameters)
            self.files.append(file)
            self.frames += 1

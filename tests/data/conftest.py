import zlib
from fractions import Fraction

import av
import numpy as np
import pytest
from PIL import Image

from framekiln.core.data.load import load_dataset
from framekiln.core.paths import ANYWHERE
from framekiln.core.settings.dataset import DatasetOptions, MediaSpec


class Studio:
    """Makes files under one folder, and loads them."""

    def __init__(self, root):
        self.root = root

    def path(self, name):
        path = self.root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        return path

    def text(self, name, content):
        path = self.path(name)
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    def picture(self, name, caption="a picture", size=(64, 64), image=None, **save):
        """Without `image`, a flat colour that differs from name to name."""
        path = self.path(name)
        (image or Image.new("RGB", size, tuple(zlib.crc32(name.encode()).to_bytes(4)[:3]))).save(path, **save)
        if caption is not None:
            self.text(path.with_suffix(".txt"), caption)
        return path

    def clip(self, name, frames, fps=24, codec="libx264rgb", pix_fmt="rgb24", options=None, setup=None):
        """`frames` is an array, or the length of a lossless clip whose frame n is grey n."""
        if isinstance(frames, int):
            frames = np.arange(frames, dtype=np.uint8)[:, None, None, None] * np.ones((32, 32, 3), np.uint8)
        path = self.path(name)
        with av.open(str(path), "w") as container:
            rate = Fraction(fps).limit_denominator(1001)
            stream = container.add_stream(codec, rate, {"qp": "0", "g": "12"} if options is None else options)
            stream.height, stream.width, stream.pix_fmt = *frames.shape[1:3], pix_fmt
            if setup:
                setup(stream)
            for pixels in frames:
                container.mux(stream.encode(av.VideoFrame.from_ndarray(pixels, format="rgb24")))
            container.mux(stream.encode(None))
        self.text(path.with_suffix(".txt"), "a clip")
        return path

    def load(self, source=".", *, video=False, roots=ANYWHERE, memo_dir=None, progress=lambda *_: None, **options):
        model = {name: options.pop(name) for name in ("references", "frame_step", "frame_offset") if name in options}
        spec = MediaSpec(resolution=64, frames=5 if video else 1, video=video, **model)
        options = DatasetOptions(self.root / source, **options)
        return load_dataset(options, spec, roots=roots, memo_dir=memo_dir, progress=progress)

    def config(self, toml, **arguments):
        return self.load(self.text("dataset.toml", toml), **arguments)

    def link(self, name, target):
        try:
            self.path(name).symlink_to(target)
        except OSError:
            pytest.skip("this account cannot make symbolic links")

    @staticmethod
    def names(dataset):
        return [item.path.name for item in dataset.items]

    @staticmethod
    def reasons(dataset):
        return {entry.path.name: entry.reason.partition(":")[0] for entry in dataset.skipped}

    @staticmethod
    def warned(dataset, *words):
        return any(all(word in warning for word in words) for warning in dataset.warnings)


@pytest.fixture
def studio(tmp_path):
    root = tmp_path.resolve() / "set"
    root.mkdir()
    return Studio(root)

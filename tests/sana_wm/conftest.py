import numpy as np
import pytest
import tiny_sana
import torch
from PIL import Image

from framekiln.core.families.sana_wm.parts.convert import convert
from framekiln.core.families.sana_wm.parts.folders import CONVERTED, PICKLE, open_folder

from .sana_loading import load


@pytest.fixture(scope="session")
def sana_diffusers(tmp_path_factory):
    return tiny_sana.diffusers_folder(tmp_path_factory.mktemp("whole"), refiner=True)


@pytest.fixture(scope="session")
def sana_streaming(tmp_path_factory):
    folder = tiny_sana.streaming_folder(tmp_path_factory.mktemp("release"), refiner=True)
    convert(folder / PICKLE, folder / CONVERTED, dtype=torch.float32)
    return folder


@pytest.fixture(scope="session")
def whole(sana_diffusers):
    return load(open_folder(sana_diffusers))


@pytest.fixture(scope="session")
def streamed(sana_streaming):
    return load(open_folder(sana_streaming))


@pytest.fixture(scope="session")
def picture():
    return Image.fromarray(np.random.default_rng(0).integers(0, 256, (75, 131, 3), dtype=np.uint8))

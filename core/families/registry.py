"""Every family. A new one is a folder and an entry here."""

from ..model.base import Family
from .anima.family import Anima
from .hunyuan15.family import Hunyuan15
from .sana_wm.family import SanaWm

FAMILIES: tuple[Family, ...] = (Anima(), Hunyuan15(), SanaWm())

"""Every family. A new one is a folder and an entry here."""

from .anima.family import Anima
from .base import Family
from .hunyuan15.family import Hunyuan15
from .sana_wm.family import SanaWm

FAMILIES: tuple[Family, ...] = (Anima(), Hunyuan15(), SanaWm())

"""What ComfyUI registers. Nodes import the heavy parts of `core` only when they run, so all register in a bare one."""

from comfy_api.latest import ComfyExtension, io

from ..core.wording import address_node_users
from .accelerate import Accelerate, SaveQuantized
from .caption import Caption
from .compare import Compare
from .dataset import BuildCache, CheckCache, Dataset
from .host.results import remembered
from .loading import ApplyLora, LoadModel, LoadModelFolder
from .lora_from_folder import LoraFromFolder
from .loras import ExportLora, InspectLora, MergeLoras
from .sampling import DecodeLatent, Sampler
from .self_test import SelfTest
from .step_cache import MagCache
from .stock import CacheFromGraph, LoadTinyStock, UseStockModel
from .training import TrainLora
from .world import CameraPath, WorldSampler

NODES = [
    LoraFromFolder,
    UseStockModel,
    CacheFromGraph,
    LoadTinyStock,
    LoadModel,
    LoadModelFolder,
    Caption,
    Dataset,
    BuildCache,
    CheckCache,
    TrainLora,
    ExportLora,
    MergeLoras,
    InspectLora,
    Compare,
    ApplyLora,
    Accelerate,
    MagCache,
    Sampler,
    DecodeLatent,
    SaveQuantized,
    CameraPath,
    WorldSampler,
    SelfTest,
]


class FramekilnExtension(ComfyExtension):
    async def on_load(self) -> None:
        address_node_users()

    async def get_node_list(self) -> list[type[io.ComfyNode]]:
        return [remembered(node) for node in NODES]

"""Tiny random models of the host's classes with an item for each, from descriptions in the form of stock-models.json.

The reference for every figure is the host's own sampler, on its untouched inference code.
"""

import copy
import hashlib
import random
import types
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace

import natives
import torch

# isort: split
import comfy.model_management
import comfy.model_patcher
import comfy.model_sampling
import comfy.nested_tensor
import comfy.ops
import comfy.sample
import comfy.samplers
import comfy.supported_models
import comfy.utils
import comfy_kitchen
from pack.core.cache.batch import BatchReader
from pack.core.pipeline.training import train_lora
from pack.core.progress import silent
from pack.core.report import Report
from pack.core.settings.train import TrainSettings
from pack.core.train.adapter.adapter import Adapter
from pack.core.train.plan import plan_run
from pack.nodes.host.stock import objective
from pack.nodes.host.stock.encoders import StockEncoders
from pack.nodes.host.stock.graph_cache import from_graph
from pack.nodes.host.stock.model import StockModel
from pack.nodes.host.stock.trainable import StockTrainable

CPU = torch.device("cpu")
LEVEL = torch.tensor([0.6])


def family(name, **config):
    """The description of one of natives.py's models."""
    own, latent = natives.FAMILIES[name]
    return {"class": name, "config": own | config, "latent": list(latent), "text": [1, 5, natives.TEXT], "options": {}}


WAN = family("WAN21_T2V")
UNET = {
    "class": "SD15",
    "config": {
        "image_size": 32,
        "in_channels": 4,
        "out_channels": 4,
        "model_channels": 32,
        "num_res_blocks": [1],
        "channel_mult": [1],
        "transformer_depth": [1],
        "transformer_depth_output": [1, 1],
        "transformer_depth_middle": 1,
        "context_dim": natives.TEXT,
        "use_spatial_transformer": True,
        "use_linear_in_transformer": False,
    },
    "latent": [4, 8, 8],
    "text": [1, 5, natives.TEXT],
    "options": {},
}


def seeded(seed):
    return torch.Generator().manual_seed(seed)


@torch.inference_mode()
def build(spec, dtype=torch.float32):
    """In inference mode, as the host loads a model."""
    config = getattr(comfy.supported_models, spec["class"])(copy.deepcopy(spec["config"]))
    config.unet_config |= spec.get("override", {})
    config.set_inference_dtype(dtype, None)
    model = config.get_model({}, "", device=CPU)
    for part in spec.get("drop", ()):
        delattr(model.diffusion_model, part)
    generator = seeded(0)
    for name, tensor in model.diffusion_model.state_dict(keep_vars=True).items():
        unset = isinstance(tensor, torch.nn.Parameter) or name.endswith(("pos_embed", "freq"))
        if unset and tensor.is_floating_point():
            values = torch.randn(tensor.shape, generator=generator)
            is_gain = "norm" in name and not name.endswith("bias")
            tensor.copy_(values * 0.7 / tensor[0].numel() ** 0.5 if tensor.ndim > 1 else values * 0.2 + is_gain)
    return comfy.model_patcher.ModelPatcher(model, CPU, CPU)


def described(value, generator):
    if isinstance(value, list):
        return [described(item, generator) for item in value]
    if not isinstance(value, dict):
        return value
    ((kind, inner),) = value.items()
    if kind == "object":
        return types.SimpleNamespace(**{name: described(item, generator) for name, item in inner.items()})
    if kind == "first_frame_zero":
        mask = torch.ones(inner)
        mask[:, :, 0] = 0
        return mask
    return torch.ones(inner, dtype=torch.long) if kind == "ones" else torch.randn(inner, generator=generator)


def geometry(patcher, channels):
    """All that is asked of a VAE when the latents come from the graph."""
    form = patcher.model.latent_format
    side = form.spacial_downscale_ratio
    time = form.temporal_downscale_ratio if form.latent_dimensions == 3 else None
    return types.SimpleNamespace(
        first_stage_model=True,
        latent_channels=channels,
        downscale_ratio=(lambda frames: (frames - 1) // time + 1, side, side) if time else side,
        upscale_ratio=(lambda frames: (frames - 1) * time + 1, side, side) if time else side,
        spacial_compression_encode=lambda: side,
        temporal_compression_decode=lambda: time,
    )


@dataclass
class Case:
    stock: StockModel
    streams: list
    conditioning: list
    mask: torch.Tensor | None
    folder: object

    @classmethod
    @torch.inference_mode()
    def of(cls, spec, folder, patcher=None, seed=1):
        patcher, generator = patcher or build(spec), seeded(seed)
        shapes = spec["latent"] if isinstance(spec["latent"][0], list) else [spec["latent"]]
        streams = [torch.randn(1, *shape, generator=generator) for shape in shapes]
        stock = StockModel(patcher, object(), geometry(patcher, shapes[0][0]))
        options = {name: described(value, generator) for name, value in spec["options"].items()}
        text = torch.randn(spec["text"], generator=generator)
        conditioning = [[text, {"pooled_output": None, **stock.recipe.options, **options}]]
        return cls(stock, streams, conditioning, described(spec.get("denoise_mask"), generator), folder)

    def on(self, patcher):
        return replace(self, stock=replace(self.stock, patcher=patcher))

    @property
    def trainable(self):
        return StockTrainable(StockEncoders(self.stock))

    @property
    def latent(self):
        return {"samples": nested(self.streams), "noise_mask": self.mask}

    def cache(self):
        return from_graph(self.folder / "cache", [self.latent], [self.conditioning], None, 1).for_model(self.stock)

    def batch(self):
        cache = self.cache()
        return BatchReader(cache).read(cache.entries, random.Random(0))

    def adapter(self, up=0.1, **settings):
        """With no factor at zero, so that all have a gradient."""
        plan = plan_run(self.trainable, TrainSettings(rank=2, **settings))
        adapter, generator = Adapter(plan.layers, plan.settings, CPU), seeded(2)
        for factor in adapter.parameters.values():
            if not factor.any():
                factor.data = torch.randn(factor.shape, generator=generator) * up
        return adapter

    @contextmanager
    def training(self, adapter, checkpointing=True, report=None):
        with self.trainable.load(
            adapter, TrainSettings(gradient_checkpointing=checkpointing), silent, report or Report()
        ) as network:
            yield network

    def train(self, name="run", progress=silent, **settings):
        """As a node does."""
        with torch.inference_mode():
            return train_lora(self.trainable, self.cache(), TrainSettings(**settings), self.folder / name, progress)

    def our_error(self, network):
        """The picture's, and the loss."""
        batch, generator = self.batch(), seeded(3)
        noise = torch.randn(batch.latents.shape, generator=generator)
        error = network.prediction_error(batch.latents, noise, LEVEL, batch.conditions, generator)
        return error.picture.flatten(), sum(part.double().square().mean() for part in error if part is not None)

    def gradient(self, adapter, checkpointing=True):
        """Taken twice, as the first pass also learns what to copy."""
        factors = list(adapter.parameters.values())
        with self.training(adapter, checkpointing) as network:
            first, second = (
                torch.autograd.grad(self.our_error(network)[1], factors, materialize_grads=True) for _ in range(2)
            )
        assert all(map(torch.equal, first, second))
        return torch.cat([part.flatten() for part in second]).double()

    @torch.inference_mode()
    def hosts_error(self):
        """As `our_error`, from one model call inside the host's sampler."""
        patcher, generator = self.stock.patcher, seeded(3)
        sampling = patcher.get_model_object("model_sampling")
        sigma = objective.sigmas(sampling, LEVEL)
        found = []

        def one_call(model, x, sigmas, extra_args, **others):
            if isinstance(sampling, comfy.model_sampling.V_PREDICTION_DDPM):
                x = x / (1 + sigma**2) ** 0.5
            clean = patcher.model.process_latent_in(packed(self.streams))
            slope = sampling.calculate_denoised(sigma, torch.ones_like(x), torch.zeros_like(x))
            found.append((model(x, sigma, **extra_args) - clean) / slope)
            return x

        noise = nested([torch.randn(stream.shape, generator=generator) for stream in self.streams])
        sampler, sigmas = comfy.samplers.KSAMPLER(one_call), torch.cat([sigma, torch.zeros(1)])
        prompts = self.conditioning, self.conditioning
        comfy.sample.sample_custom(
            patcher, noise, 1.0, sampler, sigmas, *prompts, self.latent["samples"], self.mask, disable_pbar=True, seed=0
        )
        parts = comfy.utils.unpack_latents(found[0], [stream.shape for stream in self.streams])
        if getattr(sampling, "audio_shift", None):
            own = comfy.ldm.minimax.model.time_shift_sigma(sigma, sampling.shift, sampling.audio_shift)
            parts[1] = parts[1] / (1 + (sampling.audio_scale - 1) * own)
        return parts[0].flatten(), sum(part.double().square().mean() for part in parts)

    def hosts_output(self):
        """The prediction itself, of a flow model of one stream."""
        clean = self.stock.patcher.model.process_latent_in(self.streams[0])
        return self.hosts_error()[0] + (torch.randn(clean.shape, generator=seeded(3)) - clean).flatten()

    @contextmanager
    def beside(self, adapter):
        """The adapter as plain forward hooks."""
        with ExitStack() as hooks:
            for path, factors in adapter.layers.items():

                def add(layer, inputs, output, factors=factors):
                    return output + (inputs[0].float() @ factors["down"].T @ factors["up"].T).to(output.dtype)

                hooks.enter_context(self.stock.net.get_submodule(path).register_forward_hook(add))
            yield

    def slopes(self, adapter, directions):
        """Of the host's loss, by central differences at two step sizes, extrapolated to none."""
        factors = list(adapter.parameters.values())
        start = torch.nn.utils.parameters_to_vector(factors).detach()

        def loss(offset):
            torch.nn.utils.vector_to_parameters(start + offset, factors)
            return self.hosts_error()[1].item()

        with self.beside(adapter):
            near, far = (
                torch.tensor([(loss(step * way) - loss(-step * way)) / (2 * step) for way in directions]).double()
                for step in (1e-3, 2e-3)
            )
        torch.nn.utils.vector_to_parameters(start, factors)
        return (4 * near - far) / 3

    def gradient_errors(self, adapter):
        """With checkpointing and without."""
        directions = torch.randn(6, sum(p.numel() for p in adapter.parameters.values()), generator=seeded(4))
        slopes = self.slopes(adapter, directions)
        return [distance(directions.double() @ self.gradient(adapter, on), slopes) for on in (True, False)]


def nested(streams):
    return comfy.nested_tensor.NestedTensor(streams) if len(streams) > 1 else streams[0]


def packed(streams):
    return comfy.utils.pack_latents(streams)[0] if len(streams) > 1 else streams[0]


def distance(found, expected):
    return float((found.double() - expected.double()).norm() / expected.double().norm())


def state(patcher):
    """Of the MODEL and of the process, as far as training touches them."""
    weights = hashlib.sha256()
    for tensor in patcher.model.state_dict().values():
        weights.update(tensor.detach().flatten().contiguous().view(torch.uint8).numpy().tobytes())
    modules = list(patcher.model.modules())
    return {
        "weights": weights.hexdigest(),
        "kinds": [type(p).__name__ for p in patcher.model.parameters()],
        "forwards": [type(module).__name__ for module in modules if "forward" in vars(module)],
        "hooks": sum(len(module._forward_hooks) + len(module._forward_pre_hooks) for module in modules),
        "patches": sorted(patcher.patches),
        "in training": comfy.model_management.in_training,
        "functions": [comfy.ops.cast_bias_weight, {name: id(value) for name, value in vars(comfy_kitchen).items()}],
    }

"""Nodes for the host tests only: they carry tensors into and out of a real server."""

import time
from contextlib import ExitStack
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import folder_paths
import torch

import nodes


def _path(name):
    return Path(folder_paths.get_output_directory(), f"{name}.pt")


class ProbeLoad:
    """Any value that a test saved with torch.save."""

    RETURN_TYPES = ("*",)
    FUNCTION = "load"

    @classmethod
    def INPUT_TYPES(cls):
        return {"required": {"name": ("STRING", {})}}

    @classmethod
    def IS_CHANGED(cls, name):
        return _path(name).stat().st_mtime_ns

    def load(self, name):
        return (torch.load(_path(name), weights_only=True),)


class ProbeSave:
    RETURN_TYPES = ()
    FUNCTION = "save"
    OUTPUT_NODE = True

    @classmethod
    def INPUT_TYPES(cls):
        return {"required": {"value": ("*", {}), "name": ("STRING", {})}}

    def save(self, value, name):
        torch.save(dict(value) if isinstance(value, dict) else value, _path(name))
        return ()


class ProbeWithVision:
    """Adds SigLIP states to a conditioning, as the stock image-to-video node does."""

    RETURN_TYPES = ("CONDITIONING",)
    FUNCTION = "add"

    @classmethod
    def INPUT_TYPES(cls):
        return {"required": {"conditioning": ("*", {}), "states": ("*", {})}}

    def add(self, conditioning, states):
        vision = {"clip_vision_output": SimpleNamespace(last_hidden_state=states)}
        return ([[text, extras | vision] for text, extras in conditioning],)


class ProbePatches:
    RETURN_TYPES = ()
    FUNCTION = "count"
    OUTPUT_NODE = True

    @classmethod
    def INPUT_TYPES(cls):
        return {"required": {"model": ("MODEL", {})}}

    def count(self, model):
        return {"ui": {"patches": [len(model.patches)]}}


class ProbeWidenedLoader:
    """The stock loader, with int8 weights widened by the host's own code, so that it doesn't round their inputs."""

    RETURN_TYPES = ("MODEL",)
    FUNCTION = "load"

    @classmethod
    def INPUT_TYPES(cls):
        return {"required": {"unet_name": ("STRING", {})}}

    def load(self, unet_name):
        (model,) = nodes.UNETLoader().load_unet(unet_name, "default")
        for layer in model.model.modules():
            if getattr(layer, "quant_format", None) == "int8_tensorwise":
                layer.weight, layer.layout_type = torch.nn.Parameter(layer.weight.dequantize(), False), None
        return (model,)


class ProbeInt8Layers:
    """Sampling with the result saves each int8 layer's input and output. It changes no arithmetic."""

    RETURN_TYPES = ("MODEL",)
    FUNCTION = "watch"

    @classmethod
    def INPUT_TYPES(cls):
        return {"required": {"model": ("MODEL", {}), "name": ("STRING", {})}}

    def watch(self, model, name):
        def watched(apply, call):
            seen = {}
            with ExitStack() as hooks:
                for path, layer in model.model.diffusion_model.named_modules():
                    if getattr(layer, "quant_format", None) == "int8_tensorwise":

                        def keep(_, inputs, output, path=path):
                            seen[path] = inputs[0].clone(), output.clone()

                        hooks.enter_context(layer.register_forward_hook(keep))
                result = apply(call["input"], call["timestep"], **call["c"])
            torch.save(seen, _path(name))
            return result

        clone = model.clone()
        clone.set_model_unet_function_wrapper(watched)
        return (clone,)


class ProbeWait:
    """Holds the queue until it is cancelled."""

    RETURN_TYPES = ()
    FUNCTION = "wait"
    OUTPUT_NODE = True

    @classmethod
    def INPUT_TYPES(cls):
        return {"required": {}}

    def wait(self):
        _path("waiting").touch()
        while True:
            nodes.before_node_execution()
            time.sleep(0.02)


class ProbeSeeingClip:
    """A tiny Qwen3-VL of the host's own classes. It takes in the picture, and always answers with the same sentence."""

    RETURN_TYPES = ("CLIP",)
    FUNCTION = "load"
    SAYS = "A small shape rests on plain ground."

    @classmethod
    def INPUT_TYPES(cls):
        return {"required": {}}

    def load(self, says=SAYS):
        """The weights are random, but for those that lead from each token of `says` to the next. None may repeat."""
        import comfy.sd
        from comfy.text_encoders import qwen3vl

        width, kind = 32, "qwen3vl_8b"
        sizes = {"hidden_size": width, "intermediate_size": width, "num_hidden_layers": 2}
        sizes |= {"num_attention_heads": 1, "num_key_value_heads": 1}
        vision = {"hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "depth": 1}
        target = SimpleNamespace(params={}, clip=qwen3vl.te(model_type=kind), tokenizer=qwen3vl.tokenizer(kind))
        with patch.dict(qwen3vl.QWEN3VL_VISION[kind], vision, deepstack_visual_indexes=[0]):
            clip = comfy.sd.CLIP(target, model_options={f"{kind}_model_config": sizes, "dtype": torch.float32})

        generator = torch.Generator().manual_seed(0)
        for weight in clip.cond_stage_model.parameters():
            weight.data.normal_(std=0.02, generator=generator)
        words = getattr(clip.tokenizer, kind).tokenizer(f"\n\n<|im_end|>{says}<|im_end|>")["input_ids"]
        del words[1]  # It only kept the prompt's last token apart from the first word.
        model = getattr(clip.cond_stage_model, kind).transformer.model
        model.norm.weight.data.fill_(1)
        model.embed_tokens.weight.data[words[:-1]] = torch.eye(width)[: len(words) - 1]
        model.lm_head.weight.data[words[1:]] = 10 * torch.eye(width)[: len(words) - 1]
        return (clip,)


NODE_CLASS_MAPPINGS = {
    "ProbeSeeingClip": ProbeSeeingClip,
    "ProbeWait": ProbeWait,
    "ProbeInt8Layers": ProbeInt8Layers,
    "ProbeWidenedLoader": ProbeWidenedLoader,
    "ProbePatches": ProbePatches,
    "ProbeWithVision": ProbeWithVision,
    "ProbeLoad": ProbeLoad,
    "ProbeSave": ProbeSave,
}

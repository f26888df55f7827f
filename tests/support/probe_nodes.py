"""Nodes for the host tests only: they carry tensors into and out of a real server."""

from pathlib import Path

import folder_paths
import torch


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
        torch.save(value, _path(name))
        return ()


NODE_CLASS_MAPPINGS = {"ProbeLoad": ProbeLoad, "ProbeSave": ProbeSave}

"""Framekiln: dataset caches, LoRA training and fast sampling for ComfyUI."""

WEB_DIRECTORY = "web"


async def comfy_entrypoint() -> object:
    """Called by ComfyUI. The import is local so that pip and pytest can load this file without the host."""
    from .nodes.extension import FramekilnExtension

    return FramekilnExtension()

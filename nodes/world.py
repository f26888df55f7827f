"""Camera Path and World Sampler."""

from typing import Any

import torch
from comfy_api.latest import io

from ..core.errors import KilnError
from ..core.limits import MAX_SEED
from ..core.report import printable
from ..core.requirements import MEDIA, MODELS
from ..core.settings import sana_wm as world
from ..core.world.request import WorldRequest
from .common import CATEGORY, advanced, choice, model_input, report_output, unset_zeros
from .host import folders
from .host.display import from_tensor, shown, to_tensor
from .host.job import device_job, job

KilnCamera = io.Custom("KILN_CAMERA")

_AUTO = "auto"
_OWN = "0 is the model's own."
_WHOLE = "For the bidirectional mode."


class CameraPath(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        actions = (
            "Keys held for a number of frames, with commas between. w and s walk, a and d step sideways, j and l turn, "
            "i and k look up and down, none stands. 16 frames are a second."
        )
        pose_file = "Replaces the actions: camera-to-world matrices in a .npy or .json file under input or datasets."
        fov = "Degrees from the start picture's left edge to its right edge."
        return io.Schema(
            node_id="FramekilnCameraPath",
            display_name="Camera Path (Framekiln)",
            category=CATEGORY,
            description="Where the camera goes in World Sampler, from keys or a pose file. Draws the path from above.",
            inputs=[
                io.String.Input("actions", default="w-48,lw-24,w-24", multiline=True, tooltip=actions),
                io.Float.Input("fov", default=world.FOV, min=10, max=150, step=1, tooltip=fov),
                io.String.Input("pose_file", default="", optional=True, tooltip=pose_file),
                advanced(io.Float, "speed", world.SPEED, "Units that a key walks a frame.", min=0, max=10, step=0.005),
                advanced(io.Float, "turn", world.TURN, "Degrees that a key turns a frame.", min=0, max=45, step=0.1),
                choice("keys", world.KEY_LAYOUTS, "With nvlabs, a and d turn, and j and l step sideways."),
            ],
            outputs=[
                KilnCamera.Output(display_name="camera", tooltip="For World Sampler."),
                io.Image.Output(display_name="plot", tooltip="The path from above, with the field of view."),
            ],
        )

    @classmethod
    def fingerprint_inputs(cls, pose_file: str | None = "", **others: Any) -> str | float:
        if pose_file is None:  # A link feeds it, so the host does not say which file it is. NaN always reruns.
            return float("nan")
        return folders.stamp(folders.data_path(pose_file)) if pose_file.strip() else ""

    @classmethod
    def execute(cls, actions: str, fov: float, pose_file: str = "", **keyboard: Any) -> io.NodeOutput:
        with job("numpy", "pillow"):
            from ..core.families.sana_wm.camera import path as camera
            from ..core.families.sana_wm.camera import plot

            if pose_file.strip():
                path = camera.CameraPath.from_file(folders.data_path(pose_file), fov)
            else:
                path = camera.CameraPath.from_actions(actions, fov, **keyboard)
            picture = to_tensor([plot.plot(path)])
        return io.NodeOutput(path, picture, ui=shown(f"{len(path)} frames, {len(path) / world.FPS:.1f} s", picture))


class WorldSampler(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        def side(name: str) -> Any:
            return io.Int.Input(name, default=0, min=0, max=world.MAX_SIDE, step=world.CELL, tooltip=_OWN)

        tile = "Tile side in pixels, for a VAE that is not causal. 0 is one piece, or the largest tile that fits."
        return io.Schema(
            node_id="FramekilnWorldSampler",
            display_name="World Sampler (Framekiln)",
            category=CATEGORY,
            description="Walks through a picture along a camera path, with SANA-WM. The video has 16 frames a second.",
            inputs=[
                model_input(),
                io.Image.Input("image", tooltip="The first frame. It is scaled to fill the video and cropped."),
                KilnCamera.Input("camera", tooltip="From Camera Path. It sets the video's length."),
                io.String.Input("prompt", multiline=True, tooltip="Describes the scene, not the camera's movement."),
                io.Int.Input(
                    "seed", default=0, min=0, max=MAX_SEED, control_after_generate=True, tooltip="Gives the noise."
                ),
                side("width"),
                side("height"),
                advanced(io.Boolean, "refine", False, "Redraw each chunk with the refiner, if the folder has it."),
                advanced(io.Int, "frames", 0, "Stop after so many. 0 is the whole path.", min=0, max=world.MAX_FRAMES),
                choice("mode", [_AUTO, *world.MODES], "Each mode has its own weights. auto goes by the model's files."),
                choice("dialect", [_AUTO, *world.DIALECT_NAMES], "Which published implementation to follow."),
                advanced(io.String, "negative", "", f"{_WHOLE} Not used at CFG 1."),
                advanced(io.Int, "steps", 0, f"{_WHOLE} {_OWN}", min=0, max=1000),
                advanced(io.Float, "cfg", 0.0, f"{_WHOLE} {_OWN}", min=0, max=100, step=0.1),
                advanced(io.Float, "shift", 0.0, f"{_WHOLE} {_OWN}", min=0, max=100, step=0.1),
                advanced(io.Int, "vae_tile", 0, tile, min=0, max=world.MAX_SIDE, step=world.CELL),
            ],
            outputs=[io.Image.Output(display_name="images", tooltip="The video's frames."), report_output()],
        )

    @classmethod
    def execute(cls, model: Any, image: Any, camera: Any, **inputs: Any) -> io.NodeOutput:
        inputs = unset_zeros(inputs, "width", "height", "frames", "steps", "cfg", "shift", "vae_tile")
        inputs |= {name: None for name in ("mode", "dialect") if inputs.get(name) == _AUTO}
        request = WorldRequest(**inputs)
        with device_job(*MEDIA, *MODELS) as (device, bar):
            from ..core.media.charts import to_image
            from ..core.world.plan import plan_walk
            from ..core.world.walk import walk

            plan = plan_walk(model, request, from_tensor(image), camera, device)
            video, done = _empty_video(plan.workload.frames, plan.workload.settings), 0
            if len(image) > 1:
                plan.report.note(f"The walk starts from the first of the {len(image)} pictures.")

            def take(frames: torch.Tensor) -> None:
                nonlocal done
                video[done : done + len(frames)] = frames
                done += len(frames)
                bar.preview(to_image(frames[-1]))

            result = walk(plan, take, profiles=folders.profiles(), progress=bar)
        report = printable(result.describe())
        return io.NodeOutput(video, report, ui=shown(report))


def _empty_video(frames: int, settings: world.WorldSettings) -> torch.Tensor:
    """An IMAGE holds every frame. One that cannot fit would only get the server killed, after a long wait."""
    import psutil

    needed, total = frames * settings.height * settings.width * 12, psutil.virtual_memory().total
    if needed > total:
        raise KilnError(
            f"{frames} frames of {settings.width}x{settings.height} take {needed / 2**30:.0f} GB as an IMAGE, and this "
            f"machine has {total / 2**30:.0f} GB of RAM: shorten the path, or write a file with `framekiln world`."
        )
    return torch.empty(frames, settings.height, settings.width, 3)

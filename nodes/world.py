"""Camera Path and World Sampler."""

from typing import Any

import torch
from comfy_api.latest import io

from ..core.errors import KilnError
from ..core.report import printable
from ..core.requirements import MEDIA, MODELS
from ..core.settings import sana_wm as world
from ..core.settings.world import CameraSettings, WorldRequest
from .common import CATEGORY, advanced_inputs, model_input, report_output, setting_input, setting_inputs, take_settings
from .host import folders
from .host.display import from_tensor, shown, to_tensor
from .host.job import device_job, job
from .models import require_family
from .sampling import keeping_latent, note_unused_pictures

KilnCamera = io.Custom("KILN_CAMERA")


class CameraPath(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        actions = (
            "Keys held for a number of frames, with commas or new lines between. w and s walk, a and d step sideways, "
            "j and l turn, i and k look up and down, none stands. 16 frames are a second, and streaming takes 24 at "
            "a time."
        )
        pose_file = "Replaces the actions: camera-to-world matrices in a .npy or .json file under input or datasets."
        return io.Schema(
            node_id="FramekilnCameraPath",
            display_name="Camera Path (Framekiln)",
            category=CATEGORY,
            description="Where the camera goes in World Sampler, from keys or a pose file. Draws the path from above.",
            inputs=[
                io.String.Input("actions", default="w-48,lw-24,w-24", multiline=True, tooltip=actions),
                setting_input(CameraSettings, "fov"),
                io.String.Input("pose_file", default="", optional=True, tooltip=pose_file),
                *advanced_inputs(CameraSettings, "speed", "turn", "keys"),
            ],
            outputs=[
                KilnCamera.Output(display_name="camera", tooltip="For World Sampler."),
                io.Image.Output(display_name="plot", tooltip="The path from above. What streaming leaves out is grey."),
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
        report = "\n".join([f"{len(path)} frames, {len(path) / world.FPS:.1f} s", *_describe_cuts(len(path))])
        return io.NodeOutput(path, picture, ui=shown(report, picture))


class WorldSampler(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="FramekilnWorldSampler",
            display_name="World Sampler (Framekiln)",
            category=CATEGORY,
            description="Walks through a picture along a camera path, with SANA-WM. The video has 16 frames a second.",
            inputs=[
                model_input(),
                io.Image.Input(
                    "image", tooltip="The first frame. It is scaled to fill the video, and any crop is reported."
                ),
                KilnCamera.Input("camera", tooltip="From Camera Path. It sets the video's length."),
                io.String.Input("prompt", multiline=True, tooltip="Describes the scene, not the camera's movement."),
                setting_input(WorldRequest, "seed", control_after_generate=True),
                *setting_inputs(WorldRequest, "width", "height"),
                *advanced_inputs(WorldRequest, "refine", "frames", "mode", "dialect", "negative"),
                *advanced_inputs(WorldRequest, "steps", "cfg", "shift", "vae_tile"),
            ],
            outputs=[io.Image.Output(display_name="images", tooltip="The video's frames."), report_output()],
        )

    @classmethod
    def execute(cls, model: Any, image: Any, camera: Any, prompt: str, **inputs: Any) -> io.NodeOutput:
        require_family(model, "KSampler")
        request = WorldRequest(prompt, **take_settings(inputs, WorldRequest))
        with device_job(*MEDIA, *MODELS) as (device, bar):
            from ..core.media.charts import to_image
            from ..core.world.plan import plan_walk
            from ..core.world.walk import walk

            plan = plan_walk(model, request, from_tensor(image), camera, device)
            video = _empty_video(plan.workload.frames, plan.workload.settings)
            done = 0
            note_unused_pictures(image, plan.report)

            def take(frames: torch.Tensor) -> None:
                nonlocal done
                video[done : done + len(frames)] = frames
                done += len(frames)
                bar.preview(to_image(frames[-1]))

            with keeping_latent(request.seed):
                result = walk(plan, take, profiles=folders.profiles(), progress=bar)
        report = printable(result.describe())
        return io.NodeOutput(video, report, ui=shown(report, defaults=[result.report.defaults]))


def _describe_cuts(poses: int) -> list[str]:
    """The mode is not known here, so each one that would leave out the path's end is named."""
    lines = []
    for mode in world.MODES:
        settings = world.WorldSettings(mode)
        if left_out := settings.left_out(poses):
            more = settings.period - left_out
            outcome = f"leaves out the last {left_out}" if poses > settings.period else "needs more"
            lines.append(f"The {mode} mode {outcome}: add {more} frames to get the whole path.")
    return lines


def _empty_video(frames: int, settings: world.WorldSettings) -> torch.Tensor:
    """An IMAGE holds every frame. One that cannot fit would only get the server killed, after a long wait."""
    import psutil

    needed = frames * settings.height * settings.width * 12
    total = psutil.virtual_memory().total
    if needed > total:
        raise KilnError(
            f"{frames} frames of {settings.width}x{settings.height} take {needed / 2**30:.0f} GB as an IMAGE, and this "
            f"machine has {total / 2**30:.0f} GB of RAM: shorten the path, or write a file with `framekiln world`."
        )
    return torch.empty(frames, settings.height, settings.width, 3)

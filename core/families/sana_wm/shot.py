"""Everything that the DiT needs for one video, once the encoders have done their part."""

from dataclasses import dataclass

from torch import Tensor

from ...report import Report
from ...settings.sana_wm import WorldSettings, latent_frames
from .camera.path import CameraPath
from .start import Start


@dataclass(frozen=True, eq=False)
class Shot:
    settings: WorldSettings
    camera: CameraPath
    start: Start
    prompt: Tensor
    negative: Tensor | None = None
    """Needed if `settings.guided`."""

    @property
    def frames(self) -> int:
        return self.settings.length(len(self.camera))

    @property
    def latent_frames(self) -> int:
        return latent_frames(self.frames)

    def begin(self, mode: str, report: Report) -> None:
        settings = self.settings
        poses = len(self.camera)
        if mode != settings.mode:
            raise ValueError(f"a {settings.mode} shot was given to the {mode} sampler")
        report.engaged["mode"] = f"{settings.mode}, {settings.dialect_name} dialect"
        if self.frames != (wanted := settings.frames or poses):
            report.note(
                f"The video has {self.frames} frames, not {wanted}: the camera path has {poses} poses, and the "
                f"{settings.mode} mode makes one more than a multiple of {settings.period}."
            )

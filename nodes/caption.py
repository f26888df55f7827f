"""Caption Folder."""

from collections import defaultdict
from typing import Any

from comfy_api.latest import io

from ..core.report import printable
from ..core.requirements import MEDIA
from ..core.settings.caption import CaptionSettings
from ..core.settings.dataset import DatasetOptions
from .common import CATEGORY, advanced_inputs, report_output, setting_inputs, take_settings
from .dataset import DATASET_HELP, dataset_fingerprint
from .host import folders
from .host.display import shown
from .host.job import Bar, job


class Caption(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="FramekilnCaption",
            display_name="Caption Folder (Framekiln)",
            category=CATEGORY,
            description="Writes a caption beside each picture and clip, with a text encoder that can see.",
            search_aliases=["auto caption", "describe pictures", "tagger"],
            is_output_node=True,
            inputs=[
                io.Clip.Input("clip", tooltip="A text encoder that can see: Qwen3-VL, Qwen3.5, Gemma 3 or Gemma 4."),
                io.String.Input("folder", default="", tooltip=DATASET_HELP),
                *setting_inputs(CaptionSettings, "preset", "trigger_word", "existing_captions"),
                *advanced_inputs(CaptionSettings, "instruction", multiline=True),
                *advanced_inputs(CaptionSettings, "max_tokens", "clip_frames", "picture_size", "temperature", "seed"),
                *advanced_inputs(DatasetOptions, "reference_folders"),
            ],
            outputs=[
                report_output(),
                io.String.Output(
                    display_name="folder", tooltip="Link it to LoRA from Folder or Dataset, which then waits for this."
                ),
            ],
        )

    @classmethod
    def fingerprint_inputs(cls, folder: str | None = None, **others: Any) -> Any:
        return dataset_fingerprint(folder, others.get("reference_folders", ""))

    @classmethod
    def execute(cls, clip: Any, folder: str, reference_folders: str = "", **inputs: Any) -> io.NodeOutput:
        settings = CaptionSettings(**take_settings(inputs, CaptionSettings))
        roots = folders.editable_roots()
        source = roots.check(folders.data_path(folder))
        # The host's bar sends no value below its last, so after reading the files it would stay full.
        bars: dict[str, Bar] = defaultdict(Bar)
        with job(*MEDIA):
            from ..core.curate.captioning import caption_folder
            from .host.captioner import HostCaptioner

            options = DatasetOptions(source, reference_folders=reference_folders)
            report = caption_folder(
                options,
                settings,
                HostCaptioner(clip),
                roots,
                folders.probes(source),
                lambda stage, done, total: bars[stage](stage, done, total),
            )
        return io.NodeOutput(printable(report), folder, ui=shown(report))

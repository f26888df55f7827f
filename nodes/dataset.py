"""Dataset, Build Cache and Check Cache."""

from dataclasses import replace
from typing import Any

from comfy_api.latest import io

from ..core.data.limits import MAX_REFERENCES
from ..core.errors import KilnError
from ..core.report import printable
from ..core.requirements import MEDIA
from ..core.settings.cache import CacheSettings
from ..core.settings.dataset import STAND_IN, DatasetOptions, MediaSpec
from .common import (
    CATEGORY,
    KilnCache,
    KilnDataset,
    KilnModel,
    advanced,
    advanced_inputs,
    model_input,
    report_output,
    setting_input,
    take_settings,
    take_vae_options,
    vae_inputs,
)
from .host import folders, written
from .host.dataset_view.models import note_spec
from .host.display import shown, to_tensor
from .host.job import Bar, job
from .models import is_stock, training_job

ADVANCED_DATASET_INPUTS = (
    *("batch_size", "frame_extraction", "frame_stride", "frame_sample", "allow_uncaptioned", "shuffle_tags"),
    *("keep_tags", "tag_dropout", "caption_variants", "flip", "alpha_mask", "validation_split", "seed"),
    *("class_word", "reference_folders"),
)
DATASET_HELP = "A folder or a dataset config under ComfyUI's datasets or input folder, by name or full path."


def is_from_graph(cache: Any) -> bool:
    """Cache from Graph's has no files behind it."""
    return not hasattr(cache, "dataset")


def graph_cache_for(model: Any, cache: Any) -> Any:
    if not is_stock(model):
        raise KilnError("Cache from Graph holds ComfyUI's own conditioning: take the model from Use Stock Model.")
    return cache.for_model(model)


def read_dataset(options: DatasetOptions, spec: MediaSpec, bar: Bar) -> Any:
    """For a model."""
    note_spec(options.source, spec)
    return _read(options, spec, bar)


def _read(options: DatasetOptions, spec: MediaSpec, bar: Bar) -> Any:
    from ..core.data.load import load_dataset

    return load_dataset(
        options, spec, roots=folders.data_roots(), memo_dir=folders.probes(options.source), progress=bar
    )


def read_without_model(options: DatasetOptions, bar: Bar) -> tuple[Any, str]:
    """What is wrong with the references is only told, as the model may turn out to take none."""
    try:
        return _read(options, replace(STAND_IN, references=MAX_REFERENCES), bar), ""
    except KilnError as error:
        return _read(options, STAND_IN, bar), f"\nA model that takes references would stop here: {error}"


def dataset_fingerprint(source: str | None, reference_folders: str | None = "") -> Any:
    """The host withholds a linked input from a fingerprint. NaN then makes it run the node every time."""
    if source is None or reference_folders is None:
        return float("nan")
    try:
        with job(*MEDIA):
            from ..core.data.load import fingerprint

            return fingerprint(folders.data_path(source), folders.data_roots(), reference_folders)
    except KilnError as error:
        return str(error)


def supplied_defaults(options: DatasetOptions, spec: MediaSpec) -> dict[str, int]:
    """What the model supplied. A config file has values of its own, for each of its folders."""
    supplied = {} if options.resolutions.strip() else {"resolution": spec.resolution}
    supplied["frames"] = spec.frames
    return {name: value for name, value in supplied.items() if options.source.is_dir() and not getattr(options, name)}


class Dataset(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="FramekilnDataset",
            display_name="Dataset (Framekiln)",
            category=CATEGORY,
            description="Reads pictures, clips and captions, and shows what would be trained on. Loads no weights.",
            is_output_node=True,
            inputs=[
                io.String.Input("source", default="", tooltip=DATASET_HELP),
                *(setting_input(DatasetOptions, name) for name in ("resolution", "frames", "trigger_word")),
                KilnModel.Input("model", optional=True, tooltip="Lets this preview use the model's own sizes."),
                *advanced_inputs(DatasetOptions, *ADVANCED_DATASET_INPUTS, "resolutions"),
            ],
            outputs=[
                KilnDataset.Output(display_name="dataset"),
                io.Image.Output(display_name="sheet"),
                report_output(),
            ],
        )

    @classmethod
    def fingerprint_inputs(cls, source: str | None = None, **others: Any) -> Any:
        return dataset_fingerprint(source, others.get("reference_folders", ""))

    @classmethod
    def execute(cls, source: str, model: Any = None, **inputs: Any) -> io.NodeOutput:
        with job(*MEDIA) as bar:
            from ..core.data.report import describe
            from ..core.data.sheet import contact_sheet

            if model and not is_stock(model):
                model.family.require_training()
            options = DatasetOptions(folders.data_path(source), **take_settings(inputs, DatasetOptions))
            dataset, note = (read_dataset(options, model.media, bar), "") if model else read_without_model(options, bar)
            sheet, report = to_tensor([contact_sheet(dataset, progress=bar)]), describe(dataset) + note
        if model is None and options.resolution is None and not options.resolutions.strip():
            report += "\nNo model is connected, so this shows stand-in sizes; Build Cache uses the model's own."
        defaults = supplied_defaults(options, model.media) if model else {}
        return io.NodeOutput(dataset, sheet, printable(report), ui=shown(report, sheet, defaults=[defaults]))


class BuildCache(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="FramekilnBuildCache",
            display_name="Build Cache (Framekiln)",
            category=CATEGORY,
            description="Encodes latents and captions to disk. Only what changed is encoded again.",
            is_output_node=True,
            inputs=[
                model_input(stock=True),
                KilnDataset.Input("dataset", tooltip="From Dataset."),
                advanced(io.String, "cache_name", "", "A folder in output/framekiln/cache. Empty: one per dataset."),
                *advanced_inputs(CacheSettings, "start_frames", "import_foreign", "prune"),
                *vae_inputs(),
            ],
            hidden=[io.Hidden.unique_id],
            outputs=[KilnCache.Output(display_name="cache"), report_output()],
        )

    @classmethod
    def fingerprint_inputs(cls, **inputs: Any) -> int:
        return written.fingerprint(cls.hidden.unique_id)

    @classmethod
    def execute(cls, model: Any, dataset: Any, cache_name: str = "", **inputs: Any) -> io.NodeOutput:
        settings = CacheSettings(take_vae_options(inputs), **take_settings(inputs, CacheSettings))
        with training_job(model, settings.vae) as (trainable, bar):
            from ..core.cache.builder import build_cache
            from ..core.data.report import describe

            folder = folders.cache_folder(dataset.options.source, cache_name)
            used = read_dataset(dataset.options, trainable.encoders.media, bar)
            cache = build_cache(trainable.encoders, used, folder, settings, roots=folders.data_roots(), progress=bar)
            report = cache.describe() + ("" if used == dataset else f"\n\nFor {model.name}: {describe(used)}")
        written.remember(cls.hidden.unique_id, map(cache.store.path, cache.needed()))
        return io.NodeOutput(cache, printable(report), ui=shown(report))


class CheckCache(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="FramekilnCheckCache",
            display_name="Check Cache (Framekiln)",
            category=CATEGORY,
            description="Gives pass or fail for a cache's latents, its text and one real batch.",
            is_output_node=True,
            inputs=[
                model_input(stock=True),
                KilnCache.Input("cache", tooltip="From Build Cache."),
                io.Boolean.Input(
                    "latents", default=True, tooltip="Read every latent, and decode some beside their sources."
                ),
                io.Boolean.Input("text", default=True, tooltip="Read every caption's entry, and encode some again."),
                io.Boolean.Input("batch", default=True, tooltip="Build one training batch from the cache alone."),
            ],
            outputs=[io.Image.Output(display_name="sheet"), report_output()],
        )

    @classmethod
    def fingerprint_inputs(cls, **inputs: Any) -> float:
        """A check that is answered from memory checks nothing."""
        return float("nan")

    @classmethod
    def execute(cls, model: Any, cache: Any, **stages: bool) -> io.NodeOutput:
        with training_job(model, cache.settings.vae) as (trainable, bar):
            from ..core.cache.check import check_cache

            wanted = [name for name, checked in stages.items() if checked]
            note = ""
            if is_from_graph(cache):
                cache, wanted = graph_cache_for(model, cache), [name for name in wanted if name == "batch"]
                note = "\nLatents and text from the graph have no source to be compared with."
            verdict = check_cache(trainable.encoders, cache, wanted, bar)
        sheet, report = to_tensor([verdict.sheet]), verdict.describe() + note
        return io.NodeOutput(sheet, printable(report), ui=shown(report, sheet, passed=[verdict.passed]))

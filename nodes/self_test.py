"""Self-Test."""

from comfy_api.latest import io

from ..core.requirements import MODELS, TRAINING
from .common import CATEGORY, report_output
from .host.display import shown
from .host.job import device_job


class SelfTest(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="FramekilnSelfTest",
            display_name="Self-Test (Framekiln)",
            category=CATEGORY,
            description="Checks and times each fast path on your card, and trains two tiny models. It takes about two "
            "minutes and downloads nothing. The report holds no paths or names.",
            search_aliases=["selftest", "diagnose", "benchmark"],
            is_output_node=True,
            inputs=[],
            outputs=[report_output()],
        )

    @classmethod
    def fingerprint_inputs(cls) -> float:
        """Equal to nothing, so it runs each time that it is queued. `math.nan` would be found again by identity."""
        return float("nan")

    @classmethod
    def execute(cls) -> io.NodeOutput:
        with device_job(*TRAINING, *MODELS) as (device, bar):
            from .host.self_test import self_test_in_host

            report = self_test_in_host(device, bar).describe()
        return io.NodeOutput(report, ui=shown(report))

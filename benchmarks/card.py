"""What full-size models hold, move and wait for on the cards that people own, counted on the tests' stand-in card.

These are counts of tensors, not measurements on a GPU. Each job runs the production code in a process of its own,
beside a real ComfyUI (COMFYUI_PATH), on files of zeros with the published layouts (FRAMEKILN_ORACLES).
"""

import argparse
import json
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from card_jobs import Jobs

_HERE = Path(__file__).resolve().parent
sys.path += [str(_HERE), str(_HERE.parent / "tests" / "support")]

Figures = dict[str, Any]
Run = Callable[..., Figures]
RAM_GIB = 32
DECODED_WITHIN = 1e-4
"""Of pixels in 0..1. In fp32 only the order of the sums differs."""


def hunyuan_decode_gib(run: Run) -> Figures:
    """848x480 and 121 frames on a 16 GB card, with the VAE's weights."""
    error = run("decode_error", 16)["error"]
    assert error < DECODED_WITHIN, f"a small clip differs from its whole decode by {error}"
    return {"hunyuan_decode_gib": run("decode", 16)["peak_gib"], "decode_error": error}


def second_prompt_moved_gib(run: Run) -> Figures:
    """Bytes up, down and from disk: for Anima with new text on 12 GB, and HunyuanVideo with a new seed on 24 GB."""
    moved = {
        "anima": run("second_prompt", 12, name="anima", prompt="A heron in the rain", frames=1)["moved_gib"],
        "hunyuan15": run("second_prompt", 24, name="hunyuan15", prompt="", frames=5)["moved_gib"],
    }
    return {"second_prompt_moved_gib": max(moved.values()), "moved_gib": moved}


def hunyuan_ram_gib(run: Run) -> Figures:
    """Tensors in RAM while caching and training 33 frames at 480p in bf16, with previews, on a 12 GB card."""
    job = run("training", 12, name="hunyuan15", preview=True)
    return {"hunyuan_ram_gib": job["ram_gib"], "hunyuan_pinned_gib": job["pinned_gib"]}


def auto_traffic_ratio(run: Run) -> Figures:
    """A guided step of Anima at 1024 px under `quantize: auto` against bf16, with Triton and without."""
    plain = run("guided_step", 12, quantize="off")["traffic_gb"]
    ratios = {
        name: run("guided_step", 12, quantize="auto", triton=triton)["traffic_gb"] / plain
        for name, triton in (("with_triton", True), ("without_triton", False))
    }
    return {"auto_traffic_ratio": max(ratios.values()), "traffic_ratios": ratios, "bf16_traffic_gb": plain}


def syncs_per_step(run: Run) -> Figures:
    """Of a training step on a 12 GB card."""
    syncs = {name: run("training", 12, name=name, preview=True)["syncs"] for name in ("anima", "hunyuan15", "flux")}
    return {"syncs_per_step": max(syncs.values()), "syncs": syncs}


def stock_peak_gib(run: Run) -> Figures:
    """Caching and training Flux in fp8 at 1024 px, with previews, on a 12 GB card. It has 10.9 GiB free."""
    return {"stock_peak_gib": run("training", 12, name="flux", preview=True)["peak_gib"]}


FIGURES = [hunyuan_decode_gib, second_prompt_moved_gib, hunyuan_ram_gib, auto_traffic_ratio, syncs_per_step]
FIGURES += [stock_peak_gib]
MEASURABLE = [hunyuan_decode_gib, syncs_per_step, stock_peak_gib]


@contextmanager
def opened(real: bool, gib: float, full_size: bool = True) -> Iterator["Jobs"]:
    """Once in a process."""
    from comfy_server import COMFYUI

    from framekiln.core.progress import silent
    from framekiln.core.settings.model import VaeOptions
    from framekiln.core.settings.stock import TINY_STOCK, StockFiles
    from framekiln.nodes.host.library import Library

    library = Library(COMFYUI, StockFiles(Path(TINY_STOCK)), VaeOptions())  # Before PyTorch is imported.
    import stand_in_card
    from card_real import RealCard

    with ExitStack() as stack:
        if real:
            card: Any = RealCard(gib)
        else:
            stand_in_card.adapt_pack(card := stand_in_card.install(gib=gib, ram_gib=RAM_GIB))
            if full_size:
                stack.enter_context(stand_in_card.at_full_size(card))
        stack.enter_context(library.opened(stand_in_card.CUDA, silent))
        from card_jobs import Jobs

        yield Jobs(card, Path(stack.enter_context(tempfile.TemporaryDirectory())))


def work(real: bool, job: str, gib: float, **arguments: Any) -> Figures:
    with opened(real, gib, full_size=job != "decode_error") as jobs:
        return getattr(jobs, job)(**arguments)


@cache
def _in_a_process(real: bool, description: str) -> Figures:
    command = [sys.executable, "-P", __file__, "--job", description, *["--real"] * real]
    done = subprocess.run(command, stdout=subprocess.PIPE, text=True)
    if done.returncode:
        raise SystemExit(f"The job {description} failed; its error is above.")
    print(description, line := done.stdout.splitlines()[-1], file=sys.stderr)
    return json.loads(line)


def main() -> None:
    known = {figure.__name__: figure for figure in FIGURES}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("figures", nargs="*", metavar="FIGURE", help=f"of {', '.join(known)}; all by default")
    method = parser.add_mutually_exclusive_group()
    method.add_argument("--real", action="store_true", help="measure peaks and syncs on the GPU, held to each size")
    parser.add_argument("--job", help='one job of card_jobs.py, such as {"job": "training", "gib": 8, "name": "anima"}')
    method.add_argument("--table", action="store_true", help="print what fits 8, 12, 16 and 24 GB, in Markdown")
    parser.add_argument("--processes", type=int, default=2, help="for the table; each takes up to 3 GB of RAM")
    options = parser.parse_args()
    if options.job:
        return print(json.dumps(work(options.real, **json.loads(options.job))))
    if options.table:
        with opened(real=False, gib=24) as jobs:
            from card_table import table

            return print(table(jobs, options.processes))
    offered = MEASURABLE if options.real else FIGURES
    if unknown := [name for name in options.figures if known.get(name) not in offered]:
        parser.error(f"{unknown[0]} is none of {', '.join(figure.__name__ for figure in offered)}")

    def run(job: str, gib: float, **arguments: Any) -> Figures:
        return _in_a_process(options.real, json.dumps({"job": job, "gib": gib, **arguments}))

    figures: Figures = {}
    for figure in [known[name] for name in options.figures] or offered:
        figures |= figure(run)
    line = json.dumps(figures | {"method": "measured on a GPU" if options.real else "counted on the stand-in card"})
    return print(json.dumps(json.loads(line, parse_float=lambda text: float(f"{float(text):.4g}"))))


if __name__ == "__main__":
    main()

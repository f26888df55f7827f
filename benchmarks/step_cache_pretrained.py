"""The adaptive step cache on google/ddpm-cifar10-32, a model that was not trained here, under the host's samplers.

It needs a ComfyUI (COMFYUI_PATH), and downloads the model. Each figure is the smallest lead in any cell, in dB against
the full run at 14 model calls. On two cores it takes about 35 minutes.
"""

import argparse
import json
import multiprocessing
import sys
import tempfile
from collections.abc import Iterable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

_HERE = Path(__file__).resolve().parent
sys.path += [str(_HERE), str(_HERE.parent / "tests" / "support")]

BUDGET = 14
STEPS = (30, 50)
UNCALIBRATED = ["spectrum", "seacache", "taylorseer", "easycache"]
PEERS = [*UNCALIBRATED, "dpcache"]
MULTISTEP = ["dpmpp_2m", "res_multistep", "uni_pc"]
STOCHASTIC = ["er_sde", "euler_ancestral", "dpmpp_2m_sde"]
RIVALS = {
    "euler": [*PEERS, "forecast", "fewer_steps"],
    **{sampler: ["fewer_steps"] for sampler in MULTISTEP},
    **{sampler: ["forecast"] for sampler in STOCHASTIC},
}
"""Under a sampler that adds noise, `forecast` holds its last estimate."""


class Case(NamedTuple):
    sampler: str
    reading: str
    steps: int


def _scores(pictures: int, case: Case) -> dict[str, Any]:
    """In a process of its own."""
    from comfy_server import COMFYUI

    from framekiln.core.progress import silent
    from framekiln.core.settings.model import VaeOptions
    from framekiln.core.settings.stock import TINY_STOCK, StockFiles
    from framekiln.nodes.host.library import Library

    library = Library(COMFYUI, StockFiles(Path(TINY_STOCK)), VaeOptions())  # Before PyTorch is imported.
    import torch
    from harness import DEVICE

    torch.set_num_threads(1)
    torch.backends.cudnn.allow_tf32 = False
    with library.opened(DEVICE, silent), tempfile.TemporaryDirectory() as output:
        import folder_paths
        from pretrained_cells import scores

        folder_paths.set_output_directory(output)
        cell = {"flow": case.reading == "flow", "sampler": case.sampler, "steps": case.steps}
        found = scores(RIVALS[case.sampler], budget=BUDGET, pictures=pictures, **cell)
    print(json.dumps(case._asdict() | found), file=sys.stderr, flush=True)
    return found


def _least_lead(cells: dict[Case, dict[str, Any]], samplers: Iterable[str], rivals: Iterable[str]) -> float | None:
    """A peer is credited with the better of its two settings."""

    def db(scores: dict[str, Any]) -> float:
        return scores["db"] if "db" in scores else max(map(db, scores.values()))

    chosen = [cell for case, cell in cells.items() if case.sampler in samplers]
    return min((db(cell["adaptive"]) - db(cell[rival]) for cell in chosen for rival in rivals), default=None)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--samplers", nargs="+", choices=RIVALS, default=list(RIVALS))
    parser.add_argument("--pictures", type=int, default=16, help="in each cell")
    parser.add_argument("--processes", type=int, default=2, help="each takes one core and 4 GB of RAM")
    options = parser.parse_args()
    cases = [Case(name, reading, steps) for name in options.samplers for reading in ("flow", "eps") for steps in STEPS]
    with multiprocessing.get_context("spawn").Pool(options.processes, maxtasksperchild=1) as pool:
        cells = dict(zip(cases, pool.map(partial(_scores, options.pictures), cases, chunksize=1), strict=True))
    from harness import finish

    finish(
        db_over_best_peer=_least_lead(cells, ["euler"], PEERS),
        first_run_db_over_best_peer=_least_lead(cells, ["euler"], UNCALIBRATED),
        multistep_db_over_fewer_steps=_least_lead(cells, MULTISTEP, ["fewer_steps"]),
        stochastic_db_over_held=_least_lead(cells, STOCHASTIC, ["forecast"]),
        pictures=options.pictures,
        cells={" ".join(map(str, case)): cell for case, cell in cells.items()},
    )


if __name__ == "__main__":
    main()

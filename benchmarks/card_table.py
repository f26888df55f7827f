"""What fits which card, from whole jobs at their default settings."""

import re
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

SIZES = (8, 12, 16, 24)


class Row(NamedTuple):
    title: str
    name: str
    trains: bool = True
    quantize: str = "off"


ROWS = (
    Row("Anima, sampling 1024 px", "anima", trains=False),
    Row("Anima, training 1024 px", "anima"),
    Row("HunyuanVideo 1.5, sampling 848x480x121", "hunyuan15", trains=False),
    Row("HunyuanVideo 1.5, training 848x480x33", "hunyuan15"),
    Row("HunyuanVideo 1.5 in int8, training 848x480x33", "hunyuan15", quantize="int8"),
    Row("SDXL, training 1024 px", "sdxl"),
    Row("Flux.1 in fp8, training 1024 px", "flux"),
    Row("Qwen-Image in fp8, training 1024 px", "qwen_image"),
)


def cell(job: dict[str, Any]) -> str:
    """The peak on the card and in RAM, and what waits in RAM for that."""
    if "refused" in job:
        return "does not fit"
    parts = [" / ".join(f"{job[name]:.1f}" for name in ("peak_gib", "ram_gib") if job[name] is not None)]
    if blocks := re.search(r"\d+ of \d+ blocks", job["engaged"].get("dit offload", "")):
        parts.append(f"{blocks[0]} offloaded")
    if streamed := re.search(r"streams ([\d.]+) GB", job["engaged"].get("memory", "")):
        parts.append(f"{float(streamed[1]) * 1e9 / 2**30:.1f} streamed")
    return ", ".join(parts)


def table(run: Callable[..., dict[str, Any]], processes: int) -> str:
    def counted(row: Row, gib: int) -> str:
        return cell(run("fitting", gib, name=row.name, trains=row.trains, quantize=row.quantize))

    with ThreadPoolExecutor(processes) as pool:
        cells = [[pool.submit(counted, row, gib) for gib in SIZES] for row in ROWS]
    lines = [["Peak GiB on the card / in RAM", *(f"{gib} GB" for gib in SIZES)], ["---"] * (1 + len(SIZES))]
    lines += [[row.title, *(each.result() for each in sizes)] for row, sizes in zip(ROWS, cells, strict=True)]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)

"""The dataset view on 1,000 and on 10,000 pictures, in a real ComfyUI and Chromium.

The first screen runs from the press of the node's button until every thumbnail in sight is drawn. It is timed on a
folder that has been scanned, with no thumbnail kept by the server or the browser.
"""

import argparse
import shutil
import statistics
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

sys.path.append(str(Path(__file__).resolve().parents[1] / "tests" / "support"))

from browser import Page, browser
from comfy_server import Server, node
from harness import finish
from trainer_graph import run_of, steps_logged, trainer_graphs

DATASET = "FramekilnDataset"
WORDS = ["red", "coat", "street", "night", "smiling", "close-up", "rain", "window", "sitting", "outdoors", "hat"]

_FIRST_SCREEN = """async node => {
    const started = performance.now();
    node.widgets.find(widget => widget.name === "framekiln_dataset").callback();
    const pictures = () => [...document.querySelectorAll(".framekiln-tile img")];
    do await new Promise(requestAnimationFrame);
    while (!pictures().length || !pictures().every(picture => picture.complete && picture.naturalWidth));
    await new Promise(requestAnimationFrame);
    return [(performance.now() - started) / 1000, pictures().length];
}"""


def write_dataset(folder: Path, count: int) -> None:
    """JPEGs of 1024x768, each with a caption."""
    folder.mkdir(parents=True)
    rng = np.random.default_rng(count)
    for number in range(count):
        blocks = Image.fromarray(rng.integers(0, 256, (12, 16, 3), np.uint8))
        blocks.resize((1024, 768), Image.Resampling.NEAREST).save(folder / f"{number}.jpg")
        (folder / f"{number}.txt").write_text(", ".join([f"picture {number}", *rng.choice(WORDS, 8)]))


@contextmanager
def answering(server: Server) -> Iterator[list[float]]:
    """The seconds that the host takes to answer for its queue, ten times a second."""
    waits: list[float] = []
    ended = threading.Event()

    def ask() -> None:
        while not ended.wait(0.1):
            started = time.perf_counter()
            server.call("/queue")
            waits.append(time.perf_counter() - started)

    (asker := threading.Thread(target=ask)).start()
    try:
        yield waits
    finally:
        ended.set()
        asker.join()


def close(ui: Page) -> None:
    ui.page.keyboard.press("Escape")
    ui.page.locator(".framekiln-dataset").wait_for(state="detached")


def open_node(ui: Page, source: str) -> None:
    """On a new page, as a page keeps the pictures that it has drawn."""
    ui.load()
    ui.open({"1": node(DATASET, source=source, resolution=512, frames=0, trigger_word="")})


def scan(ui: Page, source: str) -> dict[str, float]:
    """The first opening, until the warnings are there."""
    open_node(ui, source)
    started = time.perf_counter()
    seconds, _ = ui.on_node(DATASET, _FIRST_SCREEN)
    ui.page.locator(".framekiln-facts", has_text="1024x768").first.wait_for(timeout=0)
    close(ui)
    return {"unscanned_first_screen_seconds": seconds, "scan_seconds": time.perf_counter() - started}


def first_screens(server: Server, ui: Page, source: str, rounds: int) -> dict[str, float]:
    times, thumbnails = [], server.base / "temp" / "framekiln-thumbnails"
    for _ in range(rounds):
        open_node(ui, source)
        shutil.rmtree(thumbnails)
        seconds, tiles = ui.on_node(DATASET, _FIRST_SCREEN)
        times.append(seconds)
        ui.page.wait_for_timeout(1000)
        close(ui)
    return {"seconds": statistics.median(times), "tiles": tiles, "thumbnails_made": len(list(thumbnails.iterdir()))}


def measure(server: Server, ui: Page, count: int, rounds: int) -> dict[str, Any]:
    write_dataset(server.base / "datasets" / str(count), count)
    with answering(server) as waits:
        figures = scan(ui, str(count)) | first_screens(server, ui, str(count), rounds)
    return figures | {"longest_wait_seconds": max(waits)}


def during_training(server: Server, ui: Page, source: str, rounds: int) -> dict[str, Any]:
    server.queue(trainer_graphs(server)(run_name="meanwhile", steps=100_000, save_every=100_000))
    run = run_of(server, "meanwhile")
    before = len(server.until(lambda: steps_logged(run)))
    with answering(server) as waits:
        figures = first_screens(server, ui, source, rounds)
    steps = len(steps_logged(run)) - before
    server.cancel()
    return figures | {"longest_wait_seconds": max(waits), "steps_meanwhile": steps}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pictures", type=int, default=10_000, help="the smaller folder has a tenth of them")
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as base, Server(Path(base)) as server, browser(server) as ui:
        devtools = ui.page.context.new_cdp_session(ui.page)
        devtools.send("Network.enable")
        devtools.send("Network.setCacheDisabled", {"cacheDisabled": True})
        small, large = (
            measure(server, ui, count, options.rounds) for count in (options.pictures // 10, options.pictures)
        )
        training = during_training(server, ui, str(options.pictures), options.rounds)
    growth = large["seconds"] / small["seconds"]
    finish(first_screen_seconds=large["seconds"], growth=growth, small=small, large=large, during_training=training)


if __name__ == "__main__":
    main()

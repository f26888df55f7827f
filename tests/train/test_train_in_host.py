"""Train LoRA in a real ComfyUI: from its page, and from a headless client."""

import json
import math
import shutil
import urllib.error
from contextlib import closing
from functools import partial
from pathlib import Path
from urllib.parse import urlencode

import psutil
import pytest
import torch
from browser import browser
from comfy_server import Failure, node

from framekiln.core.demo.lessons import NEW_SHAPE
from framekiln.core.train.run.folder import Run

pytestmark = pytest.mark.host

TRAINER = "FramekilnTrainLora"
MARKUP = "<img src=x onerror=window.hacked=1>"


@pytest.fixture(scope="module")
def graph(server):
    folder = server.base / "datasets" / "trainer-rings"
    NEW_SHAPE.write_dataset(folder, 8)
    (folder / f"{MARKUP}.png").write_bytes(b"not a picture")
    min(folder.glob("*.txt")).write_text(f"a red ring {MARKUP}")

    def make(**settings):
        settings = {"rank": 4, "learning_rate": 0, "gradient_checkpointing": False, "preview_steps": 2} | settings
        data = {"source": folder.name, "resolution": 0, "frames": 0, "trigger_word": "", "validation_split": 0.25}
        return {
            "1": node("FramekilnLoadModelFolder", folder="tiny-anima"),
            "2": node("FramekilnDataset", model=["1", 0], **data),
            "3": node("FramekilnBuildCache", model=["1", 0], dataset=["2", 0]),
            "4": node(TRAINER, model=["1", 0], cache=["3", 0], **settings),
        }

    yield make
    server.cancel()


def run_of(server, name):
    return Run(server.base / "output" / "loras" / name)


def steps_logged(run):
    return [event["step"] for event in run.events() if event["event"] == "step"]


def save(name, source):
    return {name: node("ProbeSave", value=source, name=name)}


def saved(server, name):
    return torch.load(server.base / "output" / f"{name}.pt")


def test_a_headless_client_gets_the_events_and_the_files(server, graph):
    websocket = pytest.importorskip("websocket")
    workflow = graph(run_name="headless", steps=4, save_every=2, preview_prompts="a red ring\n\na blue ring")
    workflow |= save("trainer-lora", ["4", 1]) | save("trainer-previews", ["4", 2]) | save("trainer-plot", ["4", 3])
    address, messages = server.url.replace("http", "ws") + "/ws?clientId=headless", []
    with closing(websocket.create_connection(address, timeout=120, http_no_proxy=["127.0.0.1"])) as socket:
        job = server.queue(workflow, client_id="headless")
        shown = server.result(job)["4"]
        while not messages or messages[-1]["event"]["event"] != "end":
            if isinstance(text := socket.recv(), str) and (message := json.loads(text))["type"] == "framekiln.train":
                messages.append(message["data"])

    run = run_of(server, "headless")
    assert [message["event"] for message in messages] == run.events()
    assert {(m["node"], m["prompt_id"], m["run"]) for m in messages} == {("4", job, "headless")}
    assert shown["lora"] == [str(run.lora)] and len(shown["checkpoints"]) == len(shown["previews"]) == 2
    assert all(Path(path).is_file() for key in ("best", "checkpoints", "previews", "loss_plot") for path in shown[key])
    assert saved(server, "trainer-previews").shape == (2, 64, 64, 3)
    assert saved(server, "trainer-plot").shape == (1, 320, 640, 3)
    assert "lora_unet_blocks_0_self_attn_q_proj.lora_up.weight" in saved(server, "trainer-lora")
    assert "headless/lora.safetensors" in server.call("/models/loras")
    assert server.call("/framekiln/run?name=headless")["events"] == run.events()

    shutil.rmtree(run.folder)
    server.run(workflow)
    assert run.lora.is_file(), "deleting a run trains it again"


def test_other_data_under_one_name_is_a_new_run_which_the_panel_follows(server, graph):
    workflow, folder = graph(run_name="twice?", steps=1), "twice\N{FULLWIDTH QUESTION MARK}"
    server.run(workflow)
    first = run_of(server, folder).lora.read_bytes()
    workflow["2"]["inputs"]["trigger_word"] = "other"
    assert f"this run is {folder}-2" in server.run(workflow)["4"]["text"][0]
    assert run_of(server, folder).lora.read_bytes() == first
    reply = server.call("/framekiln/run?" + urlencode({"name": "twice?"}))
    assert (reply["run"], reply["title"]) == (f"{folder}-2", "twice?-2")


def test_the_node_runs_again_only_when_a_lora_of_its_run_or_of_a_fork_changes(server, graph):
    workflow = graph(run_name="stamped", steps=1, blocks="0")
    server.run(workflow)
    workflow["2"]["inputs"]["trigger_word"] = "other"
    server.run(workflow)
    fork = run_of(server, "stamped-2")

    def runs_again():
        """Every call draws the plot."""
        fork.plot.unlink(missing_ok=True)
        server.run(workflow)
        return fork.plot.exists()

    assert not runs_again()
    for file in (fork.lora, fork.best):
        data = file.read_bytes()
        file.unlink()
        assert runs_again() and file.read_bytes() == data and not runs_again()
    shutil.rmtree(fork.folder)
    assert runs_again() and fork.lora.is_file() and not runs_again()


def test_a_run_that_the_user_named_with_a_number_is_not_the_first_ones(server, graph):
    first, second = graph(run_name="cat", steps=1, blocks="0"), graph(run_name="cat-2", steps=1, blocks="0")
    second["2"]["inputs"]["trigger_word"] = "other"
    server.run(first), server.run(second)
    lora = run_of(server, "cat-2").lora.read_bytes()
    assert server.call("/framekiln/run?name=cat")["run"] == "cat"
    second["4"]["inputs"] |= {"run_name": "cat", "steps": 2}
    assert "this run is cat-3" in server.run(second)["4"]["text"][0]
    assert run_of(server, "cat-2").lora.read_bytes() == lora


def test_an_emptied_preview_is_passed_over(server, graph):
    workflow = graph(run_name="emptied", steps=1, blocks="0", preview_prompts="# kohya's comment\na\nb --w 32 --h 48")
    Path(server.run(workflow)["4"]["previews"][0]).write_bytes(b"")
    workflow["4"]["inputs"]["keep_last"] = 5
    shown = server.run(workflow | save("trainer-whole", ["4", 2]))["4"]
    assert "step-000001-0.png is damaged" in shown["text"][0] and len(shown["previews"]) == 1
    assert saved(server, "trainer-whole").shape == (1, 48, 32, 3)


PATHS = ["../outside", "linked", "a/../../outside", "/outside", "C:\\outside", "a\nb"]
WINDOWS_DEVICES = ["nul", "COM¹", "lpt³.x", "CONIN$", "conout$", "con .txt"]


@pytest.mark.parametrize("name", [*PATHS, *WINDOWS_DEVICES])
def test_the_node_and_the_route_stay_in_the_runs_folder(server, graph, name):
    outside, link = server.base / "output" / "outside", run_of(server, "linked").folder
    outside.mkdir(exist_ok=True)
    if not link.exists():
        link.parent.mkdir(exist_ok=True)
        link.symlink_to(outside)
    with pytest.raises(Failure, match=r"cannot name a file|outside the allowed"):
        server.run(graph(run_name=name, steps=1))
    with pytest.raises(urllib.error.HTTPError, match="400"):
        server.call("/framekiln/run?" + urlencode({"name": name}))
    assert not list(outside.iterdir())


def test_the_route_thins_a_long_curve_and_keeps_its_end(server):
    run = run_of(server, "long")
    run.folder.mkdir(parents=True)
    events = [{"event": "step", "step": step, "loss": 1.0} for step in range(1, 9001)] + [
        {"event": "end", "step": 9000}
    ]
    (run.folder / "events.jsonl").write_text("\n".join(map(json.dumps, events)))
    thinned = server.call("/framekiln/run?name=long")["events"]
    assert 1000 < len(thinned) <= 2001 and thinned[-2:] == events[-2:]


def points(page):
    return len(page.locator(".framekiln-curve polyline.loss").get_attribute("points").split())


def wait_in_panel(page, selector, text):
    page.locator(f".framekiln-panel {selector}", has_text=text).wait_for()


def preview_widths(page, step):
    """Of the pictures of this step, once they have arrived or failed to."""
    wait_in_panel(page, "label", f"previews at step {step}")
    images = "[...document.querySelectorAll('.framekiln-panel img')]"
    settled = f"{images}.every(image => image.complete && image.src.includes('step-{step:06}'))"
    return page.wait_for_function(f"{settled} && {images}.map(image => image.naturalWidth)").json_value()


def test_the_panel_is_right_whichever_comes_first_of_the_log_and_the_messages(server, graph):
    server.run(graph(run_name="order", steps=6, save_every=3, preview_prompts="a red ring"))
    log = server.call("/framekiln/run?name=order")
    events, held, reply = log["events"], [], {}
    unfinished = log | {"events": events[:-1], "busy": True}
    early, late = ([event for event in events if (event["step"] > 3) == side] for side in (False, True))
    with browser(server) as ui:
        page = ui.page
        page.route("**/framekiln/run?name=order", lambda route: route.fulfill(**reply) if reply else held.append(route))

        def announce(events, first=""):
            send = "detail => app.api.dispatchEvent(new CustomEvent('framekiln.train', { detail }))"
            messages = [{"name": "order", "run": "order", "node": "4", "event": event} for event in events]
            page.evaluate(f"messages => {{ {first}; messages.forEach({send}); }}", messages)

        def reopen(events=()):
            """The events reach the new node before it asks for the log, which is held back until `answer`."""
            add = f"""const node = LiteGraph.createNode('{TRAINER}');
                node.widgets.find(widget => widget.name === 'run_name').value = 'order';
                app.graph.add(node)"""
            page.evaluate("app.graph.clear()")
            page.locator(".framekiln-panel").wait_for(state="detached")
            reply.clear()
            announce(events, add)
            ui.frame(TRAINER)

        def answer(**response):
            reply.update(response)
            while held:
                held.pop(0).fulfill(**reply)

        def shows_the_whole_run():
            wait_in_panel(page, ".framekiln-step", "6 of 6")
            wait_in_panel(page, ".framekiln-status", "finished")
            return points(page) == 6 and preview_widths(page, 6) == [64]

        reopen(late[:-1])
        assert preview_widths(page, 6) == [64], "a message names the folder before the log does"
        announce(late[-1:])
        answer(json=unfinished)
        assert shows_the_whole_run(), "the messages came first"

        reopen()
        answer(json=unfinished)
        wait_in_panel(page, ".framekiln-status", "training")
        announce(late)
        assert shows_the_whole_run(), "the log came first, and holds what the messages repeat"

        reopen()
        announce(early)
        answer(body="not the log")
        assert preview_widths(page, 3) == [64], "the log cannot be read, so only the messages name the folder"
        announce([*late[:2], events[0] | {"step": 3}, *late])
        assert shows_the_whole_run(), "a start takes back the steps that were not saved"
        assert not ui.errors, "\n".join(ui.errors)


def test_the_panel_follows_a_run_through_reload_cancel_and_resume(server, graph, tmp_path):
    name = f"<b>ring</b> &amp; {MARKUP}"
    folder = "\uff1cb\uff1ering\uff1c\uff0fb\uff1e &amp; \uff1cimg src=x onerror=window.hacked=1\uff1e"
    run, prompts = run_of(server, folder), f"a red ring\n{MARKUP}"
    with browser(server) as ui:
        page, wait_for = ui.page, partial(wait_in_panel, ui.page)

        def step_shown():
            return int(page.locator(".framekiln-step").text_content().split()[0])

        def draws(steps):
            """Past 400 steps, each point is the mean of several."""
            return points(page) == math.ceil(steps / math.ceil(steps / 400))

        workflow = graph(run_name=name, steps=5000, save_every=10, preview_prompts=prompts)
        assert ui.open(workflow) == []
        ui.frame()
        wait_for(".framekiln-status", "not started")
        assert not any(key.startswith("framekiln") for key in ui.prompt()["4"]["inputs"])
        height = "node => node.size[1]"
        folded = ui.on_node(TRAINER, height)
        for unfolded in (True, False):
            ui.toggle_advanced(TRAINER)
            assert (ui.on_node(TRAINER, height) > folded + 500) == unfolded
        queued = ui.prompt()
        assert queued["4"]["inputs"].items() >= workflow["4"]["inputs"].items()
        ui.queue()
        page.locator(".framekiln-curve .best").wait_for()
        wait_for(".framekiln-rate", "step")
        wait_for(".framekiln-ram", "GB")
        page.locator(".framekiln-report", has_text=MARKUP).wait_for()
        ui.screenshot(tmp_path / "training.png")

        ui.load()
        ui.frame()
        wait_for(".framekiln-status", "training")
        assert ui.prompt() == queued, "the page's own widgets don't shift the saved values"
        before = step_shown()
        assert before >= 10
        server.until(lambda: step_shown() > before, 60)
        ui.cancel()
        wait_for(".framekiln-status", "cancelled")
        stopped = run.saved_step()
        assert stopped == steps_logged(run)[-1]
        wait_for(".framekiln-step", f"{stopped} of 5000")
        assert draws(stopped)

        ui.set(TRAINER, steps=stopped + 5)
        ui.queue()
        wait_for(".framekiln-status", "finished")
        page.locator(".framekiln-report", has_text=f"Continued from step {stopped}.").wait_for()
        assert steps_logged(run) == list(range(1, stopped + 6)) and draws(stopped + 5)
        ui.screenshot(tmp_path / "finished.png", TRAINER)

        ui.load()
        ui.frame(TRAINER)
        wait_for(".framekiln-status", "finished")
        assert draws(stopped + 5) and page.locator(".framekiln-title").text_content() == name
        assert page.locator(".framekiln-panel figcaption").all_text_contents() == prompts.split("\n")
        page.locator(".framekiln-panel input").fill("0")
        assert preview_widths(page, 0) == [64, 64]
        assert page.evaluate("window.hacked") is None
        assert not ui.errors, "\n".join(ui.errors)


@pytest.mark.slow
def test_ten_rounds_of_train_cancel_and_sample_leave_the_server_as_it_was(server, graph, stock_dits):
    models = server.base / "models" / "diffusion_models"
    models.mkdir(parents=True, exist_ok=True)
    shutil.copy(stock_dits["hunyuan15"], models / "trainer-stock.safetensors")
    sampling = {"seed": 1, "steps": 2, "cfg": 1, "sampler_name": "euler", "scheduler": "simple", "denoise": 1}
    stock = save("trainer-stock", ["4", 0]) | {
        "1": node("UNETLoader", unet_name="trainer-stock.safetensors", weight_dtype="default"),
        "2": node("ProbeLoad", name="trainer-text"),
        "3": node("ProbeLoad", name="trainer-latent"),
        "4": node("KSampler", model=["1", 0], positive=["2", 0], negative=["2", 0], latent_image=["3", 0], **sampling),
    }
    torch.save([[torch.ones(1, 5, 64), {"pooled_output": None}]], server.base / "output" / "trainer-text.pt")

    def stock_output():
        """The latent's file is new each time, so the host cannot answer from its cache."""
        torch.save({"samples": torch.zeros(1, 32, 1, 4, 4)}, server.base / "output" / "trainer-latent.pt")
        server.run(stock)
        return saved(server, "trainer-stock")["samples"]

    before, process, memory, threads = stock_output(), psutil.Process(server.process.pid), [], []
    for number in range(10):
        run = run_of(server, f"round-{number}")
        settings = {"run_name": run.folder.name, "rank": 128, "preview_prompts": "a red ring", "preview_steps": 1}
        job = server.queue(graph(steps=5000, **settings))
        server.until(lambda run=run: steps_logged(run))
        server.cancel()
        with pytest.raises(Failure, match="interrupted"):
            server.result(job)
        texts, sizes = {"prompt": "a red ring", "negative": ""}, {"width": 0, "height": 0, "frames": 0}
        sampler = node("FramekilnSampler", model=["4", 0], seed=number, steps=2, cfg=0, **texts, **sizes)
        server.run(graph(steps=run.saved_step() + 1, **settings) | {"5": sampler} | save("trainer-sample", ["5", 0]))
        # The host keeps every round's outputs until RAM runs short. It has dropped them once it takes the next job.
        server.call("/free", {"free_memory": True})
        for _ in range(2):
            server.run({"1": node("ProbeLoad", name="trainer-text")} | save("trainer-idle", ["1", 0]))
        memory.append(process.memory_info().rss)
        threads.append(process.num_threads())

    # Leaking one adapter a round would add six of them.
    adapter = run.lora.stat().st_size
    assert max(memory[-3:]) - max(memory[:4]) < 2 * adapter, (memory, adapter)
    assert min(threads[-3:]) <= max(threads[1:4])
    assert before.any() and torch.equal(stock_output(), before)

"""Train LoRA in a real ComfyUI: from a headless client."""

import json
import shutil
import urllib.error
from contextlib import closing
from pathlib import Path
from urllib.parse import urlencode

import psutil
import pytest
import torch
from comfy_server import Failure, node
from kit import command
from trainer_graph import run_of, steps_logged, trainer_graphs

pytestmark = pytest.mark.host


@pytest.fixture(scope="module")
def graph(server):
    yield trainer_graphs(server)
    server.cancel()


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


def test_the_command_goes_on_from_the_nodes_run_alone(server, graph, capsys):
    server.run(graph(run_name="handed over", steps=1, blocks="0"))
    result = command(capsys, "train", "--run", run_of(server, "handed over").folder, "--steps", 2)
    assert "Continued from step 1." in result["notes"] and result["cache"]["encoded"]["latents"] == 0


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

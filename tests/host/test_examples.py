"""What a release promises and shows: node inputs, help pages and example workflows."""

import json
import re
from contextlib import suppress
from itertools import combinations
from pathlib import Path

import numpy as np
import pytest
from browser import browser
from comfy_server import PACK, Failure, downloads, example, find, list_example_files, with_defaults
from oracles import REPO
from PIL import Image

pytestmark = pytest.mark.host

EXAMPLES = sorted(file.stem for file in (REPO / "example_workflows/api").glob("*.json"))
ONE_NODE = "FramekilnLoraFromFolder"


def workflow_of(name):
    return json.loads((REPO / "example_workflows" / f"{name}.json").read_bytes())


def note_of(name):
    (note,) = (entry for entry in workflow_of(name)["nodes"] if entry["type"] == "MarkdownNote")
    return note["widgets_values"][0]


@pytest.fixture(scope="module")
def listed(server):
    list_example_files(server.base)
    return server


@pytest.fixture(scope="module")
def window(listed):
    with browser(listed) as page:
        yield page


@pytest.fixture(scope="module", params=["classic", "vue"])
def ui(request, window):
    window.vue_nodes(request.param == "vue")
    return window


@pytest.fixture(scope="module")
def schemas(server):
    return {name: schema for name, schema in server.call("/object_info").items() if name.startswith("Framekiln")}


def inputs_of(schema):
    sections = [section for section in ("required", "optional") if section in schema["input"]]
    return {name: schema["input"][section][name] for section in sections for name in schema["input_order"][section]}


def test_node_ids_inputs_and_outputs_keep_their_order(schemas):
    """Saved workflows depend on it. A new input goes last, optional, and into the pinned list."""
    pinned = json.loads(Path(__file__).with_name("node_inputs.json").read_text())
    assert {name: {"inputs": list(inputs_of(s)), "outputs": s["output"]} for name, s in schemas.items()} == pinned


def test_every_input_has_a_tooltip_and_stands_on_its_nodes_help_page(server, schemas):
    for name, schema in schemas.items():
        page = server.fetch(f"/extensions/{PACK}/docs/{name}.md").decode()
        for key, (_, details) in inputs_of(schema).items():
            assert f"`{key}`" in page and details["tooltip"].replace("|", "\\|") in page, (name, key)


def test_the_host_lists_every_example_with_a_thumbnail(server):
    assert sorted(server.call("/workflow_templates")[PACK]) == EXAMPLES
    assert all(server.fetch(f"/api/workflow_templates/{PACK}/{name}.jpg").startswith(b"\xff\xd8") for name in EXAMPLES)


@pytest.mark.parametrize("name", [name for name in EXAMPLES if not name.endswith("_tiny")])
def test_an_example_for_a_real_model_validates_or_says_that_it_needs_a_newer_host(listed, name):
    needed = re.search(r"needs ComfyUI (\d+)\.(\d+)", note_of(name))
    version = listed.call("/system_stats")["system"]["comfyui_version"].split(".")
    if needed and [*map(int, version[:2])] < [*map(int, needed.groups())]:
        with pytest.raises(Failure, match="value_not_in_list"):
            listed.queue(example(name))
    else:
        job = listed.queue(example(name))
        with suppress(Failure):  # Its files are empty.
            listed.result(job)


@pytest.mark.parametrize("name", [name for name in EXAMPLES if ONE_NODE in str(example(name))])
def test_a_template_carries_the_folder_and_the_link_of_each_file(name):
    nodes, note = {str(entry["id"]): entry for entry in workflow_of(name)["nodes"]}, note_of(name)
    for key, entry in example(name).items():
        files = downloads(entry)
        assert [file["name"] for file in files] == re.findall(r"'([^']+\.safetensors)'", str(entry["inputs"]))
        assert nodes[key]["properties"].get("models", []) == files
        for file in files:
            assert file["url"].endswith(f"/{file['name']}")
            assert f"`{file['directory']}`: [{file['name']}]({file['url']})" in note


def test_every_example_opens_without_overlaps_and_queues_as_its_api_twin(server, ui):
    every_schema = server.call("/object_info")
    for name in EXAMPLES:
        assert ui.open(workflow := workflow_of(name)) == [] and note_of(name)
        boxes = ui.boxes()
        assert len(boxes) == len(workflow["nodes"])
        for (one, a), (other, b) in combinations(boxes.items(), 2):
            assert any(a[i + 2] <= b[i] or b[i + 2] <= a[i] for i in (0, 1)), (name, one, other)
        queued, twin = ui.prompt(), with_defaults(example(name), every_schema)
        assert queued.keys() == twin.keys(), name
        for key, entry in twin.items():
            assert {setting: queued[key]["inputs"].get(setting) for setting in entry["inputs"]} == entry["inputs"], name
    assert ui.errors == []


def test_lora_from_folder_shows_eight_inputs_unfolds_the_rest_and_has_the_panel(ui, schemas):
    inputs = set(inputs_of(schemas[ONE_NODE]))
    few = {"model", "clip", "vae", "folder", "run_name", "trigger_word", "steps", "preview_prompts"}
    ui.open(workflow_of("train_ltx2"))
    assert ui.shown_inputs(ONE_NODE) == few | {"audio_vae"}, "a connected socket is never folded"
    ui.open(workflow_of("train_stock_tiny"))
    for expected in (few, inputs):
        assert ui.shown_inputs(ONE_NODE) == expected
        ui.toggle_advanced(ONE_NODE)
    assert ui.shown_inputs(ONE_NODE) == few

    ui.set(ONE_NODE, steps=3, run_name=f"panel {ui.vue}")
    ui.queue()
    ui.page.locator(".framekiln-step", has_text="3 of 3").wait_for()
    ui.page.locator(".framekiln-panel img").wait_for()
    ui.page.locator(".framekiln-report", has_text="self-check: passed").wait_for()
    assert ui.errors == []


@pytest.mark.parametrize("name", [name for name in EXAMPLES if name.endswith("_tiny") and not name.startswith("world")])
def test_the_tiny_examples_run(server, name):
    graph = example(name)
    for entry in graph.values():
        entry["inputs"] |= {"steps": 2} if "steps" in entry["inputs"] else {}
    outputs = server.run(graph)
    (saver,) = (key for key, entry in graph.items() if "Save" in entry["class_type"])
    files = [server.base / "output" / file["subfolder"] / file["filename"] for file in outputs[saver].get("images", ())]
    assert (files or [Path(outputs[saver]["file"][0])])[0].stat().st_size > 500


def test_the_cache_from_graph_template_draws_the_same_data_on_every_queue():
    drawing = int(find(example("train_from_graph_tiny"), "KSampler"))
    (sampler,) = (entry for entry in workflow_of("train_from_graph_tiny")["nodes"] if entry["id"] == drawing)
    assert "fixed" in sampler["widgets_values"]


@pytest.mark.slow
def test_the_cache_from_graph_template_learns_its_edit(server):
    graph = example("train_from_graph_tiny")
    graph[find(graph, "FramekilnTrainLora")]["inputs"]["run_name"] = "inverting"
    saved = server.run(graph)[find(graph, "SaveImage")]["images"]
    pairs = np.stack([Image.open(server.base / "output" / file["subfolder"] / file["filename"]) for file in saved])
    references, edits = np.split(pairs.astype(float), 2, axis=2)
    targets = 255 - references
    # Inside the shapes, as a dark ground can be learned without looking at the reference. So can the median target.
    shapes = np.ptp(references, axis=-1) > 64
    error, blind = (np.abs(guess - targets)[shapes].mean() for guess in (edits, np.median(targets, axis=0)))
    print("error, and that of a blind guess:", error, blind)
    assert len(pairs) == 4 and error < blind

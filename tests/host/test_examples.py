"""What a release promises and shows: node inputs, help pages and example workflows."""

import json
import re
import shutil
from contextlib import suppress
from itertools import combinations
from pathlib import Path
from urllib.parse import urlencode

import numpy as np
import pytest
from browser import browser
from comfy_server import PACK, Failure, downloads, example, find, list_example_files, node, with_defaults
from oracles import REPO
from PIL import Image

pytestmark = pytest.mark.host

EXAMPLES = sorted(file.stem for file in (REPO / "example_workflows/api").glob("*.json"))
ONE_NODE = "FramekilnLoraFromFolder"
BRIEF = {"steps": 2, "actions": "w-24"}
TRAINERS = (ONE_NODE, "FramekilnTrainLora")


def workflow_of(name):
    return json.loads((REPO / "example_workflows" / f"{name}.json").read_bytes())


def note_of(name):
    (note,) = (entry for entry in workflow_of(name)["nodes"] if entry["type"] == "MarkdownNote")
    return note["widgets_values"][0]


def overlaps(boxes):
    pairs = combinations(boxes.items(), 2)
    return [(one, other) for (one, a), (other, b) in pairs if all(a[i + 2] > b[i] and b[i + 2] > a[i] for i in (0, 1))]


def run_in_page(server, ui):
    """The open workflow's outputs."""
    with ui.page.expect_response(lambda response: response.url.endswith("/prompt")) as queued:
        ui.queue()
    return server.result(queued.value.json()["prompt_id"])


def until_reported(ui, key, text):
    ui.view(key, "report").get_by_text(text).wait_for(timeout=30_000)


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


@pytest.mark.parametrize("name", EXAMPLES)
def test_a_template_carries_the_folder_and_the_link_of_each_file(name):
    nodes, note = {str(entry["id"]): entry for entry in workflow_of(name)["nodes"]}, note_of(name)
    for key, entry in example(name).items():
        files = downloads(entry)
        assert [file["name"] for file in files] == re.findall(r"'([^']+\.safetensors)'", str(entry["inputs"]))
        assert nodes[key]["properties"].get("models", []) == files
        for file in files:
            assert file["url"].endswith(f"/{file['name']}")
            assert f"`{file['directory']}`: [{file['name']}]({file['url']})" in note


def test_the_page_offers_a_missing_file_with_its_folder_and_link(ui):
    store = "document.querySelector('#vue-app').__vue_app__.config.globalProperties.$pinia._s.get('missingModel')"
    for name in ("image_to_video", "world_sana_wm"):
        workflow = json.loads(json.dumps(workflow_of(name)).replace(".safetensors", "-absent.safetensors"))
        wanted = [file for entry in workflow["nodes"] for file in entry["properties"].get("models", [])]
        ui.open(workflow)
        offered = ui.page.wait_for_function(f"{store}.missingModelCandidates").json_value()
        assert wanted and [{key: file.get(key) for key in wanted[0]} for file in offered] == wanted


def test_a_training_template_has_a_preview_prompt_unless_it_teaches_an_edit():
    graphs = {name: example(name).values() for name in EXAMPLES}
    trainers = [(name, entry["inputs"]) for name in graphs for entry in graphs[name] if entry["class_type"] in TRAINERS]
    without = {name for name, inputs in trainers if not inputs.get("preview_prompts")}
    assert without == {"train_qwen_image_edit", "train_from_graph_tiny"}


def test_every_example_opens_without_overlaps_and_queues_as_its_api_twin(server, ui):
    every_schema = server.call("/object_info")
    for name in EXAMPLES:
        assert ui.open(workflow := workflow_of(name)) == [] and note_of(name)
        boxes = ui.boxes()
        assert len(boxes) == len(workflow["nodes"]) and overlaps(boxes) == [], name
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


def tiny_cases():
    """Vue draws slowly, so it takes most of its turns among the slow tests."""
    names = [name for name in EXAMPLES if name.endswith("_tiny")]
    quick = {"world_tiny", "train_stock_tiny"}
    in_vue = [pytest.param("vue", name, marks=() if name in quick else pytest.mark.slow) for name in names]
    return [*(("classic", name) for name in names), *in_vue]


@pytest.mark.parametrize(("ui", "name"), tiny_cases(), indirect=["ui"])
def test_a_tiny_example_runs_and_its_nodes_grow_without_overlaps(server, ui, name):
    graph = example(name)
    ui.open(workflow_of(name))
    for key, entry in graph.items():
        if brief := {setting: value for setting, value in BRIEF.items() if setting in entry["inputs"]}:
            ui.set(key, **brief)
        if entry["inputs"].get("preview_prompts"):
            ui.set(key, preview_steps=1)
    outputs = run_in_page(server, ui)
    saved = [file for output in outputs.values() for file in output.get("images", []) + output.get("files", [])]
    assert any(file["type"] == "output" for file in saved)
    assert all(len(server.fetch(f"/view?{urlencode(file)}")) > 100 for file in saved)

    for key, output in outputs.items():
        if graph[key]["class_type"].startswith("Framekiln"):
            until_reported(ui, key, output["text"][0].splitlines()[0])
        if graph[key]["inputs"].get("preview_prompts"):
            ui.view(key, "panel").locator("img").first.wait_for()
    assert overlaps(ui.boxes()) == [] and ui.errors == []


def test_the_nodes_say_what_they_leave_out_and_notice_a_deleted_cache(server, ui):
    sizes = {"width": 80, "height": 48, "frames": 1, "steps": 2, "cfg": 1.0, "seed": int(ui.vue)}
    speed = {"tier": "eager", "quantize": "off", "memory": "auto"}
    skipping = {"method": "forecast", "preset": "fast", "budget": 0}
    graph = {key: entry for key, entry in example("train_anima_tiny").items() if key in "123"} | {
        "4": node("FramekilnLoadModelFolder", folder="tiny-hunyuan15"),
        "5": node("FramekilnAccelerate", model=["4", 0], **speed | {"quantize": "int8"}),
        "6": node("FramekilnAccelerate", model=["5", 0], **speed),
        "7": node("FramekilnMagCache", model=["6", 0], **skipping),
        "8": node("FramekilnMagCache", model=["7", 0], **skipping),
        "9": node("EmptyImage", width=90, height=150, batch_size=3, color=0),
        "10": node("FramekilnSampler", model=["8", 0], prompt="red", negative="", start_image=["9", 0], **sizes),
        "11": node("FramekilnDecodeLatent", model=["4", 0], latent=["10", 1]),
        "12": node("PreviewImage", images=["11", 0]),
        "13": node("FramekilnCameraPath", actions="w-24\nl-16,\n", fov=70),
        "14": node("PreviewImage", images=["13", 1]),
    }
    graph["3"]["inputs"]["cache_name"] = cache = f"deleted {ui.vue}"
    ui.open(graph)
    ui.page.evaluate("""() => {
        const own = (window.previewed = []);
        app.api.addEventListener("b_preview_with_metadata", event => own.push(event.detail.nodeId));
    }""")
    ui.set("10", control_after_generate="fixed")
    run_in_page(server, ui)
    until_reported(ui, "6", "replaces an earlier Accelerate node's quantize int8")
    until_reported(ui, "8", "An earlier MagCache node on this model was replaced")
    until_reported(ui, "10", "Only the first of the 3 start pictures was used")
    until_reported(ui, "10", "cut 64% of it off the top and bottom")
    until_reported(ui, "11", "1 image of 80x48")
    until_reported(ui, "13", "The streaming mode leaves out the last 16: add 8 frames")
    assert ui.page.evaluate("previewed") == ["10"] * 3, "one for each step, and the result"

    shutil.rmtree(folder := server.base / "output/framekiln/cache" / cache)
    run_in_page(server, ui)
    until_reported(ui, "3", "latents: 18 encoded")
    assert folder.is_dir() and ui.errors == []


def test_sana_wm_advises_an_input_that_its_node_has(server, ui):
    ui.open(workflow_of("world_tiny"))
    ui.set("FramekilnWorldSampler", refine=True)
    with pytest.raises(Failure):
        run_in_page(server, ui)
    until_reported(ui, "FramekilnWorldSampler", "or turn refine off.")
    assert "--" not in ui.view("FramekilnWorldSampler", "report").inner_text()
    ui.page.keyboard.press("Escape")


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

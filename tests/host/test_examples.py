"""What a release promises and shows: node inputs, help pages and example workflows."""

import json
from pathlib import Path

import pytest
from browser import browser
from comfy_server import PACK, example, list_example_files, with_defaults
from oracles import REPO

pytestmark = pytest.mark.host

EXAMPLES = sorted(file.stem for file in (REPO / "example_workflows/api").glob("*.json"))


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


def test_every_example_opens_in_the_page_and_queues_as_its_api_twin(server):
    list_example_files(server.base)
    every_schema = server.call("/object_info")
    with browser(server) as ui:
        for name in EXAMPLES:
            workflow = json.loads((REPO / "example_workflows" / f"{name}.json").read_bytes())
            assert ui.open(workflow) == [] and any(entry["type"] == "MarkdownNote" for entry in workflow["nodes"])
            queued, twin = ui.prompt(), with_defaults(example(name), every_schema)
            assert queued.keys() == twin.keys(), name
            for key, entry in twin.items():
                assert {setting: queued[key]["inputs"].get(setting) for setting in entry["inputs"]} == entry[
                    "inputs"
                ], name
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

import json
import os
import shutil

import av
import pytest
import tiny_sana
import torch
import websocket
from comfy_server import Failure, example, find, node
from PIL import Image

from framekiln.core.families.opening import open_model
from framekiln.core.families.sana_wm.camera.path import CameraPath
from framekiln.core.families.sana_wm.parts.folders import CONVERTED

from .sana_loading import FOV, PROMPT, walked

pytestmark = pytest.mark.host

LOADER, CAMERA, SAMPLER = "FramekilnLoadModelFolder", "FramekilnCameraPath", "FramekilnWorldSampler"


def tiny(**changes):
    """The example, with new inputs for some kinds of node."""
    graph = example("world_tiny")
    for kind, inputs in changes.items():
        graph[find(graph, kind)]["inputs"] |= inputs
    return graph


def frames_of(server, graph):
    probe = {"probe": node("ProbeSave", value=[find(graph, SAMPLER), 0], name="world")}
    server.run(graph | probe)
    return torch.load(server.base / "output/world.pt", weights_only=True)


def advice_without_flags(server, graph):
    with pytest.raises(Failure) as raised:
        server.run(graph)
    sentence = str(raised.value).splitlines()[0]
    assert " --" not in sentence
    return sentence


@pytest.fixture
def messages(server):
    socket = websocket.create_connection(f"ws://127.0.0.1:{server.port}/ws?clientId=world", 240, http_no_proxy=["*"])
    yield iter(socket.recv, "")
    socket.close()


def test_the_example_runs_twice_and_after_a_cancel(server, messages):
    graph, previews = tiny(), 0
    queued = server.queue(graph, client_id="world")
    for message in messages:
        if isinstance(message, bytes):
            previews += 1
        elif json.loads(message)["type"] in ("execution_success", "execution_error"):
            break
    outputs = server.result(queued)
    (saved,) = outputs[find(graph, "SaveVideo")]["images"]
    with av.open(str(server.base / "output" / saved["subfolder"] / saved["filename"])) as video:
        assert (video.streams[0].frames, video.streams[0].average_rate, previews) == (97, 16, 4)
    assert "streaming, nvlabs dialect" in outputs[find(graph, SAMPLER)]["text"][0]
    assert outputs[find(graph, CAMERA)]["images"]

    changes = {
        CAMERA: {"actions": "lw-24", "fov": FOV},
        SAMPLER: {"prompt": PROMPT, "seed": 3, "width": 96, "height": 64},
    }
    short = tiny(**changes, EmptyImage={"width": 96, "height": 64, "color": 0x3366CC})
    second = frames_of(server, short)
    expected, _ = walked(open_model("tiny-sana-wm"), Image.new("RGB", (96, 64), "#3366cc"), "lw-24")
    torch.testing.assert_close(second, expected, atol=2e-4, rtol=1e-4)

    queued = server.queue(tiny(**{CAMERA: {"actions": "w-4800"}}), client_id="world")
    next(m for m in messages if not isinstance(m, bytes) and queued in m and json.loads(m)["type"] == "execution_start")
    next(message for message in messages if isinstance(message, bytes))
    server.cancel()
    with pytest.raises(Failure, match="interrupted"):
        server.result(queued)
    short[find(short, SAMPLER)]["inputs"]["frames"] = 25  # The same video, but not the host's cached one.
    assert torch.equal(frames_of(server, short), second)


@pytest.mark.parametrize("linked", [False, True])
def test_editing_a_pose_file_reruns_the_node(server, linked):
    file = server.base / "input/path.json"
    graph = {
        "name": node("PrimitiveString", value=file.name),
        "path": node(CAMERA, actions="", fov=70, pose_file=["name", 0] if linked else file.name),
        "plot": node("PreviewImage", images=["path", 1]),
    }
    for count in (30, 40):
        file.write_text(json.dumps(CameraPath.from_actions(f"w-{count - 1}").poses.tolist()))
        assert server.run(graph)["path"]["text"][0].startswith(f"{count} frames")


def test_mistakes_are_sentences(server, tmp_path):
    (outside := tmp_path / "path.json").write_text(json.dumps(CameraPath.from_actions("w-24").poses.tolist()))
    mistakes = [
        (CAMERA, {"pose_file": str(outside)}, "outside the allowed folders"),
        (CAMERA, {"pose_file": os.path.relpath(outside, server.base / "input")}, "outside the allowed folders"),
        (CAMERA, {"actions": "w-24,,a-3"}, "at character 6"),
        (LOADER, {"folder": "tiny-anima"}, "Anima, which takes no camera path"),
    ]
    for kind, inputs, cause in mistakes:
        with pytest.raises(Failure, match=cause):
            server.run(tiny(**{kind: inputs}))
    with pytest.raises(Failure, match="GB as an IMAGE"):
        server.run(tiny(**{CAMERA: {"actions": "w-8000"}, SAMPLER: {"width": 4096, "height": 4096}}))

    (server.base / "models/loras").mkdir(parents=True, exist_ok=True)
    (lora := server.base / "models/loras/for-world.safetensors").touch()
    graph = {
        "model": node(LOADER, folder="tiny-sana-wm"),
        "lora": node("FramekilnApplyLora", model=["model", 0], lora=lora.name, strength=1),
        "show": node("PreviewAny", source=["lora", 1]),
    }
    with pytest.raises(Failure, match="cannot apply LoRAs to SANA-WM"):
        server.run(graph)
    lora.unlink()


def test_the_real_model_s_example_runs_on_a_tiny_release_of_its_name(server, tmp_path):
    graph, models = example("world_sana_wm"), server.base / "models"
    loader = graph[find(graph, LOADER)]["inputs"]
    folder = tiny_sana.streaming_folder(models / "diffusers" / loader["folder"], text_encoder=False)
    Image.new("RGB", (96, 64), "teal").save(server.base / "input" / graph[find(graph, "LoadImage")]["inputs"]["image"])
    graph[find(graph, SAMPLER)]["inputs"] |= {"width": 96, "height": 64, "frames": 25}
    gemma_name, loader["text_encoder"] = loader["text_encoder"], "none"
    assert "without the Gemma-2" in advice_without_flags(server, graph)
    assert (folder / CONVERTED).is_file()

    gemma = tiny_sana.single_files(tmp_path)["text_encoder"]
    (models / "text_encoders").mkdir(exist_ok=True)
    shutil.copy(gemma, models / "text_encoders" / gemma_name)
    loader["text_encoder"] = gemma_name
    assert "in models/text_encoders/gemma2_tokenizer" in advice_without_flags(server, graph)
    shutil.copytree(tmp_path / "gemma2_tokenizer", models / "text_encoders/gemma2_tokenizer")
    assert frames_of(server, graph).shape == (25, 64, 96, 3)


def test_a_refiner_that_is_downloaded_later_is_noticed(server, sana_streaming):
    folder = shutil.copytree(sana_streaming, server.base / "models/diffusers/unfinished")
    shutil.rmtree(late := folder / "refiner_diffusers/transformer")
    changes = {LOADER: {"folder": folder.name}, CAMERA: {"actions": "w-24"}}
    graph = tiny(**changes, **{SAMPLER: {"refine": True, "width": 64, "height": 64}})
    assert "without the SANA-WM refiner" in advice_without_flags(server, graph)
    shutil.copytree(sana_streaming / "refiner_diffusers/transformer", late)
    assert "refiner: 3 steps" in server.run(graph)[find(graph, SAMPLER)]["text"][0]

"""Caption Folder in a real server."""

import pytest
from comfy_server import Failure, node
from PIL import Image

pytestmark = pytest.mark.host

SAID = "A small shape rests on plain ground."


def captioning(folder, **inputs):
    inputs = {"preset": "character", "trigger_word": "ohwx", "existing_captions": "keep"} | inputs
    return {"1": node("ProbeSeeingClip"), "2": node("FramekilnCaption", clip=["1", 0], folder=folder, **inputs)}


def with_picture(folder, name="a.png", colour="red"):
    folder.mkdir(exist_ok=True)
    Image.new("RGB", (64, 64), colour).save(folder / name)
    return folder


def test_a_linked_dataset_waits_for_the_captions_and_new_files_get_theirs(server):
    folder = with_picture(server.base / "datasets" / "to caption")
    graph = captioning("to caption")
    graph["0"] = node("FramekilnDataset", source=["2", 1], resolution=64, frames=1, trigger_word="")
    outputs = server.run(graph)
    assert outputs["2"]["text"][0].startswith("Captioned 1 of 1 file in to caption.") and outputs["0"]["images"]
    assert (folder / "a.txt").read_text() == f"ohwx, {SAID}"

    assert "Captioned 0 of 1" in server.run(graph)["2"]["text"][0]
    with_picture(folder, "b.png", "blue")
    assert "Captioned 1 of 2" in server.run(graph)["2"]["text"][0] and (folder / "b.txt").exists()


def test_nothing_is_written_outside_the_dataset_folders_or_by_an_encoder_that_reads_only_text(server):
    among_runs = with_picture(server.base / "output" / "not a dataset")
    with pytest.raises(Failure, match="outside the allowed folders"):
        server.run(captioning("not a dataset"))
    unseen = with_picture(server.base / "datasets" / "unseen")
    graph = captioning("unseen") | {"1": node("FramekilnTinyStock")}
    graph["2"]["inputs"]["clip"] = ["1", 1]
    with pytest.raises(Failure, match=r"\(clip_l.safetensors\) cannot caption, .* only text: connect a Load CLIP"):
        server.run(graph)
    assert [file.name for folder in (among_runs, unseen) for file in folder.iterdir()] == ["a.png"] * 2

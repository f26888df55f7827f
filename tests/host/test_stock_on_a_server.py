"""Training the host's own MODEL, CLIP and VAE, in whole workflows."""

import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from comfy_server import Failure, example, find, node
from kit import command, saved
from PIL import Image
from safetensors.torch import load_file

from framekiln.core.demo.judge import colour_of, is_ring
from framekiln.core.media.grid import Grid
from framekiln.core.train.run.folder import Run

pytestmark = pytest.mark.host

PHOTOGRAPHS = ["astronaut.png", "chelsea.png", "coffee.png", "rocket.jpg", "camera.png"]
TINY, TRAIN, PROMPT, EMPTY, LATENT, SAMPLER, DECODE, SAVE = example("train_stock_tiny")
LOADED = {"model": [TINY, 0], "clip": [TINY, 1], "vae": [TINY, 2]}


def template(**training):
    graph = example("train_stock_tiny")
    graph[TRAIN]["inputs"] |= training
    return graph


def pictures(server, outputs, saver=SAVE):
    files = [server.base / "output" / entry["subfolder"] / entry["filename"] for entry in outputs[saver]["images"]]
    return [np.asarray(Image.open(file)) for file in files]


def run_of(server, name):
    return Run(server.base / "output/loras" / name)


def same_lora(server, *names):
    first, second = (load_file(run_of(server, name).lora) for name in names)
    return first.keys() == second.keys() and all(torch.equal(first[key], second[key]) for key in first)


@pytest.fixture(scope="module")
def photographs(server):
    import skimage.data

    (folder := server.base / "datasets/my photos [v2] ü猫").mkdir()
    for name in PHOTOGRAPHS:
        shutil.copyfile(Path(skimage.data.data_dir, name), folder / name)
        (folder / name).with_suffix(".txt").write_text(f"a photograph of {Path(name).stem} (1995)")
    return folder


@pytest.mark.slow
def test_the_template_teaches_rings(server):
    graph, seeds = template(), range(32)
    server.comfy_run(graph)
    graph[LATENT]["inputs"]["batch_size"] = 1
    for source in (TINY, TRAIN):
        for seed in seeds:
            name = f"{source} {seed}"
            graph[f"sample {name}"] = node(
                "KSampler", **graph[SAMPLER]["inputs"] | {"model": [source, 0], "seed": seed}
            )
            graph[f"decode {name}"] = node("VAEDecode", samples=[f"sample {name}", 0], vae=[TINY, 2])
            graph[name] = node("SaveImage", images=[f"decode {name}", 0], filename_prefix=f"rings/{source}")
    outputs = server.comfy_run(graph)
    before, after = (
        [pictures(server, outputs, f"{source} {seed}")[0] / 255 for seed in seeds] for source in (TINY, TRAIN)
    )
    rings = [sum(map(is_ring, before)), sum(is_ring(picture) and colour_of(picture) == "blue" for picture in after)]
    print("rings before and after:", rings)
    assert rings[0] <= 0.2 * len(seeds) and rings[1] >= 0.8 * len(seeds)


def test_photographs_to_lora_to_picture_twice_and_after_a_cancel(server, photographs):
    settings = {"folder": photographs.name, "steps": 60, "batch_size": 2, "gradient_checkpointing": True}
    graph = template(run_name="unbroken", **settings)
    first = server.comfy_run(graph)
    assert "latents: 5 encoded" in first[TRAIN]["text"][0] and "self-check: passed" in first[TRAIN]["text"][0]
    assert "unbroken/lora.safetensors" in server.call("/models/loras")

    events = run_of(server, "unbroken").events()
    graph[SAMPLER]["inputs"]["seed"] = 2
    second = server.comfy_run(graph)
    (messages,) = (entry["status"]["messages"] for entry in server.call("/history?max_items=1").values())
    assert TRAIN in dict(messages)["execution_cached"]["nodes"] and run_of(server, "unbroken").events() == events
    assert not np.array_equal(pictures(server, first), pictures(server, second))

    graph, run = template(run_name="broken", **settings), run_of(server, "broken")
    job = server.queue(graph)
    server.until(lambda: run.folder.exists() and any(event["step"] > 3 for event in run.events()))
    server.cancel()
    with pytest.raises(Failure, match="interrupted"):
        server.result(job)
    reached = run.saved_step()
    third = server.comfy_run(graph)
    assert 3 < reached < 60 and f"Continued from step {reached}" in third[TRAIN]["text"][0]
    assert same_lora(server, "broken", "unbroken")
    assert np.array_equal(pictures(server, third), pictures(server, first))


def test_a_change_forks_unless_told_to_continue_and_a_listed_checkpoint_is_forked_from(server):
    def train(**settings):
        graph = template(run_name="changed", preview_prompts="", save_every=1, blocks="0", **settings)
        return server.run({name: graph[name] for name in (TINY, TRAIN)})[TRAIN]["text"][0]

    train(steps=2)
    assert "is kept, so this run is changed-2" in train(steps=1, rank=2)
    assert "Continued from step 2." in train(steps=3, learning_rate=1e-5, on_change="continue")
    with pytest.raises(Failure, match="cannot continue after a change of rank"):
        train(steps=4, rank=3, on_change="continue")
    checkpoint = str(Path("changed/checkpoints/step-000001.safetensors"))
    assert "changed-3 goes on from step 1 of changed" in train(steps=2, fork_from=checkpoint)
    old, new = (
        [event["loss"] for event in run_of(server, name).events() if event["event"] == "step"]
        for name in ("changed", "changed-3")
    )
    assert new == pytest.approx(old[:2], rel=1e-5), "step 2 sees the checkpoint's weights and the same batch"


def test_a_run_is_exported_inspected_and_merged_in_its_own_graph(server):
    graph = template(run_name="shared", steps=2, preview_prompts="", trigger_word="ohwx")
    graph[SAMPLER]["inputs"]["steps"] = 1
    graph |= {
        "export": node("FramekilnExportLora", lora="none", dtype="fp32", trained=[TRAIN, 1], thumbnail=[DECODE, 0]),
        "inspect": node("FramekilnInspectLora", lora=["export", 0]),
        "merge": node("FramekilnMergeLoras", lora_1=["export", 0], strength_1=3, lora_2=["export", 0], strength_2=-2),
        "load": node("LoraLoaderModelOnly", model=[TINY, 0], lora_name=["merge", 0], strength_model=1.0),
    }
    for name, model in {"trained": TRAIN, "merged": "load", "base": TINY}.items():
        graph[f"sample {name}"] = node("KSampler", **graph[SAMPLER]["inputs"] | {"model": [model, 0]})
        graph[name] = node("ProbeSave", value=[f"sample {name}", 0], name=name)
    outputs = server.run(graph)
    trained, merged, base = (
        torch.load(server.base / f"output/{n}.pt")["samples"] for n in ("trained", "merged", "base")
    )
    assert (merged - trained).norm() < 1e-3 * (trained - base).norm()
    assert outputs["export"]["files"] == [{"filename": "shared.safetensors", "subfolder": "loras", "type": "output"}]
    assert "Trigger word: ohwx" in outputs["inspect"]["text"][0] and "image/jpeg" in outputs["inspect"]["text"][0]

    file = Path(outputs["export"]["file"][0])
    export = {"export": node("FramekilnExportLora", lora=str(Path("shared/lora.safetensors")))}
    for _ in range(2):  # The second time, its file is gone.
        result = server.run(export)["export"]
        assert "shared.safetensors is another file" in result["text"][0] and file.is_file()
        file.with_stem("shared-001").unlink()
    for inputs, words in [({"name": "../up"}, "cannot name a file"), ({"lora": "none"}, "takes one LoRA")]:
        with pytest.raises(Failure, match=words):
            server.run({"export": node("FramekilnExportLora", **export["export"]["inputs"] | inputs)})


def test_the_preview_is_the_workflows_picture_and_the_model_samples_as_before(server):
    graph = template(run_name="previewed", steps=5, seed=1)
    graph[LATENT]["inputs"]["batch_size"] = 1
    plain = {key: entry for key, entry in graph.items() if key != TRAIN}
    plain[SAMPLER] = node("KSampler", **graph[SAMPLER]["inputs"] | {"model": [TINY, 0]})
    (before,) = pictures(server, server.run(plain))
    outputs = server.run(graph)
    (trained,) = pictures(server, outputs)
    preview = np.asarray(Image.open(outputs[TRAIN]["previews"][0]))
    assert np.abs(preview.astype(int) - trained).max() <= 1, "Save Image rounds down"
    assert np.abs(before.astype(int) - trained).max() > 10
    plain[PROMPT] = node("CLIPTextEncode", clip=[TINY, 1], text="a blue ring ")  # So that nothing is cached.
    assert np.array_equal(pictures(server, server.run(plain))[0], before)


def chain(run_name, **training):
    """LoRA from Folder, as the nodes that it stands for."""
    settings = {"steps": 4, "rank": 0, "learning_rate": 0.0} | training
    return {
        TINY: node("FramekilnTinyStock"),
        "model": node("FramekilnStockModel", **LOADED),
        "dataset": node(
            "FramekilnDataset", source="framekiln-rings", resolution=0, frames=0, trigger_word="", model=["model", 0]
        ),
        "cache": node("FramekilnBuildCache", model=["model", 0], dataset=["dataset", 0]),
        "train": node("FramekilnTrainLora", model=["model", 0], cache=["cache", 0], run_name=run_name, **settings),
    }


def test_the_full_chain_trains_the_same_lora_as_the_one_node(server):
    graph = chain("chain")
    graph["check"] = node(
        "FramekilnCheckCache", model=["model", 0], cache=["cache", 0], batch=0, text=True, latents=True
    )
    inputs = {"folder": "framekiln-rings", "run_name": "one node", "trigger_word": "", "steps": 4}
    graph[TRAIN] = node("FramekilnLoraFromFolder", **LOADED, **inputs)
    outputs = server.run(graph)
    assert outputs["check"]["images"] and same_lora(server, "chain", "one node")


def test_pairs_masks_a_class_word_and_resolutions_reach_both_ways_of_training(server):
    folder = server.base / "datasets/edits"
    for name, colour in {"a": "red", "b": "lime", "pose/a": "blue", "masks/a": "grey"}.items():
        (folder / name).parent.mkdir(exist_ok=True)
        Image.new("RGB", (64, 64), colour).save(folder / f"{name}.png")
    (folder / "a.txt").write_text("make it red")
    data = {"trigger_word": "sks", "class_word": "ring", "reference_folders": "pose", "resolutions": "32, 64"}
    graph = chain("pairs in a chain")
    graph["dataset"]["inputs"] |= {"source": "edits", **data}
    graph["check"] = node(
        "FramekilnCheckCache", model=["model", 0], cache=["cache", 0], batch=True, text=True, latents=True
    )
    graph[TRAIN] = node("FramekilnLoraFromFolder", **LOADED, **data, folder="edits", run_name="pairs", steps=4)
    outputs = server.run(graph)
    for said in ("Pairs: 2 items", "missing reference: pose/b.*", "ring, make it red", "32x32", "64x64", "Masks weigh"):
        assert said in outputs["dataset"]["text"][0] and said in outputs[TRAIN]["text"][0]
    assert outputs["check"]["passed"] == [True] and same_lora(server, "pairs", "pairs in a chain")

    Image.new("RGB", (64, 64), "yellow").save(folder / "pose/a.png")
    server.run({key: graph[key] for key in (TINY, TRAIN)})
    assert not same_lora(server, "pairs", "pairs-2")


def test_a_clip_skip_encodes_the_captions_again_and_no_picture(server, photographs):
    graph = template(folder=photographs.name, run_name="plain", steps=1, preview_prompts="")
    server.run(graph)
    graph["skip"] = node("CLIPSetLastLayer", clip=[TINY, 1], stop_at_clip_layer=-2)
    graph[TRAIN]["inputs"] |= {"clip": ["skip", 0], "run_name": "skipped"}
    report = server.run(graph)[TRAIN]["text"][0]
    assert "latents: 0 encoded" in report and int(re.search(r"text: (\d+) encoded", report)[1]) >= len(PHOTOGRAPHS)
    assert "it lacks --text-encoder, as a node set the CLIP's last layer" in report


def test_a_runs_config_names_the_loras_under_it_or_says_that_it_cannot(server, capsys):
    base = saved(
        {
            f"diffusion_model.double_blocks.0.img_attn.qkv.{name}.weight": torch.ones(shape)
            for name, shape in {"lora_A": (1, 128), "lora_B": (384, 1)}.items()
        },
        server.base / "models/loras/under.safetensors",
    )
    graph = chain("on top")
    graph["train"]["inputs"]["steps"] = 1
    graph["lora"] = node("LoraLoaderModelOnly", model=[TINY, 0], lora_name=base.name, strength_model=0.01)
    graph["model"]["inputs"]["model"] = ["lora", 0]
    server.run(graph)
    flags = json.loads((run_of(server, "on top").folder / "command.json").read_text())
    assert (flags["model"], flags["lora"], flags["lora_strength"]) == ("tiny-stock", [str(base)], [0.01])

    graph["merge"] = node("ModelMergeSimple", model1=["lora", 0], model2=[TINY, 0], ratio=0.5)
    graph["model"]["inputs"]["model"] = ["merge", 0]
    graph["train"]["inputs"]["run_name"] = "merged"
    server.run(graph)
    refusal = command(capsys, "train", "--run", run_of(server, "merged").folder, status=2)
    assert "lacks --lora, as the MODEL has LoRAs or merged weights, perhaps from ModelMergeSimple" in refusal


def test_cache_from_graph_trains_on_the_conditioning_that_it_is_given(server):
    graph = {key: entry for key, entry in chain("edit").items() if key != "dataset"}
    for name, colour in (("target", 0xFF0000), ("reference", 0x0000FF)):
        graph[f"{name} pixels"] = node("EmptyImage", width=64, height=48, batch_size=1, color=colour)
        graph[name] = node("VAEEncode", pixels=[f"{name} pixels", 0], vae=[TINY, 2])
    graph["text"] = node("CLIPTextEncode", clip=[TINY, 1], text="make it red")
    graph["edit"] = node("ReferenceLatent", conditioning=["text", 0], latent=["reference", 0])
    graph["cache"] = node("FramekilnCacheFromGraph", latents=["target", 0], conditioning=["edit", 0])
    graph["applied"] = node("LoraModelLoader", model=[TINY, 0], lora=["train", 1], strength_model=1.0, bypass=False)
    graph["count"] = node("ProbePatches", model=["applied", 0])
    outputs = server.run(graph)
    assert outputs["count"]["patches"] == [len(load_file(run_of(server, "edit").lora)) // 3]

    graph["cache"]["inputs"]["conditioning"] = ["text", 0]
    graph["train"]["inputs"]["run_name"] = "no reference"
    server.run(graph)
    assert not same_lora(server, "edit", "no reference")

    graph["area"] = node("ConditioningSetTimestepRange", conditioning=["text", 0], start=0.0, end=0.5)
    graph["cache"]["inputs"]["conditioning"] = ["area", 0]
    with pytest.raises(Failure, match="Conditioning 1 holds a timestep range"):
        server.run(graph)


def test_our_own_sampler_names_the_stock_one_for_a_stock_model(server):
    graph = example("sample_anima_tiny")
    graph |= {"tiny": node("FramekilnTinyStock"), "stock": node("FramekilnStockModel")}
    graph["stock"]["inputs"] = {name: ["tiny", slot] for name, (_, slot) in LOADED.items()}
    graph[find(graph, "FramekilnSampler")]["inputs"]["model"] = ["stock", 0]
    with pytest.raises(Failure, match="for ComfyUI's own, use KSampler"):
        server.run(graph)


def test_a_grids_cells_are_what_the_stock_nodes_give_one_at_a_time(server):
    """Compare gets the model that LoRA from Folder gives, finds the run by it, and takes its LoRA off the base."""
    graph = template(run_name="compared", steps=2, save_every=1, learning_rate=0.02, preview_prompts="")
    graph[LATENT]["inputs"]["batch_size"] = 1
    graph[SAMPLER]["inputs"] |= {"steps": 2, "cfg": 2.0, "seed": 5, "sampler_name": "euler", "scheduler": "simple"}
    graph["stock"] = node("FramekilnStockModel", **LOADED | {"model": [TRAIN, 0]})
    asked = {"run_name": "", "prompts": graph[PROMPT]["inputs"]["text"], "strengths": "0.5", "seed": 5}
    graph["compare"] = node("FramekilnCompare", model=["stock", 0], steps=2, cfg=2.0, **asked)
    made = server.run(graph)
    assert "1 by 3 cells" in made["compare"]["text"][0] and "every cell" not in made["compare"]["text"][0]
    (grid,) = pictures(server, made, "compare")
    (boxes,) = Grid("a", [["base model"], ["step 1"], ["step 2", "last"]], [("a", (64, 64))]).boxes

    for step, (left, top, right, bottom) in enumerate(boxes):
        file = str(Path("compared/checkpoints", f"step-{max(step, 1):06}.safetensors"))
        graph["lora"] = node("LoraLoaderModelOnly", model=[TINY, 0], lora_name=file, strength_model=0.5)
        graph[SAMPLER]["inputs"]["model"] = ["lora" if step else TINY, 0]
        assert np.array_equal(grid[top:bottom, left:right], pictures(server, server.run(graph))[0])
    assert len({grid[top:bottom, left:right].tobytes() for left, top, right, bottom in boxes}) == 3

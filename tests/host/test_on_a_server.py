import json
import os
import re
import shutil
from pathlib import Path
from urllib.parse import urlencode

import pytest
import torch
from accelerated import error
from comfy_server import QUIET, Failure, Server, example, find, host_command, node
from kit import CPU, anima_tensors, clips, hunyuan_tensors, in_file_naming, pictures, run_process, saved, with_dit
from oracles import REPO
from PIL import Image
from safetensors.torch import load_file
from stock_files import narrow_anima, random_layout

from framekiln.core.accel import products
from framekiln.core.data.pixels import open_picture
from framekiln.core.families.opening import open_model
from framekiln.core.progress import silent
from framekiln.core.sample.conditions import encode_conditions
from framekiln.core.sample.sampler import sample
from framekiln.core.settings.request import Request
from framekiln.core.train.run.folder import Run
from framekiln.core.weights.naming import WeightSlice

pytestmark = pytest.mark.host

PHOTOGRAPHS = ["astronaut.png", "chelsea.png", "coffee.png", "rocket.jpg", "camera.png"]


def put(server, name, value):
    torch.save(value, server.base / "output" / f"{name}.pt")
    return node("ProbeLoad", name=name)


def take(server, name):
    return torch.load(server.base / "output" / f"{name}.pt", weights_only=True)


def edit(graph, kind, **inputs):
    graph[key := find(graph, kind)]["inputs"].update(inputs)
    return key


def ksampler(model, positive, negative, latent, **more):
    settings = {"seed": 3, "steps": 10, "cfg": 3.0, "sampler_name": "euler", "scheduler": "simple", "denoise": 1.0}
    return node("KSampler", model=model, positive=positive, negative=negative, latent_image=latent, **settings | more)


@pytest.fixture(scope="module")
def anima_files(server):
    """The real layouts: the DiT narrowed, Qwen3 at full size, as the host takes no other."""
    models = server.base / "models"
    narrow_anima(models / "diffusion_models/narrow-anima.safetensors")
    random_layout("qwen3_06b", models / "text_encoders/qwen_3_06b_base.safetensors")
    narrow = {96: 8, 192: 16, 384: 32, 768: 64, 1152: 96}
    random_layout(
        "qwen_image_vae", models / "vae/qwen_image_vae.safetensors", lambda _, s: [narrow.get(n, n) for n in s]
    )
    yield
    server.call("/free", {"unload_models": True, "free_memory": True})
    for file in ("diffusion_models/narrow-anima", "text_encoders/qwen_3_06b_base"):
        (models / f"{file}.safetensors").unlink()


def test_a_bare_host_registers_every_node_and_says_what_to_install(tmp_path, server):
    with Server(tmp_path, hidden=("diffusers", "peft", "accelerate", "triton", "platformdirs")) as bare:
        ours = [{name for name in host.call("/object_info") if name.startswith("Framekiln")} for host in (bare, server)]
        assert (
            ours[0] == ours[1]
            and ours[0] == json.loads(Path(__file__).with_name("node_inputs.json").read_text()).keys()
        )
        with pytest.raises(Failure, match=r'diffusers is not installed: run .* pip install "diffusers>='):
            bare.run(example("sample_anima_tiny"))


def test_start_up_imports_nothing_that_the_host_has_not(tmp_path):
    command = host_command(Path(__file__).parent / "inside/start_up.py")
    printed = run_process(*command, REPO, "--cpu", "--base-directory", tmp_path, cwd=tmp_path, env=os.environ | QUIET)
    assert json.loads(printed) == []


def test_photographs_to_lora_to_picture_twice_and_after_a_cancel(server):
    import skimage.data

    (folder := server.base / "datasets/my photos [v2] ü猫").mkdir()
    for name in PHOTOGRAPHS:
        shutil.copyfile(Path(skimage.data.data_dir, name), folder / name)
        (folder / name).with_suffix(".txt").write_text(f"a photograph of {Path(name).stem}")
    graph, run = example("train_anima_tiny"), Run(server.base / "output/loras/photos")
    edit(graph, "FramekilnDataset", source=folder.name)
    train = edit(graph, "FramekilnTrainLora", run_name="photos", steps=6)
    sampler, cache, save = (find(graph, kind) for kind in ("FramekilnSampler", "FramekilnBuildCache", "SaveImage"))

    def picture(outputs):
        entry = outputs[save]["images"][0]
        return Image.open(server.base / "output" / entry["subfolder"] / entry["filename"])

    first = server.comfy_run(graph)
    assert "latents: 5 encoded" in first[cache]["text"][0] and picture(first).size == (64, 64)
    assert "photos/lora.safetensors" in server.call("/models/loras")
    edit(graph, "FramekilnSampler", seed=5)
    second = server.comfy_run(graph)
    computed = re.search(r"adaptive: computed (\d+) of 30", second[sampler]["text"][0])
    assert int(computed[1]) < 30 and "60 modules matched" in second[sampler]["text"][0]

    graph[train]["inputs"]["steps"] = 10_000
    job = server.queue(graph)
    server.until(lambda: run.events()[-1]["step"] > 8)
    server.cancel()
    with pytest.raises(Failure, match="interrupted"):
        server.result(job)
    graph[train]["inputs"]["steps"] = (reached := run.saved_step()) + 2
    third = server.comfy_run(graph)
    assert reached > 8 and f"Continued from step {reached}" in third[train]["text"][0]
    assert picture(third).tobytes() != picture(second).tobytes()

    (folder / "coffee.txt").write_text("a cup of coffee")
    graph[train]["inputs"]["steps"] = 2
    edited = server.run(graph)
    assert "latents: 0 encoded" in edited[cache]["text"][0] and "text: 1 encoded" in edited[cache]["text"][0]
    assert "this run is photos-2" in edited[train]["text"][0] and run.saved_step() == reached + 2


def test_clips_to_an_image_to_video_lora_that_the_stock_nodes_sample_alike(server):
    clips(server.base / "datasets/clips")
    start, prompt = pictures(server.base / "input/start", 1) / "0.png", 'a red circle "GO" moving left'
    saved(hunyuan_tensors(), server.base / "models/diffusion_models/tiny-hunyuan15.safetensors")
    graph = {key: entry for key, entry in example("train_image_to_video_tiny").items() if key in "1234"}
    edit(graph, "FramekilnDataset", source="clips")
    edit(graph, "FramekilnBuildCache", start_frames=False)
    train = edit(graph, "FramekilnTrainLora", run_name="motion", steps=8)
    server.run(graph)

    model = open_model("tiny-hunyuan15")
    request = Request(prompt, start_image=open_picture(start)).filled(model.defaults)
    for name, condition in zip(("yes", "no"), encode_conditions(model, request, CPU, silent), strict=True):
        start_latent = torch.nn.functional.pad(model.to_raw(condition["start_latent"][None]), (0, 0, 0, 0, 0, 2))
        mask = torch.tensor([0.0, 1, 1]).view(1, 1, 3, 1, 1).expand(1, 1, 3, 4, 4)
        extras = {"pooled_output": None, "concat_latent_image": start_latent, "concat_mask": mask}
        extras |= {"conditioning_byt5small": condition["glyph_states"][None]} if "glyph_states" in condition else {}
        graph[f"{name}0"] = put(server, name, [[condition["states"][None], extras]])
        graph[f"{name}v"] = put(server, f"{name}v", condition["vision_states"][None])
        graph[name] = node("ProbeWithVision", conditioning=[f"{name}0", 0], states=[f"{name}v", 0])
    graph |= {
        "image": node("LoadImage", image="start/0.png"),
        "unet": node("UNETLoader", unet_name="tiny-hunyuan15.safetensors", weight_dtype="default"),
        "shift": node("ModelSamplingSD3", model=["unet", 0], shift=3.0),
        "file": node(
            "LoraLoaderModelOnly", model=["shift", 0], lora_name="motion/lora.safetensors", strength_model=1.0
        ),
        "socket": node("LoraModelLoader", model=["shift", 0], lora=[train, 1], strength_model=1.0, bypass=False),
        "empty": node("EmptyHunyuanVideo15Latent", width=64, height=64, length=9, batch_size=1),
    }
    cases = {"file": "euler", "socket": "dpmpp_2m", "shift": "euler"}
    for source, solver in cases.items():
        sizes = {"width": 0, "height": 0, "frames": 0, "steps": 10, "cfg": 3.0, "seed": 3, "solver": solver}
        graph[f"ours {source}"] = node(
            "FramekilnSampler", model=[train, 0], prompt=prompt, negative="", start_image=["image", 0], **sizes
        )
        graph[f"stock {source}"] = ksampler([source, 0], ["yes", 0], ["no", 0], ["empty", 0], sampler_name=solver)
        for who, slot in (("ours", 1), ("stock", 0)):
            graph[f"save {who} {source}"] = node("ProbeSave", value=[f"{who} {source}", slot], name=f"{who}-{source}")
    server.run(graph)
    gaps = {
        source: (take(server, f"ours-{source}")["samples"] - take(server, f"stock-{source}")["samples"])
        .abs()
        .max()
        .item()
        for source in cases
    }
    assert gaps["file"] < 1e-3 and gaps["socket"] < 1e-3 and gaps["shift"] > 0.05


ONE_STEP = Request("a red circle moving up", seed=3, steps=1, cfg=1)


def save_quantized(server, form, name):
    save = edit(graph := example("quantize_tiny"), "FramekilnSaveQuantized", format=form, name=name)
    return Path(server.run(graph)[save]["file"][0])


def stock_step(server, **nodes):
    """ONE_STEP through KSampler, on the node named `model`."""
    (text,) = encode_conditions(open_model("tiny-hunyuan15"), ONE_STEP, CPU, silent)
    nodes |= {
        "text": put(server, "text", [[text["states"][None], {"pooled_output": None}]]),
        "empty": node("EmptyHunyuanVideo15Latent", width=64, height=64, length=9, batch_size=1),
        "stock": ksampler(["model", 0], ["text", 0], ["text", 0], ["empty", 0], steps=1, cfg=1.0),
        "save": node("ProbeSave", value=["stock", 0], name="stock"),
    }
    server.run(nodes)
    return take(server, "stock")["samples"]


def test_a_name_with_a_slash_stays_in_its_folder_when_it_is_numbered(server):
    files = [save_quantized(server, "int8", name) for name in ("a/b", "a/b.safetensors")]
    folder, stem = server.base / "output/diffusion_models", "a\N{FULLWIDTH SOLIDUS}b"
    assert files == [folder / f"{stem}.safetensors", folder / f"{stem}-001.safetensors"]


@pytest.mark.parametrize("form", ["int8", "fp8"])
def test_a_saved_hunyuan_file_gives_our_output_in_the_stock_loader(server, form):
    model, file = open_model("tiny-hunyuan15"), save_quantized(server, form, f"small-{form}")
    stock = stock_step(server, model=node("UNETLoader", unet_name=file.name, weight_dtype="default"))
    wide = stock_step(server, model=node("ProbeWidenedLoader", unet_name=file.name))
    ours, dense = (sample(each, ONE_STEP, CPU).latent for each in (with_dit("tiny-hunyuan15", file), model))
    assert error(wide, ours) < 1e-4 < error(ours, dense)
    # The host also rounds an int8 layer's inputs to 8 bits, which no two programs do alike: one flipped bit spreads.
    # That is an error of the kind and size of the weights' own rounding.
    assert error(stock, ours) < (3 * error(ours, dense) if form == "int8" else 1e-4)


def test_each_int8_layer_of_a_saved_file_gives_our_product_as_the_host_runs_it(server, monkeypatch):
    file = save_quantized(server, "int8", "by-layer")
    loader = node("UNETLoader", unet_name=file.name, weight_dtype="default")
    stock_step(server, unet=loader, model=node("ProbeInt8Layers", model=["unet", 0], name="layers"))
    monkeypatch.setattr(products, "MIN_ROWS", 1)  # The host rounds short inputs too.
    tensors, layers = load_file(file), take(server, "layers")
    assert layers.keys() == {key.removesuffix(".weight") for key, value in tensors.items() if value.dtype == torch.int8}
    for path, (x, output) in layers.items():
        ours = products.int8_product(x.flatten(0, -2), tensors[f"{path}.weight"], tensors[f"{path}.weight_scale"])
        assert error(output.flatten(0, -2), ours + tensors.get(f"{path}.bias", 0)) < 1e-6, path


@pytest.mark.oracle
def test_single_files_sample_as_the_stock_nodes_do_dense_and_quantized(server, anima_files):
    graph = example("stock_nodes_with_magcache")
    edit(graph, "EmptyLatentImage", width=64, height=48)
    text, negative = (graph[key]["inputs"]["text"] for key in "56")
    graph["5"]["inputs"]["text"] = text = f"{text}, (red:1.4) \\(style\\)"
    stock = edit(graph, "KSampler", model=[find(graph, "UNETLoader"), 0], steps=2)
    files = {"text_encoder": "qwen_3_06b_base.safetensors", "vae": "qwen_image_vae.safetensors"}
    sizes = {"width": 64, "height": 48, "frames": 1, "steps": 2, "cfg": 4.0, "seed": 1}
    graph |= {
        "load": node("FramekilnLoadModel", diffusion_model="narrow-anima.safetensors", **files),
        "ours": node("FramekilnSampler", model=["load", 0], prompt=text, negative=negative, **sizes),
        "decoded": node("VAEDecode", samples=["ours", 1], vae=[find(graph, "VAELoader"), 0]),
    }
    for name, value in {
        "stock": [stock, 0],
        "latent": ["ours", 1],
        "pixels": ["ours", 0],
        "decoded": ["decoded", 0],
    }.items():
        graph[f"save {name}"] = node("ProbeSave", value=value, name=name)
    savers = {form: node("FramekilnSaveQuantized", model=["load", 0], format=form, name="") for form in ("int8", "fp8")}
    written = server.run({"load": graph["load"], **savers})
    for name in ("narrow-anima.safetensors", *(Path(written[form]["file"][0]).name for form in savers)):
        stock_loader = node("UNETLoader", unet_name=name, weight_dtype="default")
        graph["1"] = node("ProbeWidenedLoader", unet_name=name) if "int8" in name else stock_loader
        edit(graph, "FramekilnLoadModel", diffusion_model=name)
        server.run(graph)
        torch.testing.assert_close(
            take(server, "latent")["samples"], take(server, "stock")["samples"], atol=1e-3, rtol=0
        )
        torch.testing.assert_close(take(server, "pixels"), take(server, "decoded"), atol=1e-3, rtol=0)
    for form in savers:
        Path(written[form]["file"][0]).unlink()


def test_an_all_in_one_checkpoint_needs_no_other_file(server):
    tiny, qwen = open_model("tiny-anima"), "text_encoders.qwen3_06b.transformer.model."
    tensors = anima_tensors("model.diffusion_model.") | in_file_naming(tiny, "vae", WeightSlice, "vae.")
    tensors |= in_file_naming(tiny, "text_encoder", WeightSlice, qwen)
    # The host's tokenizers give ids beyond the tiny tables.
    for table in (f"{qwen}embed_tokens.weight", "model.diffusion_model.llm_adapter.embed.weight"):
        tensors[table] = torch.ones(152_000, tensors[table].shape[1], dtype=torch.bfloat16)
    file = saved(tensors, server.base / "models/diffusion_models/all-in-one.safetensors")
    small = {"width": 64, "height": 48, "frames": 1, "steps": 1, "cfg": 1.0, "seed": 1}
    graph = {
        "load": node("FramekilnLoadModel", diffusion_model=file.name, text_encoder="none", vae="none"),
        "ours": node("FramekilnSampler", model=["load", 0], prompt="a fox", negative="", **small),
        "save": node("ProbeSave", value=["ours", 0], name="pixels"),
    }
    server.run(graph)
    assert take(server, "pixels").shape == (1, 48, 64, 3)
    saved(anima_tensors(), file)
    with pytest.raises(Failure, match="was loaded without: choose it as"):
        server.run(graph)
    file.unlink()


@pytest.mark.oracle
def test_the_stock_workflow_with_one_more_node(server, anima_files):
    graph = example("stock_nodes_with_magcache")
    edit(graph, "UNETLoader", unet_name="narrow-anima.safetensors")
    edit(graph, "EmptyLatentImage", width=32, height=32)
    edit(graph, "KSampler", steps=12)
    assert server.run(graph)[find(graph, "SaveImage")]["images"]
    assert "adaptive: computed 7 of 12 steps" in server.log.read_text()


def test_the_queue_after_a_calibration_skips_steps_with_the_same_seed(server):
    shutil.rmtree(server.base / "output/framekiln/profiles", ignore_errors=True)
    graph = example("sample_anima_tiny")
    edit(graph, "FramekilnMagCache", method="forecast")
    sampler = edit(graph, "FramekilnSampler", steps=20, cfg=1.0)
    first, second = (server.run(graph)[sampler]["text"][0] for _ in range(2))
    assert "to calibrate" in first
    assert "forecast: computed 10 of 20" in second


def test_a_node_whose_files_were_deleted_makes_them_again_and_is_otherwise_left_alone(server):
    graph = {key: entry for key, entry in example("train_anima_tiny").items() if key in "123"}
    edit(graph, "FramekilnBuildCache", cache_name="deleted")
    graph["save"] = node("FramekilnSaveQuantized", model=["1", 0], format="int8", name="deleted")
    graph |= {
        "latent": put(server, "latent", {"samples": torch.ones(1, 4, 8, 8)}),
        "text": put(server, "text", [[torch.ones(1, 2, 8), {}]]),
        "pairs": node("FramekilnCacheFromGraph", latents=["latent", 0], conditioning=["text", 0], cache_name="pairs"),
        "show": node("PreviewAny", source=["pairs", 1]),
    }
    first = server.run(graph)
    file, caches = Path(first["save"]["file"][0]), server.base / "output/framekiln/cache"
    assert server.fetch(f"/view?{urlencode(first['save']['files'][0])}") == file.read_bytes()
    assert server.run(graph)["save"]["file"] == [str(file)], "a rerun would write a second file"

    file.unlink()
    for name in ("deleted", "pairs"):
        shutil.rmtree(caches / name)
    again = server.run(graph)
    assert "latents: 18 encoded" in again["3"]["text"][0]
    assert file.is_file() and any((caches / "deleted/latents").iterdir()) and any((caches / "pairs/latents").iterdir())


def test_a_model_of_the_wrong_kind_is_refused_in_a_sentence_by_every_node(server):
    """MagCache's output fits any socket, as only the page checks a MatchType."""
    schemas = {name: schema for name, schema in server.call("/object_info").items() if name.startswith("Framekiln")}
    graph = {key: entry for key, entry in example("train_anima_tiny").items() if key in "123"} | {
        "stock": node("FramekilnTinyStock"),
        "image": node("EmptyImage", width=64, height=64, batch_size=1, color=0),
        "latent": node("EmptyLatentImage", width=64, height=64, batch_size=1),
        "camera": node("FramekilnCameraPath", actions="w-24", fov=70),
    }
    links = {"KILN_DATASET": ["2", 0], "KILN_CACHE": ["3", 0], "CLIP": ["stock", 1], "VAE": ["stock", 2]}
    links |= {"IMAGE": ["image", 0], "LATENT": ["latent", 0], "KILN_CAMERA": ["camera", 0]}
    wrong = {"KILN_MODEL": ["stock", 0], "MODEL": ["1", 0]}
    (lora := server.base / "output/loras/listed.safetensors").parent.mkdir(exist_ok=True)
    lora.touch()
    tried = []
    for name in schemas:
        inputs = server.call(f"/object_info/{name}")[name]["input"]
        kind, _ = (inputs["required"] | inputs.get("optional", {})).get("model", (None, None))
        if kind not in wrong:
            continue
        values = {
            key: links.get(kind) or details.get("default", next(iter(details.get("options", ())), ""))
            for key, (kind, details) in inputs["required"].items()
        }
        graph["wrong"] = node("FramekilnMagCache", model=wrong[kind], method="forecast", preset="fast", budget=0)
        graph["last"] = node(name, **values | {"model": ["wrong", 0]})
        graph["show"] = node("PreviewAny", source=["last", 0])
        with pytest.raises(Failure, match=r"^This node('s model is| takes) .*(connect|use) "):
            server.run(graph)
        tried.append(name)
    lora.unlink()
    assert {"FramekilnSampler", "FramekilnDataset", "FramekilnTrainLora", "FramekilnLoraFromFolder"} <= set(tried)


def test_check_cache_shows_its_sheet(server):
    graph = {key: entry for key, entry in example("train_anima_tiny").items() if key in "123"}
    graph["check"] = node("FramekilnCheckCache", model=["1", 0], cache=["3", 0], latents=True, text=True, batch=False)
    outputs = server.run(graph)
    assert (
        outputs["check"]["passed"] == [True]
        and outputs["check"]["images"]
        and "batch: skipped" in outputs["check"]["text"][0]
    )
    assert outputs["2"]["images"] and "18" in outputs["2"]["text"][0]


def test_a_workflow_cannot_leave_the_hosts_folders(server, tmp_path):
    private, datasets = pictures(tmp_path / "private"), server.base / "datasets"
    sibling = pictures(server.base / "datasets_2")
    (datasets / "link").symlink_to(private)
    (datasets / "out.toml").write_text(f'[[datasets]]\nimage_directory = "{private}"\ncaption_extension = ".txt"')
    for source in (str(private), "../datasets_2", str(sibling), "link", "out.toml"):
        with pytest.raises(Failure, match=r"outside the allowed folders.*extra_model_paths.yaml"):
            server.run({"1": node("FramekilnDataset", source=source, resolution=64, frames=0, trigger_word="")})

    for parent in ("loras", "framekiln/cache"):
        (server.base / "output" / parent).mkdir(parents=True, exist_ok=True)
        (server.base / "output" / parent / "link").symlink_to(private)
    before = sorted(private.iterdir())
    for kind, setting in (("FramekilnBuildCache", "cache_name"), ("FramekilnTrainLora", "run_name")):
        for name in ("../x", str(private), "..", "a\\..\\b", "link"):
            graph = {key: entry for key, entry in example("train_anima_tiny").items() if key in "1234"}
            edit(graph, kind, **{setting: name})
            with pytest.raises(Failure, match=r"cannot name a file|outside the allowed"):
                server.run(graph)
    with pytest.raises(Failure, match="cannot name a file"):
        edit(graph := example("quantize_tiny"), "FramekilnSaveQuantized", name="../x")
        server.run(graph)
    assert sorted(private.iterdir()) == before

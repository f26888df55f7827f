import pytest
import torch
from comfy_server import COMFYUI
from goldens import CPU, Golden, layout_checkpoint, load_parts
from oracles import oracle_json
from safetensors.torch import save_file

from framekiln.core.families.anima.family import Anima
from framekiln.core.families.opening import open_model
from framekiln.core.model import vae
from framekiln.core.model.tokenizers import TokenizerFolder
from framekiln.core.report import Report
from framekiln.core.settings.model import VaeOptions

pytestmark = pytest.mark.oracle


def velocity(model, golden, latent="input.latent", rows=slice(None), weighted=False, reference=False):
    texts = zip(golden["input.qwen_hidden"], golden["input.t5_ids"], strict=True)
    conditions = [{"states": states, "t5_ids": ids} for states, ids in texts]
    if weighted:
        conditions = [c | {"t5_weights": w} for c, w in zip(conditions, golden["input.t5_weights"], strict=True)]
    with model.use(model.family.denoiser_roles, CPU) as loaded:
        denoiser = model.family.denoiser(loaded, Report(), reference=reference)
        context = denoiser.prepare(conditions[rows])
        return denoiser(golden[latent], golden["input.sigma"][rows], context), context


@pytest.mark.parametrize("reference", [False, True])
def test_anima_dit(tmp_path, reference):
    golden = Golden.read("anima_dit")
    model = open_model(golden.write(tmp_path / "dit.safetensors"))
    output, context = velocity(model, golden, reference=reference)
    golden.check(output, "output.velocity")
    if reference:
        golden.check(context.rows, "output.context")
    golden.check(velocity(model, golden, weighted=True, reference=reference)[0], "output.velocity_weighted")
    golden.check(velocity(model, golden, "input.latent_odd", slice(1), reference=reference)[0], "output.velocity_odd")


def test_anima_dit_lora(tmp_path):
    golden = Golden.read("anima_dit_lora")
    base = open_model(golden.write(tmp_path / "dit.safetensors"))
    save_file(golden.under("lora."), tmp_path / "lora.safetensors")
    model = base.with_lora(tmp_path / "lora.safetensors", golden.about["lora"]["strength"])
    assert (model.loras[0].matched, model.loras[0].unused) == (golden.about["lora"]["modules"], ())
    golden.check(velocity(model, golden)[0], "output.velocity")
    golden.check(velocity(model, golden, reference=True)[1].rows, "output.context")
    golden.check(velocity(base, golden)[0], "output.velocity_base")


def test_qwen3_text_from_the_recorded_ids(tmp_path):
    golden = Golden.read("qwen3_text")
    encoder = load_parts(Anima(), golden.write(tmp_path / "qwen.safetensors"), "text_encoder").nets["text_encoder"]
    for n in range(len(golden.about["prompts"])):
        golden.check(encoder(golden[f"output.{n}.qwen_ids"]).last_hidden_state, f"output.{n}.hidden")


@pytest.mark.host
def test_qwen3_text_with_the_hosts_tokenizers(tmp_path):
    golden, family, homes = Golden.read("qwen3_text"), Anima(), (COMFYUI / "comfy/text_encoders",)
    tokenizers = {own: TokenizerFolder((name,), homes).tokenizer for own, name in family.tokenizers.items()}
    loaded = load_parts(family, golden.write(tmp_path / "qwen.safetensors"), "text_encoder", tokenizers=tokenizers)
    for n, prompt in enumerate(golden.about["prompts"]):
        text = family.encode_text(loaded, prompt, weighted=True)
        golden.check(text["states"][None], f"output.{n}.hidden")
        golden.check(text["t5_weights"][None], f"output.{n}.t5_weights")
        assert [text["t5_ids"].tolist()] == golden[f"output.{n}.t5_ids"].tolist()
    caption = "miku (vocaloid), ratio (4:3)"
    assert family.encode_text(loaded, caption)["t5_ids"].tolist() == tokenizers["t5_tokenizer"].encode(caption)


def test_qwen_image_vae(tmp_path):
    golden = Golden.read("qwen_image_vae")
    model = open_model("tiny-anima", {"vae": golden.write(tmp_path / "vae.safetensors")})
    with model.use(["vae"], CPU) as loaded:
        latent = vae.encode(model, loaded, golden["input.pixels"], VaeOptions())
        pixels = vae.decode(model, loaded, golden["input.latent"], VaeOptions())
    golden.check(latent, "output.latent")
    golden.check(model.to_raw(latent), "output.latent_raw")
    golden.check(pixels.permute(3, 0, 1, 2)[None] * 2 - 1, "output.pixels")


@pytest.mark.parametrize(
    ("name", "roles"), [("anima_dit", ["dit", "adapter"]), ("qwen3_06b", ["text_encoder"]), ("qwen_image_vae", ["vae"])]
)
def test_anima_layouts_map_with_nothing_left_over(name, roles):
    layout = oracle_json(f"layouts/{name}.json")
    for prefix in layout["prefixes"]:
        nets = [Anima().parts[role].from_file(layout_checkpoint(name, prefix)).skeleton for role in roles]
        parameters = [parameter for net in nets for parameter in net.parameters()]
        assert all(parameter.device == torch.device("meta") for parameter in parameters)
        assert len(parameters) == layout["tensor_count"]
        assert sum(parameter.numel() for parameter in parameters) == layout["parameter_count"]

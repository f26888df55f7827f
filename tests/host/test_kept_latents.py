"""The remedy that a sampler names when decoding fails, followed on a real host."""

import re
import shutil

import pytest
import torch
from comfy_server import Failure, node
from safetensors.torch import load_file, save_file

from framekiln.core.families.opening import ASSETS

pytestmark = pytest.mark.host


def test_a_kept_latent_loads_with_the_stock_node_and_decodes_to_the_same_picture(server):
    broken = shutil.copytree(ASSETS / "tiny-anima", server.base / "models/diffusers/broken-vae")
    file = next((broken / "vae").glob("*.safetensors"))
    weights = {key: value.clone() for key, value in load_file(file).items()}
    weights["decoder.norm_out.gamma"].fill_(6e4)  # Overflows in fp16 only.
    save_file(weights, file)

    def run(model, last):
        graph = {"model": node("FramekilnLoadModelFolder", folder=model, precision="auto")} | last
        server.run(graph | {"save": node("ProbeSave", value=["last", 0], name="kept")})
        return torch.load(server.base / "output/kept.pt", weights_only=True)

    request = {"prompt": "a red circle", "negative": "", "seed": 5, "steps": 2, "cfg": 1.0}
    sampler = node("FramekilnSampler", model=["model", 0], width=64, height=64, frames=1, **request)
    try:
        expected = run("tiny-anima", {"last": sampler})
        sampler["inputs"]["vae_precision"] = "fp16"
        with pytest.raises(Failure, match=r"VAE gave NaN.*latent is kept in .*Load Latent") as raised:
            run(broken.name, {"last": sampler})
    finally:
        shutil.rmtree(broken)
    name = re.search(r"framekiln-seed-5-\d+\.latent", str(raised.value))[0]
    assert name in server.call("/object_info/LoadLatent")["LoadLatent"]["input"]["required"]["latent"][0]
    decode = node("FramekilnDecodeLatent", model=["model", 0], latent=["file", 0])
    torch.testing.assert_close(run("tiny-anima", {"file": node("LoadLatent", latent=name), "last": decode}), expected)

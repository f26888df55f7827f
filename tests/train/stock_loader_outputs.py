"""Runs in the host's environment: `FOLDER DIT...` writes each adapter's output beside it, through the stock loader.

A `.stack` file lists adapters and their strengths, in JSON.
"""

import json
import sys
from pathlib import Path

import torch
from comfy.cli_args import args
from safetensors.torch import load_file, save_file


@torch.inference_mode()
def main(folder, *dits):
    args.cpu = True
    import comfy.sd

    for dit in dits:
        weights, given = load_file(dit), load_file(folder / f"{dit.stem}.inputs")
        latent, time = given["latent"], torch.tensor([0.5])
        if dit.stem == "anima":
            weights = {key: value for key, value in weights.items() if not key.startswith("llm_adapter.")}
            # The host knows Anima by this key. Its text adapter runs only if it is given token ids.
            weights["llm_adapter.blocks.0.cross_attn.q_proj.weight"] = torch.zeros(1024, 1024)
        else:
            latent, time = torch.cat([latent, torch.zeros(1, 33, *latent.shape[2:])], dim=1), time * 1000
        base = comfy.sd.load_diffusion_model_state_dict(weights, {"dtype": torch.float32})
        stacks = {file: [(file, 1.0)] for file in folder.glob(f"{dit.stem}-*.safetensors")}
        stacks |= {file: json.loads(file.read_text()) for file in folder.glob(f"{dit.stem}-*.stack")}
        for file, stack in stacks.items():
            model = base
            for adapter, strength in stack:
                model, _ = comfy.sd.load_lora_for_models(model, None, load_file(adapter), strength, 0.0)
            velocity = model.patch_model(torch.device("cpu")).diffusion_model(latent, time, given["text"])
            model.unpatch_model()
            output = {"velocity": velocity.contiguous(), "patched": torch.tensor(len(model.patches))}
            save_file(output, file.with_suffix(".output"))


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))

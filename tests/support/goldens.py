"""The golden files: tiny random weights with a third party's inputs and outputs."""

from dataclasses import dataclass

import torch
from oracles import ORACLES, oracle_json
from safetensors.torch import load_file, save_file

from framekiln.core.model.base import Loaded
from framekiln.core.weights.checkpoint import Checkpoint
from framekiln.core.weights.header import Stored

CPU = torch.device("cpu")
_DATA = ("input.", "output.", "lora")


@dataclass
class Golden:
    about: dict
    tensors: dict

    @classmethod
    def read(cls, name):
        return cls(oracle_json(f"golden/{name}.json"), load_file(ORACLES / "golden" / f"{name}.safetensors"))

    def __getitem__(self, key):
        return self.tensors[key]

    def weights(self):
        weights = {key: value for key, value in self.tensors.items() if not key.startswith((*_DATA, "kron_"))}
        return weights | {
            key: torch.kron(self[f"kron_a.{key}"], self[f"kron_b.{key}"]) for key in self.about["kron_weights"]
        }

    def write(self, path, prefix=""):
        save_file({prefix + key: value for key, value in self.weights().items()}, path)
        return path

    def under(self, prefix):
        return {key.removeprefix(prefix): value for key, value in self.tensors.items() if key.startswith(prefix)}

    def check(self, ours, key):
        torch.testing.assert_close(ours, self[key], atol=self.about["suggested_atol"], rtol=0)


def load_parts(family, path, *roles, tokenizers=None):
    file = Checkpoint.open(path)
    nets = {role: family.parts[role].from_file(file).load(torch.float32, CPU) for role in roles}
    return Loaded(nets, CPU, torch.float32, tokenizers or {})


def layout_checkpoint(name, prefix=""):
    """A full-size file's table of contents, with no file behind it."""
    keys = oracle_json(f"layouts/{name}.json")["keys"]
    path = ORACLES / "layouts" / name
    return Checkpoint(
        path, {prefix + key: (Stored(path, torch.bfloat16, tuple(shape), 0, 0),) for key, shape in keys.items()}
    )

"""What the tiny models' training scripts share."""

import json
import math
import time
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from torch import Tensor, nn
from transformers import PreTrainedTokenizerFast


def to_tensor(frames: np.ndarray) -> Tensor:
    """uint8 [..., height, width, 3] to -1..1 with the channels second."""
    return torch.from_numpy(np.array(frames)).movedim(-1, 1).float() / 127.5 - 1


def tokenizer(corpus: Iterable[str], specials: Sequence[str], end: str | None = None) -> Any:
    """Byte-level BPE, so that any text has ids. `end` closes every text, as T5's does."""
    core = Tokenizer(models.BPE())
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=640, special_tokens=list(specials), initial_alphabet=alphabet, show_progress=False
    )
    core.train_from_iterator(corpus, trainer)
    if end:
        core.post_processor = processors.TemplateProcessing(f"$A {end}", special_tokens=[(end, specials.index(end))])
    return PreTrainedTokenizerFast(tokenizer_object=core)


class Float32Muon(torch.optim.Muon):
    """Torch's Muon orthogonalises in bfloat16, which is many times slower on a CPU that has to emulate it."""

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        (group,) = self.param_groups
        a, b, c = group["ns_coefficients"]
        for matrix in group["params"]:
            if matrix.grad is None:
                continue
            average = self.state[matrix].setdefault("average", torch.zeros_like(matrix))
            average.lerp_(matrix.grad, 1 - group["momentum"])
            tall = len(matrix) > matrix.shape[1]
            update = matrix.grad.lerp(average, group["momentum"])
            update = (update.T if tall else update) / (update.norm() + group["eps"])
            for _ in range(group["ns_steps"]):
                gram = update @ update.T
                update = torch.addmm(update, torch.addmm(gram, gram, gram, beta=b, alpha=c), update, beta=a)
            matrix.mul_(1 - group["lr"] * group["weight_decay"])
            matrix.sub_(update.T if tall else update, alpha=0.2 * group["lr"] * max(matrix.shape) ** 0.5)


def fit(
    name: str, net: nn.Module, loss_of: Callable[[], Tensor], steps: int, rate: float, muon: Any = torch.optim.Muon
) -> None:
    """Muon on the hidden matrices and AdamW on the rest, with warm-up and a cosine decay."""
    trained = {key: p for key, p in net.named_parameters() if p.requires_grad}
    hidden = [p for key, p in trained.items() if "block" in key and key.endswith("weight") and p.ndim > 1]
    rest = [p for p in trained.values() if not any(p is h for h in hidden)]
    matrices = [p.data.view(len(p), -1) for p in hidden]  # Muon takes matrices only; these share the kernels' memory.
    optimizers = [
        torch.optim.AdamW(rest, rate, (0.9, 0.98), weight_decay=0, fused=True),
        muon(matrices, rate, weight_decay=0.01, adjust_lr_fn="match_rms_adamw"),
    ]
    started, recent = time.monotonic(), []
    for step in range(steps):
        loss = loss_of()
        loss.backward()
        nn.utils.clip_grad_norm_(trained.values(), 1.0)
        for matrix, p in zip(matrices, hidden, strict=True):
            matrix.grad = None if p.grad is None else p.grad.reshape(matrix.shape)
        for optimizer in optimizers:
            optimizer.param_groups[0]["lr"] = rate * min(1, (step + 1) / 50) * math.cos(step / steps * math.pi / 2) ** 2
            optimizer.step()
        net.zero_grad()
        recent.append(loss.item())
        if step in (20, steps - 1) or step % 250 == 249:
            print(
                f"{name} {step + 1}/{steps} loss {np.mean(recent):.4f} {time.monotonic() - started:.0f} s", flush=True
            )
            recent = []


def flow_batch(clean: Tensor, mean: float = 0.8, spread: float = 1.4) -> tuple[Tensor, Tensor, Tensor]:
    """Noisy latents, their noise levels and the velocity to predict. Leans to high noise, where layout is decided."""
    sigma = torch.sigmoid(torch.randn(len(clean)) * spread + mean)
    noise = torch.randn_like(clean)
    return torch.lerp(clean, noise, sigma.view(-1, *[1] * (clean.ndim - 1))), sigma, noise - clean


def save(folder: Path, net: Any, factors: dict[str, tuple[Tensor, Tensor]] | None = None) -> None:
    """One component of a diffusers folder, in fp16. `factors` replace the weights that they multiply out to."""
    folder.mkdir(parents=True, exist_ok=True)
    tensors = dict(net.state_dict())
    for key, (a, b) in (factors or {}).items():
        del tensors[key]
        tensors[f"kron_a.{key}"], tensors[f"kron_b.{key}"] = a, b
    from_diffusers = hasattr(net, "save_config")
    name = "diffusion_pytorch_model.safetensors" if from_diffusers else "model.safetensors"
    save_file({key: value.half().contiguous() for key, value in tensors.items()}, folder / name)
    if from_diffusers:
        net.save_config(folder)
    else:
        net.config.save_pretrained(folder)


def save_index(folder: Path, pipeline: str, defaults: dict[str, Any]) -> None:
    (folder / "model_index.json").write_text(json.dumps({"_class_name": pipeline}, indent=1) + "\n")
    (folder / "framekiln.json").write_text(json.dumps({"format": 1, "defaults": defaults}, indent=1) + "\n")

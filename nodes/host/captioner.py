"""Asking a CLIP about pictures, through the host's own tokenize, generate and decode.

An image model's tokenizer wraps a prompt in that model's conditioning template: Mage's and Boogu's tell the encoder to
plan an edit, and Boogu's opens no turn for an answer. So each family is addressed in its own plain chat format.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import dropwhile
from typing import Any

import comfy.model_management
import comfy.utils
import torch
from PIL import Image

from ...core.curate.answers import Answer
from ...core.errors import KilnError, is_out_of_memory
from ...core.settings.caption import CaptionSettings
from ...core.weights.header import read_header
from .display import to_tensor
from .stock.identity import files_of

Tokens = Any
"""Rows of (id or picture, weight). Most tokenizers put them in a dict, under the encoder's name."""

_REMEDY = "connect a Load CLIP with Qwen3-VL, Qwen3.5, Gemma 3 or Gemma 4, of type stable_diffusion"
_REPETITION_PENALTY = 1.05
_GEMMA3_SLOT = 262144
_GEMMA3_SIDE = 896


def _qwen(clip: Any, frames: list[Image.Image], instruction: str) -> Tokens:
    """A prompt that opens a turn itself gets no template. The empty thought makes the model answer at once."""
    slots = "<|vision_start|><|image_pad|><|vision_end|>" * len(frames)
    prompt = f"<|im_start|>user\n{slots}{instruction}<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n"
    return clip.tokenize(prompt, image=to_tensor(frames))


def _gemma3(clip: Any, frames: list[Image.Image], instruction: str) -> Tokens:
    """The host fills only the first slot, and pads on the left although its generation has no mask."""
    # Squeezed as Gemma 3 was trained, since the host would crop the sides off.
    pictures = [to_tensor([frame.resize((_GEMMA3_SIDE, _GEMMA3_SIDE), Image.Resampling.BICUBIC)]) for frame in frames]
    slots = "\n\n<start_of_image><image_soft_token><end_of_image>\n\n" * len(frames)
    # The host takes the first token for a start token and drops it. That is what the line break is for.
    tokens = clip.tokenize(f"\n<start_of_turn>user\n{slots}{instruction}<end_of_turn>\n<start_of_turn>model\n")
    row = _row(tokens)
    row[:] = dropwhile(lambda token: token[0] == 0, row)
    places = [place for place, token in enumerate(row) if token[0] == _GEMMA3_SLOT]
    for place, picture in zip(places, pictures, strict=False):
        row[place] = ({"type": "image", "data": picture}, 1.0)
    return tokens


def _gemma4(clip: Any, frames: list[Image.Image], instruction: str) -> Tokens:
    """The host keeps one frame for each second of a video, and so all of them at 1 fps."""
    media = {"video": to_tensor(frames), "fps": 1} if len(frames) > 1 else {"image": to_tensor(frames)}
    return clip.tokenize(instruction, skip_template=False, thinking=False, **media)


@dataclass(frozen=True)
class _Family:
    title: str
    tower: str
    """The part that sees, as the network and its file name it."""
    tokenize: Callable[[Any, list[Image.Image], str], Tokens]


_FAMILIES = {
    "Qwen3VL": _Family("Qwen3-VL", "visual", _qwen),
    "Qwen35": _Family("Qwen3.5", "visual", _qwen),
    "Gemma3_12B": _Family("Gemma 3", "vision_model", _gemma3),
    "Gemma3_4B_Vision": _Family("Gemma 3", "vision_model", _gemma3),
    "Gemma4Base": _Family("Gemma 4", "vision_model", _gemma4),
}
"""By the name of the host's class, so that a host without one of them loses only that one."""
_BLIND = {
    "Qwen25_7BVLI": ("Qwen2.5-VL", "ComfyUI does not show it the picture when it writes"),
    "Qwen3VL8B_JoyImage": ("Qwen3-VL of type joyimage", "ComfyUI shows it only part of the picture's features"),
    "MiniMaxQwen3VL": ("MiniMax H3's Qwen3-VL", "it lacks the last layers, which write text"),
}


class HostCaptioner:
    """A Captioner. Making one refuses an encoder that would not see the picture."""

    def __init__(self, clip: Any) -> None:
        if clip is None:
            raise KilnError(f"The checkpoint holds no text encoder to caption with: {_REMEDY}.")
        self._clip, self._files = clip, files_of(clip.patcher)
        networks = [part.transformer for part in clip.cond_stage_model.modules() if hasattr(part, "process_tokens")]
        self._network = networks[0] if networks else clip.cond_stage_model
        classes = [kind.__name__ for kind in type(self._network).__mro__]
        if blind := next((_BLIND[name] for name in classes if name in _BLIND), None):
            raise self._refusal(*blind)
        if not (family := next((_FAMILIES[name] for name in classes if name in _FAMILIES), None)):
            known = hasattr(self._network, "preprocess_embed")
            why = "Framekiln does not know how to show it a picture" if known else "as it is loaded, it reads only text"
            raise self._refusal(classes[0].rstrip("_"), why)
        self._family = family
        self.name = self._named(family.title)
        self._check_weights()

    def answer(
        self, frames: list[Image.Image], instruction: str, settings: CaptionSettings, checkpoint: Callable[[], None]
    ) -> Answer:
        tokens = self._tokens(frames, instruction)
        with _instead_of_the_bar(checkpoint), self._within_memory():
            ids = self._clip.generate(
                tokens,
                do_sample=settings.temperature > 0,
                max_length=settings.max_tokens,
                temperature=settings.temperature,
                repetition_penalty=_REPETITION_PENALTY,
                seed=settings.seed,
            )
        ended = bool(ids) and ids[-1] in self._network.model.config.stop_tokens
        return Answer(self._clip.decode(ids[:-1] if ended else ids), cut=not ended)

    @contextmanager
    def _within_memory(self) -> Iterator[None]:
        try:
            yield
        except (MemoryError, RuntimeError) as error:
            if not is_out_of_memory(error):
                raise
            remedy = "lower picture_size or clip_frames, or load a smaller encoder"
            raise KilnError(f"{self.name} ran out of memory while it wrote a caption: {remedy}.") from error

    def _tokens(self, frames: list[Image.Image], instruction: str) -> Tokens:
        tokens = self._family.tokenize(self._clip, frames, instruction)
        if len(_pictures(tokens)) != len(frames):
            raise KilnError(
                f"{self.name} would not be shown every picture: take any chat markup out of the instruction, "
                f"or {_REMEDY}."
            )
        return tokens

    def _check_weights(self) -> None:
        """The host loads a file that lacks a part with only a line in its log, and leaves that part unset."""
        keys = self._keys_in_files()
        sees = any(key.startswith(f"{self._family.tower}.") for key in keys) if keys else self._tells_red_from_blue()
        if not sees:
            raise self._incomplete("see")
        if keys and self._network.model.config.lm_head and "lm_head.weight" not in keys:
            raise self._incomplete("write")

    def _keys_in_files(self) -> set[str]:
        """Empty if the loader names no files, or they are of another format, such as GGUF."""
        try:
            return {key.removeprefix("model.") for file in self._files for key in read_header(file)[0]}
        except KilnError:
            return set()

    def _tells_red_from_blue(self) -> bool:
        device, seen = self._clip.patcher.load_device, []
        for colour in ("red", "blue"):
            tokens = self._tokens([Image.new("RGB", (64, 64), colour)], "")
            self._clip.load_model(tokens)
            with comfy.model_management.cuda_device_context(device):
                seen.append(self._network.preprocess_embed(_pictures(tokens)[0], device)[0])
        return bool(torch.stack(seen).isfinite().all()) and not torch.equal(*seen)

    def _named(self, title: str) -> str:
        return f"{title} ({self._files[0].name})" if self._files else title

    def _refusal(self, title: str, why: str) -> KilnError:
        return KilnError(f"{self._named(title)} cannot caption, because {why}: {_REMEDY}.")

    def _incomplete(self, ability: str) -> KilnError:
        return KilnError(
            f"{self.name} lacks the weights with which it would {ability}: load the model's complete file."
        )


def _row(tokens: Tokens) -> list[tuple[Any, ...]]:
    return (next(iter(tokens.values())) if isinstance(tokens, dict) else tokens)[0]


def _pictures(tokens: Tokens) -> list[dict[str, Any]]:
    return [token[0] for token in _row(tokens) if isinstance(token[0], dict)]


@contextmanager
def _instead_of_the_bar(checkpoint: Callable[[], None]) -> Iterator[None]:
    """Generation's bar of tokens would take over the node's. Each bar keeps the hook that it began with."""
    hook = comfy.utils.PROGRESS_BAR_HOOK
    comfy.utils.set_progress_bar_global_hook(lambda *_, **__: checkpoint())
    try:
        yield
    finally:
        comfy.utils.set_progress_bar_global_hook(hook)

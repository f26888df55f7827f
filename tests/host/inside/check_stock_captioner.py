"""Captioning through the host's real encoders."""

from functools import cache

import pytest
import seeing
import torch
from PIL import Image
from safetensors.torch import save_file

# isort: split
import comfy.sd
import comfy.utils
import folder_paths
from pack.core.curate.answers import Answer, cleaned
from pack.core.errors import KilnError
from pack.core.settings.caption import CaptionSettings
from pack.nodes.caption import Caption
from pack.nodes.host.captioner import HostCaptioner

BRIEF = CaptionSettings(max_tokens=16, temperature=0)
QWEN = "<|im_start|>user\n<|vision_start|>@<|vision_end|>Say it.<|im_end|>\n<|im_start|>assistant\n"
GEMMA3 = "<start_of_turn>user\n\n\n<start_of_image>@<end_of_image>\n\nSay it.<end_of_turn>\n<start_of_turn>model\n"
GEMMA4 = "<bos><|turn>user\nSay it.\n\n<|image>@<image|>\n\n<turn|>\n<|turn>model\n"
SEEING = {
    ("QWEN3VL_4B", "STABLE_DIFFUSION"): QWEN,
    ("QWEN3VL_4B", "KREA2"): QWEN,
    ("QWEN3VL_4B", "MAGE"): QWEN,
    ("QWEN3VL_8B", "BOOGU"): QWEN,
    ("QWEN3VL_8B", "IDEOGRAM4"): QWEN,
    ("QWEN35_08B", "STABLE_DIFFUSION"): QWEN,
    ("GEMMA_3_12B", "STABLE_DIFFUSION"): f"<s>{GEMMA3}",
    ("GEMMA_3_12B", "LTXV"): f"<s>{GEMMA3}",
    ("GEMMA_3_4B_VISION", "STABLE_DIFFUSION"): f"<s>{GEMMA3}",
    ("GEMMA_4_E2B", "STABLE_DIFFUSION"): GEMMA4,
    ("GEMMA_4_12B", "STABLE_DIFFUSION"): GEMMA4,
}

encoder = cache(seeing.encoder)


@pytest.fixture(autouse=True)
def as_in_a_node():
    with torch.inference_mode():
        yield


@cache
def saying(sentence):
    return seeing.probe_nodes.ProbeSeeingClip().load(sentence)[0]


def flat(*colours, size=(96, 64)):
    return [Image.new("RGB", size, colour) for colour in colours]


def ask(clip, frames, settings=BRIEF, checkpoint=lambda: None):
    return HostCaptioner(clip).answer(frames, "Say it.", settings, checkpoint)


class Enough(Exception):
    pass


def taken_in(captioner, clip, frames):
    """What the language model's first layer is given."""

    def stop(_, args, named):
        raise Enough(args[0] if args else named["x"])

    layer = seeing.network(clip).model.layers[0]
    with layer.register_forward_pre_hook(stop, with_kwargs=True), pytest.raises(Enough) as stopped:
        captioner.answer(frames, "Say it.", BRIEF, lambda: None)
    return stopped.value.args[0][0]


@pytest.mark.parametrize("loaded", {model: (model, kind) for model, kind in SEEING}.values(), ids="-as-".join)
def test_the_picture_and_each_frame_change_the_language_models_input(loaded):
    clip = encoder(*loaded)
    captioner = HostCaptioner(clip)
    for colours in (["red"], ["red", "green", "blue"]):
        before, places = taken_in(captioner, clip, flat(*colours)), []
        assert before.isfinite().all() and torch.equal(before, taken_in(captioner, clip, flat(*colours)))
        for number in range(len(colours)):
            after = taken_in(captioner, clip, flat(*colours[:number], "yellow", *colours[number + 1 :]))
            places.append((before != after).any(-1).nonzero().flatten().tolist())
        in_turn = [place for frame in places for place in frame]
        assert all(places) and in_turn == sorted(set(in_turn)), "each frame has places of its own, in order"


@pytest.mark.parametrize("loaded", SEEING, ids="-as-".join)
def test_the_instruction_comes_in_the_plain_chat_format_and_is_answered(loaded, monkeypatch):
    clip, asked = encoder(*loaded), []
    generate = clip.generate
    monkeypatch.setattr(clip, "generate", lambda tokens, **more: asked.append(tokens) or generate(tokens, **more))
    assert ask(clip, flat("red")).text
    (row,) = next(iter(asked[0].values())) if isinstance(asked[0], dict) else asked[0]
    words = getattr(clip.tokenizer, getattr(clip.tokenizer, "clip", ""), clip.tokenizer).inv_vocab
    prompt = "".join("@" if isinstance(token, dict) else words[token] for token, _ in row)
    assert prompt.translate(str.maketrans("ĠĊ▁", " \n ")).startswith(SEEING[loaded])


def test_gemma_3_sees_the_sides_of_a_wide_picture():
    clip = encoder("GEMMA_3_12B", "LTXV")
    plain, marked = flat("red", "red", size=(256, 64))
    marked.paste("blue", (0, 0, 16, 64))
    assert not torch.equal(*(taken_in(HostCaptioner(clip), clip, [picture]) for picture in (plain, marked)))


def test_the_seed_and_the_temperature_choose_the_wording():
    clip = encoder("QWEN35_08B", "STABLE_DIFFUSION")
    answers = [ask(clip, flat("red"), CaptionSettings(max_tokens=16, temperature=1, seed=seed)) for seed in (1, 1, 2)]
    assert answers[0] == answers[1] != answers[2]


def test_an_answer_is_cut_only_if_the_encoder_had_not_ended_it():
    fifteen = "One two three! four five six seven eight nine ten red green blue."
    assert ask(saying(fifteen), flat("red")) == Answer(fifteen, cut=False)
    longer = ask(saying(fifteen.replace("blue", "blue pink grey")), flat("red"))
    assert longer.cut and cleaned(longer) == "One two three!"


def test_reasoning_is_still_marked_after_decoding():
    assert cleaned(ask(saying("<think>Perhaps blue</think>A fox."), flat("red"))) == "A fox."


def test_the_bar_counts_files_and_a_cancel_within_an_answer_puts_the_hosts_hook_back(tmp_path, monkeypatch):
    shown, clip = [], saying("A fox.")
    monkeypatch.setattr(comfy.utils, "PROGRESS_BAR_HOOK", hook := lambda *step, **_: shown.append(step[:2]))
    monkeypatch.setattr(comfy.utils, "PROGRESS_THROTTLE_MIN_INTERVAL", 0)
    monkeypatch.setattr(folder_paths, "input_directory", str(tmp_path))
    monkeypatch.setattr(folder_paths, "output_directory", str(tmp_path / "output"))
    (tmp_path / "pets").mkdir()
    for name in "abc":
        flat("red")[0].save(tmp_path / "pets" / f"{name}.png")
    Caption.execute(clip, "pets")
    assert (tmp_path / "pets" / "c.txt").read_text() == "A fox."
    assert shown[-4:] == [(0, 3), (1, 3), (2, 3), (3, 3)]

    def cancel():
        raise Enough

    with pytest.raises(Enough):
        ask(clip, flat("red"), checkpoint=cancel)
    assert comfy.utils.PROGRESS_BAR_HOOK is hook


def test_running_out_of_memory_names_this_nodes_own_inputs():
    clip = saying("A fox.")
    greedy = (
        seeing.network(clip).model.layers[0].register_forward_pre_hook(lambda *_: torch.empty(2**60, dtype=torch.uint8))
    )
    with greedy, pytest.raises(KilnError, match=r"Qwen3-VL ran out of memory .* lower picture_size or clip_frames"):
        ask(clip, flat("red"))


@pytest.mark.parametrize(
    ("model", "kind", "said"),
    [
        ("QWEN25_7B", "QWEN_IMAGE", "Qwen2.5-VL cannot caption, because ComfyUI does not show it the picture"),
        ("QWEN3VL_8B", "JOYIMAGE", "Qwen3-VL of type joyimage cannot caption"),
        ("QWEN3VL_4B", "FLUX2", "Qwen3_4B cannot caption, because as it is loaded, it reads only text"),
        ("GEMMA_3_4B", "LUMINA2", "Gemma3_4B cannot caption, because as it is loaded, it reads only text"),
        *[("QWEN3VL_32B", "MINIMAX", "MiniMax H3's Qwen3-VL cannot caption")] * hasattr(comfy.sd.CLIPType, "MINIMAX"),
    ],
)
def test_an_encoder_that_would_not_see_or_cannot_write_is_refused_by_name(model, kind, said):
    with pytest.raises(KilnError, match=f"{said}.*: connect a Load CLIP with Qwen3-VL"):
        HostCaptioner(seeing.encoder(model, kind))


@pytest.mark.parametrize(
    ("loaded", "left_out", "ability"),
    [
        (("GEMMA_3_12B", "LTXV"), ("vision_model.", "multi_modal_projector."), "see"),
        (("QWEN3VL_8B", "BOOGU"), "visual.", "see"),
        (("QWEN3VL_8B", "BOOGU"), "model.lm_head.", "write"),
    ],
)
def test_a_file_that_lacks_a_part_is_refused(tmp_path, loaded, left_out, ability):
    clip, file = encoder(*loaded).clone(), tmp_path / "slim.safetensors"
    clip.patcher.cached_patcher_init = (comfy.sd.load_clip_model_patcher, ([str(file)],))
    keys = list(seeing.network(clip).state_dict())
    save_file({key: torch.zeros(1) for key in keys}, file)
    assert HostCaptioner(clip).name.endswith("(slim.safetensors)")
    save_file({key: torch.zeros(1) for key in keys if not key.startswith(left_out)}, file)
    with pytest.raises(KilnError, match=rf"\(slim.safetensors\) lacks the weights with which it would {ability}"):
        HostCaptioner(clip)


@pytest.mark.parametrize("unset", [0, float("nan")])
def test_missing_vision_weights_are_noticed_where_the_loader_names_no_file(unset):
    clip = seeing.encoder("GEMMA_3_12B")
    for weight in seeing.network(clip).vision_model.parameters():
        weight.data.fill_(unset)
    with pytest.raises(KilnError, match="Gemma 3 lacks the weights with which it would see"):
        HostCaptioner(clip)


def test_an_instruction_that_leaves_no_place_for_the_picture_is_refused():
    with pytest.raises(KilnError, match="would not be shown every picture"):
        HostCaptioner(encoder("GEMMA_4_E2B", "STABLE_DIFFUSION")).answer(flat("red"), "<|turn>", BRIEF, lambda: None)

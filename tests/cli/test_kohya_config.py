"""--config with a training TOML of sd-scripts or musubi-tuner."""

import json
from pathlib import Path

import pytest
import torch
from kit import command, pictures

from framekiln.core.cli.flags import given
from framekiln.core.cli.main import parser
from framekiln.core.settings.train import TrainSettings
from framekiln.core.train.objective import draw_levels
from framekiln.core.train.run.folder import Run

FROM_A_GUI = """
bucket_no_upscale = true
bucket_reso_steps = 32
cache_latents = true
caption_extension = ".txt"
clip_skip = 2
dynamo_backend = "no"
enable_bucket = true
epoch = 2
huber_c = 0.1
huggingface_token = "hf_secret"
learning_rate = 0.0004
loss_type = "l2"
lr_scheduler = "cosine"
lr_scheduler_args = []
lr_warmup_steps = 0.5
max_train_epochs = 2
max_train_steps = 1600
min_snr_gamma = 5
netwrok_dropout = 0.1
network_alpha = 1
network_args = ["rank_dropout=0.1", "loraplus_lr_ratio=16"]
network_dim = 2
network_module = "networks.lora_anima"
noise_offset = 0
optimizer_args = ["weight_decay=0.1", "betas=(0.9, 0.99)"]
optimizer_type = "AdamW"
output_dir = "out"
output_name = "ring"
pretrained_model_name_or_path = 'D:\\models\\anima.safetensors'
qwen3 = 'D:\\models\\qwen.safetensors'
reg_data_dir = "kit/reg"
resolution = "64,32"
sample_every_n_epochs = 2
sample_prompts = "kit/prompts.txt"
save_every_n_epochs = 1
text_encoder_lr = 5e-5
train_batch_size = 2
train_data_dir = 'D:\\training\\img'
unet_lr = 0.001
"""
ANIMA = "network_module = 'networks.lora_anima'\n"
MUSUBI = "dit = 'dit.safetensors'\n"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tmp_path


def read(text, *flags):
    Path("k.toml").write_text(text)
    model = [] if "--comfyui" in flags else ["--model", "m"]
    args = parser().parse_args(["train", "data", *model, "--run", "run", "--config", "k.toml", *flags])
    return args, args.flags.complete(args)


def test_a_guis_file_trains_and_its_run_goes_on_without_it(folder, capsys, monkeypatch):
    pictures(folder / "kit/img/2_ring", 1)
    pictures(folder / "kit/reg/1_shape", 1)
    (folder / "kit/prompts.txt").write_text("#off\n\na ring --s 1 --w 32 --h 32\n")
    (folder / "kit/k.toml").write_text(FROM_A_GUI)
    flags = ["--config", "kit/k.toml", "--model", "tiny-anima"]
    items = command(capsys, "dataset", *flags)["items"]
    assert [(item["repeats"], item["regularisation"], item["bucket"]) for item in items] == [
        (2, False, [32, 32]),
        (2, True, [32, 32]),
    ]
    result = command(capsys, "train", *flags, "--blocks", 0, "--cache-dir", "c")
    run = Run(folder / "out/ring")
    expected = {"steps": 4, "warmup_steps": 2, "save_every": 2, "preview_every": 4, "schedule": "cosine", "rank": 2}
    expected |= {"alpha": 1, "learning_rate": 0.001, "weight_decay": 0.1, "optimizer_args": "betas=(0.9,0.99)"}
    expected |= {"timestep_sampling": "sigmoid", "preview_prompts": ["a ring --s 1 --w 32 --h 32"]}
    assert expected.items() <= run.recorded()["settings"].items() and run.checkpoints() == [2, 4]

    unused = result["unused_keys"]
    assert unused.keys() == {
        *("cache_latents", "clip_skip", "dynamo_backend", "epoch", "huber_c", "huggingface_token", "learning_rate"),
        *("loss_type", "lr_scheduler_args", "max_train_steps", "min_snr_gamma", "netwrok_dropout", "noise_offset"),
        *("network_args rank_dropout", "network_args loraplus_lr_ratio", "qwen3", "text_encoder_lr"),
    }
    assert "Not used: min_snr_gamma (the loss is a plain squared error)." in result["notes"]
    assert "is network_dropout meant" in unused["netwrok_dropout"]
    assert "hf_secret" not in json.dumps(result) + (run.folder / "command.json").read_text()

    (folder / "kit/k.toml").unlink()
    monkeypatch.chdir("out")
    assert "Continued from step 4." in command(capsys, "train", "--run", "ring", "--steps", 5)["notes"]


def test_a_dataset_config_wins_over_the_training_file_and_is_found_from_anywhere(folder, capsys, monkeypatch):
    pictures(folder / "own/a", 1)
    (config := folder / "x/y/z/w/data.toml").parent.mkdir(parents=True)
    config.write_text("[general]\nresolution = 32\n[[datasets]]\n[[datasets.subsets]]\nimage_dir = 'own/a'")
    lines = [f"dataset_config = '{config}'", "resolution = 64", "caption_prefix = 'mine,'", "max_train_steps = 1"]
    Path("k.toml").write_text("\n".join(lines))
    command(capsys, "train", "--config", "k", "--model", "tiny-anima", "--blocks", 0, "--run", "run")
    monkeypatch.chdir("x")
    (item,) = command(capsys, "dataset", "--config", "../run")["items"]
    assert item["bucket"] == [32, 32] and item["caption"].startswith("mine,")


@pytest.mark.parametrize(
    ("text", "expected", "unused"),
    [
        (
            MUSUBI,
            {"rank": 4, "alpha": 1, "learning_rate": 2e-6, "steps": 1600, "timestep_sampling": "sigma"},
            [],
        ),
        (
            "[model]\nnetwork_dim = '8'\n[b]\nlr_scheduler = 'cosine_with_restarts'\nlr_warmup_steps = 10.0",
            {"rank": 8, "schedule_cycles": 1, "warmup_steps": 10, "timestep_sampling": None},
            [],
        ),
        (
            "optimizer_type = 'prodigyopt.Prodigy'\nlearning_rate = 1\noptimizer_args = ['safeguard_warmup=True']",
            {"weight_decay": 0, "optimizer_args": "use_bias_correction=False safeguard_warmup=True"},
            [],
        ),
        (
            "optimizer_type = 'AdamWScheduleFree'\nlr_scheduler = 'cosine'\nlr_warmup_steps = 9",
            {"optimizer": "schedulefree", "schedule": None, "warmup_steps": None},
            ["lr_scheduler", "lr_warmup_steps"],
        ),
        (
            "optimizer_type = 'Lion'\nlearning_rate = 1e-5\noptimizer_args = ['use_triton=True']",
            {"optimizer": "adamw", "learning_rate": None, "optimizer_args": None},
            ["optimizer_type", "optimizer_args", "learning_rate"],
        ),
        (
            "optimizer_type = 'adafactor'\nlearning_rate = 8e-4\n"
            "optimizer_args = ['relative_step=False', 'scale_parameter=False']",
            {"optimizer": "adamw", "learning_rate": 8e-4},
            ["optimizer_type", "optimizer_args"],
        ),
        (
            "network_module = 'lycoris.kohya'\nnetwork_args = ['algo=lokr', 'factor=8', 'conv_dim=4']",
            {"adapter": "lokr", "lokr_factor": 8},
            ["network_args conv_dim"],
        ),
        ("network_module = 'lycoris.kohya'\nnetwork_args = ['dora_wd=True']", {"adapter": "dora"}, []),
        ("network_module = 'networks.oft'", {"adapter": "lora"}, ["network_module"]),
        ("save_every_n_steps = 100\nsave_last_n_steps = 250", {"save_every": 100, "keep_last": 3}, []),
        (
            ANIMA + "discrete_flow_shift = 3\nmax_timestep = 500",
            {"max_timestep": None},
            ["discrete_flow_shift", "max_timestep"],
        ),
        (
            "network_module = 'networks.lora_flux'\nmodel_prediction_type = 'raw'\nweighting_scheme = 'cosmap'",
            {"timestep_sampling": "sigma", "timestep_shift": 3, "loss_weighting": None},
            ["weighting_scheme", "model_prediction_type"],
        ),
        (MUSUBI + "timestep_sampling = 'qwen_shift'", {"timestep_sampling": None}, ["timestep_sampling"]),
        (
            MUSUBI + "timestep_sampling = 'shift'\nmin_timestep = 875\npreserve_distribution_shape = true",
            {"timestep_shift": 1, "cut_below": 875, "min_timestep": None},
            [],
        ),
        (
            MUSUBI + "task = 'i2v-14B'\nfp8_base = true\ntrigger_word = 'sks'",
            {"task": "image-to-video", "quantize": "fp8_storage", "trigger_word": "sks"},
            [],
        ),
    ],
)
def test_a_key_keeps_its_meaning_or_is_named(text, expected, unused):
    args, reading = read(text)
    assert {name: getattr(args, name) for name in expected} == expected and list(reading.unused) == unused


def test_flags_win_over_keys():
    text = "max_train_epochs = 9\nlr_warmup_steps = 0.1\nsave_every_n_epochs = 2\nflip_aug = true"
    args, _ = read(text, "--steps", "5", "--warmup-steps", "0", "--save-every", "7", "--no-flip")
    assert (args.epochs, args.warmup_ratio, args.save_every_epochs, args.flip) == (None, None, None, False)


def test_the_files_of_a_stock_model_with_two_experts():
    lines = ["network_module = 'networks.lora_wan'", "dit = 'low'", "dit_high_noise = 'high'", "t5 = 'umt5'"]
    args, reading = read("\n".join([*lines, "timestep_boundary = 0.9", "blocks_to_swap = 20"]), "--comfyui", "c")
    assert (args.model, args.low_noise_model, args.text_encoder) == ("high", Path("low"), [Path("umt5")])
    assert (args.expert_boundary, list(reading.unused)) == (900, ["blocks_to_swap"])


def shifted(levels, shift):
    return shift * levels / (1 + (shift - 1) * levels)


@pytest.mark.parametrize(
    ("text", "theirs"),
    [
        (
            MUSUBI + "discrete_flow_shift = 3\nmin_timestep = 100\nmax_timestep = 400",
            lambda uniform, normal: shifted(1 - (0.1 + 0.3 * uniform), 3),
        ),
        (
            MUSUBI + "weighting_scheme = 'logit_normal'\nlogit_mean = 0.8\nlogit_std = 0.5\ndiscrete_flow_shift = 2",
            lambda uniform, normal: shifted(1 - (0.8 + 0.5 * normal).sigmoid(), 2),
        ),
        (
            "network_module = 'networks.lora_sd3'\nweighting_scheme = 'logit_normal'\nlogit_mean = 0.8\n"
            "training_shift = 2\nmax_timestep = 800",
            lambda uniform, normal: 0.8 * shifted((0.8 + normal).sigmoid(), 2),
        ),
        (
            "network_module = 'networks.lora_lumina'\nsigmoid_scale = 1.3",
            lambda uniform, normal: shifted((1.3 * normal).sigmoid(), 6),
        ),
    ],
    ids=["musubi's limits", "musubi's logit_normal", "sd3", "lumina"],
)
def test_noise_levels_are_distributed_as_the_trainer_draws_them(text, theirs):
    count = 40_000
    shares = (torch.arange(count) + 0.5) / count
    settings = TrainSettings(**given(read(text)[0], TrainSettings))
    ours = draw_levels(count, settings, torch.Generator().manual_seed(0))
    deciles = torch.arange(1, 10) / 10
    expected = theirs(shares, torch.special.ndtri(shares)).quantile(deciles)
    assert (ours.quantile(deciles) - expected).abs().max() < 0.01


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("p.toml", "[prompt]\nwidth = 64\nguidance_scale = 2\n[[prompt.subset]]\nprompt = 'a'\nnegative_prompt = 'b'"),
        ("p.json", '[{"prompt": "a", "width": 64, "negative_prompt": "b", "guidance_scale": 2}]'),
    ],
)
def test_prompts_as_tables(name, text):
    Path(name).write_text(text)
    args, reading = read(f"sample_prompts = '{name}'")
    assert args.preview_prompts == ["a --w 64 --n b"] and list(reading.unused) == ["sample_prompts guidance_scale"]


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("k.toml", "network_dim = 0.5", "k.toml has network_dim = 0.5: make it a whole number"),
        ("k.toml", "network_args = ['algo']", "make it a list such as"),
        ("k.toml", 'dit = "D:\\models\\x"', "write / in paths"),
        ("k.toml", "network_module = 'networks.lora_flux'", "add --comfyui"),
        ("k.toml", "network_dim = 4\nnetwork_train_text_encoder_only = true", "text encoders are not trained"),
        ("k.toml", "[[datasets]]\nimage_directory = 'x'", "give it as SOURCE"),
        ("k.json", '{"LoRA_type": "Standard", "network_dim": 8}', "kohya_ss's page"),
    ],
)
def test_a_mistake_is_named(capsys, name, text, message):
    Path(name).write_text(text)
    assert message in command(capsys, "train", "--config", name, status=2)

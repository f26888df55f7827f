"""What ComfyUI's memory flags mean for our own families."""

from typing import Any

from comfy.cli_args import args

_GB = 2**30
_SWITCHES: dict[str, tuple[dict[str, bool], str]] = {
    "--disable-pinned-memory": ({"pins": False}, "no RAM is pinned"),
    "--disable-async-offload": ({"overlaps": False}, "offload's copies do not overlap with the arithmetic"),
    "--disable-smart-memory": ({"keeps": False}, "each network leaves the GPU after its use"),
    "--lowvram": ({"offloads_text": True}, "the text encoder waits in RAM, and visits the GPU a layer at a time"),
    "--novram": (
        {"offloads_text": True, "offloads_all": True, "keeps": False},
        "every block waits in RAM, and each network leaves the GPU after its use",
    ),
    "--cpu-vae": ({"vae_on_cpu": True}, "the VAE runs on the CPU"),
    "--fast-disk": ({"prefers_disk": True}, "a network that leaves the GPU is read from disk again"),
    "--high-ram": ({"prefers_swap": True}, "no network is dropped for want of RAM"),
    "--highvram": ({}, "networks stay on the GPU, but only while they fit"),
    "--gpu-only": ({}, "networks stay on the GPU, but only while they fit, and results go to RAM"),
}
_RESERVES = ("--reserve-vram", "--vram-headroom")
_NOT_OBEYED = {
    "the precision of Load Model decides": (
        *("--force-fp32", "--force-fp16", "--fp64-unet", "--fp32-unet", "--bf16-unet", "--fp16-unet"),
        *("--fp32-text-enc", "--bf16-text-enc", "--fp16-text-enc"),
    ),
    "the quantization of Accelerate decides": (
        *("--fp8_e4m3fn-unet", "--fp8_e5m2-unet", "--fp8_e8m0fnu-unet"),
        *("--fp8_e4m3fn-text-enc", "--fp8_e5m2-text-enc"),
    ),
    "the node's vae_precision decides": ("--fp32-vae", "--bf16-vae", "--fp16-vae"),
    "the attention of Accelerate decides": (
        *("--use-split-cross-attention", "--use-quad-cross-attention"),
        *("--use-sage-attention", "--use-flash-attention"),
    ),
    "results are fp32": ("--fp16-intermediates",),
}


def _given(flag: str) -> Any:
    return getattr(args, flag.removeprefix("--").replace("-", "_"), None)


def from_flags() -> dict[str, Any]:
    """As fields of a `Host`."""
    fields: dict[str, Any] = {}
    obeyed = {}
    for flag, (changes, meaning) in _SWITCHES.items():
        if _given(flag):
            fields |= changes
            obeyed[flag] = meaning
    reserves = {flag: size for flag in _RESERVES if (size := _given(flag) or 0) > 0}
    obeyed |= {flag: f"{size:g} GB more are left free" for flag, size in reserves.items()}
    not_obeyed = {flag: f"as {why}" for why, flags in _NOT_OBEYED.items() for flag in flags if _given(flag)}
    return fields | {"reserved": int(sum(reserves.values()) * _GB), "obeyed": obeyed, "not_obeyed": not_obeyed}

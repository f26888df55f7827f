"""The keys that describe the adapter."""

from ...data.sources import schema
from ...errors import KilnError
from .keys import Keys, arguments
from .scripts import SD_SCRIPTS, Script

_DEFAULT_RANK, _DEFAULT_ALPHA = 4, 1
_ADAPTERS = {"lora": "lora", "locon": "lora", "loha": "loha", "lokr": "lokr"}
_PLAIN = "a plain LoRA is trained"
_CHOSEN = "choose what is trained with --layers and --blocks"
_BY_PART_OF_NAME = {
    "conv_": "only linear layers are adapted",
    "dropout": "the adapter has no dropout",
    "loraplus": "LoRA+ is not offered, so both factors learn at one rate",
    "lr": "all layers learn at one rate",
    "dim": "all layers have one rank",
    "alphas": "all layers have one alpha",
    "pattern": _CHOSEN,
    "block": _CHOSEN,
    "preset": _CHOSEN,
    "train_": _CHOSEN,
}
"""Why an entry of network_args has no effect."""


def translate(keys: Keys, script: Script) -> None:
    if keys.switch("dim_from_weights") and keys.flags["start_from"]:
        keys.drop("dim_from_weights takes its place", "network_dim")
    else:
        keys.move("network_dim", "rank", _DEFAULT_RANK)
    keys.move("network_alpha", "alpha", _DEFAULT_ALPHA)
    _adapter(keys)
    if keys.switch("network_train_text_encoder_only"):
        raise KilnError(
            f"{keys.file} has network_train_text_encoder_only, but text encoders are not trained here: "
            "remove it to train the diffusion model."
        )
    frozen = keys.switch("network_train_unet_only") or keys.left.get("cache_text_encoder_outputs") is True
    if script.trainer == SD_SCRIPTS and not frozen:
        keys.notes.append(
            "Without network_train_unet_only, sd-scripts also trains the text encoder. Framekiln never does."
        )


def _adapter(keys: Keys) -> None:
    module = keys.take("network_module", schema.text, "")
    given = keys.take("network_args", arguments, {})
    name = module.rpartition(".")[2]
    if module.startswith("lycoris"):
        name = given.pop("algo", "lora").lower()
        if name not in _ADAPTERS:
            keys.unused["network_args algo"] = f"{name[:40]} is not offered, so {_PLAIN}"
    elif not module:
        keys.notes.append(f"The file names no network_module, and {_PLAIN}.")
    elif name == "lora_fa" or not (name.startswith("lora") or name in _ADAPTERS):
        keys.unused["network_module"] = f"{name[:40]} is not offered, so {_PLAIN}"
    adapter = _ADAPTERS.get(name, "lora")
    if adapter == "lora" and given.get("dora_wd", "").lower() == "true":
        del given["dora_wd"]
        adapter = "dora"
    if adapter == "lokr" and (factor := given.get("factor", "")).removeprefix("-").isdecimal():
        del given["factor"]
        keys.flags["lokr_factor"] = 0 if factor.startswith("-") else factor
    keys.flags["adapter"] = adapter
    for argument in given:
        reasons = (reason for part, reason in _BY_PART_OF_NAME.items() if part in argument)
        keys.unused[f"network_args {argument[:60]}"] = next(reasons, "Framekiln's adapters have no such option")

"""How trainers name a LoRA's tensors: which module each belongs to, and what it is there."""

import re
from collections import defaultdict
from collections.abc import Container, Iterable, Iterator
from dataclasses import dataclass, field

from .factors import kind_of

TEXT_ENCODER = "lora_te_"
"""What the flat names of a text encoder's modules start with."""

_DENOISER = re.compile(r"^(lora_unet_|(base_model\.model\.)?((model\.)?diffusion_model\.|transformer\.|net\.)?)")
_WRAPPER = re.compile(r"(lora|lycoris|unet|transformer|diffusion|base|model|text_model|net|dit|pipe|module)?_")
_TEXT_WRAPPER = re.compile(r"(te1?|text_encoder(_1)?)_(?!\d)")
TRAINING_WRAPPERS = re.compile(r"_(orig_mod|(checkpoint|fsdp)_wrapped_module)_")

_ENDINGS = {
    "down": r"(?:\.lora[._]|_lora\.|\.lora_linear_layer\.)down",
    "up": r"(?:\.lora[._]|_lora\.|\.lora_linear_layer\.)up",
    "A": r"\.lora_A",
    "B": r"\.lora_B",
    **{name: rf"\.{name}" for name in ("lokr_w1", "lokr_w2")},
    **{f"{w}_{half}": rf"\.{w}_{half}" for w in ("lokr_w1", "lokr_w2", "hada_w1", "hada_w2") for half in "ab"},
    "alpha": r"\.alpha",
    "dora_scale": r"\.dora_scale",
    "magnitude": r"\.(?:lora_magnitude_vector|magnitude)",
    "diff_b": r"\.(?:diff_b|b_norm|bias\.diff)",
    "diff": r"\.(?:(?:weight\.|scale\.)?diff|w_norm)",
}
_SLOTS = "|".join(f"(?P<{slot}>{ending})" for slot, ending in _ENDINGS.items())
# PEFT puts the adapter's name, mostly "default", after the tensor's.
_KEY = re.compile(rf"(?P<module>.+?)(?:{_SLOTS})(?:\.(?P<adapter>[\w-]+))??(?P<bias>\.bias)?(?:\.weight)?")
_FACTOR_OF = {"A": "down", "B": "up"}
_DIFFS = ("diff", "diff_b")
_EXTRAS = ("alpha", "dora_scale", "magnitude")
_BOOKKEEPING = re.compile(r"(.*\.)?(model_sampling\..*|_extra_state|num_batches_tracked)")


def flat(name: str) -> str:
    """A module's name without its wrapper's prefix, and with underscores for dots, as kohya's trainers write it."""
    return _DENOISER.sub("", name).replace(".", "_")


def readings(name: str) -> Iterator[str]:
    """The flat names that a file's module may stand for, with one more wrapper taken off each time."""
    yield flat(name)
    rest = TRAINING_WRAPPERS.sub("", name.replace(".", "_"))
    part = ""
    yield rest
    while match := (text := _TEXT_WRAPPER.match(rest)) or _WRAPPER.match(rest):
        rest = rest[match.end() :]
        part = TEXT_ENCODER if text else part
        yield part + rest


@dataclass
class Module:
    """The tensors that make one change to one module."""

    name: str
    """As the file spells it."""
    target: str
    """The flat name: the model's, if it has such a module."""
    keys: dict[str, str] = field(default_factory=dict)
    """By what each tensor is: a factor's name, or one of the extras."""

    @property
    def factors(self) -> dict[str, str]:
        return {slot: key for slot, key in self.keys.items() if slot not in _EXTRAS}

    @property
    def kind(self) -> str | None:
        """None if a factor is missing, or they are of several kinds."""
        return "diff" if self.keys.keys() & _DIFFS else kind_of(self.factors)

    @property
    def example(self) -> str:
        return min((self.factors or self.keys).values())


@dataclass
class Contents:
    """Every tensor of a file is in a module or in one of the two lists."""

    modules: list[Module] = field(default_factory=list)
    adapters: set[str] = field(default_factory=set)
    """The names that PEFT gave them."""
    inert: list[str] = field(default_factory=list)
    """They change no weight in any loader."""
    unknown: list[str] = field(default_factory=list)


def sort_keys(keys: Iterable[str], known: Container[str]) -> Contents:
    """`known` holds the flat names of the model's modules."""
    contents = Contents()
    modules: dict[tuple[str, str, str], Module] = {}
    for key in keys:
        match = _KEY.fullmatch(key)
        slot = match and next(slot for slot in _ENDINGS if match[slot])
        if not match or not slot or match["bias"]:
            (contents.inert if _BOOKKEEPING.fullmatch(key) else contents.unknown).append(key)
            continue
        name = match["module"]
        adapter = match["adapter"] or ""
        contents.adapters |= {adapter} - {""}
        # Some files hold a module twice, spelt for two loaders.
        spelling = slot if slot in _DIFFS else "peft" if slot in _FACTOR_OF else "extra" if slot in _EXTRAS else "kohya"
        if (name, adapter, spelling) not in modules:
            target = next((reading for reading in readings(name) if reading in known), flat(name))
            modules[name, adapter, spelling] = Module(name, target)
        module = modules[name, adapter, spelling]
        if module.keys.setdefault(_FACTOR_OF.get(slot, slot), key) != key:
            contents.unknown.append(key)
    contents.modules = [module for module in modules.values() if module.factors]
    _share_extras([module for module in modules.values() if not module.factors], contents)
    return contents


def _share_extras(extras: Iterable[Module], contents: Contents) -> None:
    """An alpha or magnitude goes to the factors of the same name, or else to those for the same module."""
    by_target: dict[str, list[Module]] = defaultdict(list)
    for module in contents.modules:
        if module.kind != "diff":
            by_target[module.target].append(module)
    for extra in extras:
        owners = by_target[extra.target]
        owners = [module for module in owners if module.name == extra.name] or owners
        # Where kohya's spelling stands beside PEFT's, the alpha is kohya's.
        owners = [module for module in owners if ".lora_A" not in module.example] or owners
        for module in owners:
            module.keys = extra.keys | module.keys
        if not owners and extra.keys.keys() == {"alpha"}:
            contents.inert.append(extra.example)
        elif not owners:
            contents.modules.append(extra)

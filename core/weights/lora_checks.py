"""Whether a LoRA is whole and of a known kind, and whether its model was as deep as this one."""

import hashlib
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

import torch

from ..errors import KilnError
from .checkpoint import Checkpoint
from .header import Stored
from .lora_keys import Contents, Module

BLOCKS = "framekiln.blocks"
"""In a LoRA's metadata: how many blocks the model had that it was trained on."""
_BUNDLED_EMBEDDING = "bundle_emb."
HASHES = ("sshs_model_hash", "modelspec.hash_sha256")
_IN_A_BLOCK = re.compile(r"^((?:.*?_)??(?:blocks|layers))_(\d{1,4})_")


def fails_its_hash(file: Checkpoint) -> bool:
    """True if it carries a SHA-256 and none matches. They cover the tensors, so a header may have been edited."""
    carried = (str(file.metadata.get(key)).lower().removeprefix("0x") for key in HASHES)
    claims = tuple(claim for claim in carried if re.fullmatch(r"[0-9a-f]{8,64}", claim))
    return bool(claims) and not any(_sha256(order).startswith(claims) for order in _orders(file))


def _orders(file: Checkpoint) -> Iterator[list[Stored]]:
    """A hash is made before saving, and not every trainer then writes the tensors in the order that it hashed."""
    by_name = [part for _, parts in sorted(file.tensors.items()) for part in parts]
    yield sorted(by_name, key=lambda part: part.offset)
    yield sorted(by_name, key=lambda part: -part.dtype.itemsize)  # As the safetensors library lays them out.
    yield by_name


def _sha256(tensors: Iterable[Stored]) -> str:
    digest = hashlib.sha256()
    for tensor in tensors:
        digest.update(Stored(tensor.path, torch.uint8, (tensor.nbytes,), tensor.offset, tensor.nbytes).read().numpy())
    return digest.hexdigest()


def blocks_among(names: Iterable[str]) -> dict[str, set[int]]:
    """The numbers of the blocks that these flat names lie in, by the name of their stack."""
    stacks: dict[str, set[int]] = defaultdict(set)
    for name in names:
        if match := _IN_A_BLOCK.match(name):
            stacks[match[1]].add(int(match[2]))
    return dict(stacks)


def in_first_block(name: str) -> str:
    """The flat name of the same module in block 0."""
    return _IN_A_BLOCK.sub(r"\1_0_", name, count=1)


def records_depth(file: Checkpoint, blocks: int | None) -> bool:
    """Whether the file says that it was trained on so many blocks. Raises if it gives another number."""
    recorded = str(file.metadata.get(BLOCKS))
    if blocks is None or not re.fullmatch(r"[0-9]{1,4}", recorded):
        return False
    if int(recorded) != blocks:
        raise other_depth(file, f"was trained on a model of {int(recorded)} blocks", blocks)
    return True


def other_depth(file: Checkpoint, evidence: str, blocks: int) -> KilnError:
    return KilnError(
        f"{file.path} {evidence}, and this model has {blocks}, so it would change the wrong ones: "
        "choose a LoRA for a model of this depth."
    )


def unknown_kind(file: Checkpoint, key: str) -> KilnError:
    return KilnError(
        f"{file.path} holds {key}, which is no part of a LoRA, LoKr, LoHa, DoRA or weight difference: "
        "merge the file into the model with the tool that made it."
    )


def refuse_unknown(file: Checkpoint, keys: Iterable[str]) -> None:
    if unknown := [key for key in keys if not is_spare(file, key)]:
        raise unknown_kind(file, unknown[0])


def refuse_broken(file: Checkpoint, contents: Contents, modules: Sequence[Module]) -> None:
    if len(contents.adapters) > 1:
        names = " and ".join(sorted(contents.adapters)[:2])
        raise KilnError(f"{file.path} holds several adapters, such as {names}: save each to a file of its own.")
    if broken := [module for module in modules if not module.kind]:
        raise KilnError(f"{file.path} is incomplete, as {broken[0].example} lacks its partner: download it again.")


def is_spare(file: Checkpoint, key: str) -> bool:
    """A trainer's counter or flag, or an embedding that only a prompt could call on."""
    return key.startswith(_BUNDLED_EMBEDDING) or ("." not in key and file.shape(key) in ((), (0,), (1,)))

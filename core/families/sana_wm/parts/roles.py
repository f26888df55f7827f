"""SANA-WM's networks by role, and whether they belong together."""

from collections.abc import Mapping

from ....errors import KilnError
from ....weights.spec import NetworkSpec
from ...shared import check_widths
from . import dit, gemma, refiner, vae

REFINER_TEXT_ROLES = ("refiner_text_encoder", "refiner_connectors")
REFINER_ROLES = ("refiner", *REFINER_TEXT_ROLES)

PARTS = {
    "dit": dit.DIT,
    "text_encoder": gemma.TEXT_ENCODER,
    "vae": vae.VAE,
    "refiner": refiner.REFINER,
    "refiner_connectors": refiner.CONNECTORS,
    "refiner_text_encoder": gemma.REFINER_TEXT_ENCODER,
}


def check_fit(specs: Mapping[str, NetworkSpec]) -> None:
    """Raise if parts that are each complete don't belong together."""
    links = [
        ("text_encoder", "hidden_size", "dit", "caption_channels"),
        ("vae", "latent_channels", "dit", "in_channels"),
        ("refiner", "in_channels", "dit", "in_channels"),
        ("refiner_text_encoder", "hidden_size", "refiner_connectors", "caption_channels"),
        ("refiner_connectors", "caption_channels", "refiner", "caption_channels"),
    ]
    check_widths(specs, links)
    if all(role in specs for role in REFINER_TEXT_ROLES):
        encoder, connectors = (specs[role] for role in REFINER_TEXT_ROLES)
        found = encoder.settings.num_hidden_layers
        needed = connectors.settings.text_proj_in_factor - 1
        if found != needed:
            raise KilnError(
                f"{encoder.checkpoint.path} has {found} layers, but {connectors.checkpoint.path} reads {needed}: "
                "choose the Gemma-3 that belongs to this refiner."
            )

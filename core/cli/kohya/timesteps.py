"""The keys that say which noise levels are trained on, and how their losses count."""

from ...data.sources import schema
from .keys import SAME_THERE, Keys, parser_of, whole
from .scripts import MUSUBI, Script

_SCHEMES = ("none", "uniform", "logit_normal", "mode", "sigma_sqrt", "cosmap")
_SHAPING = ("discrete_flow_shift", "sigmoid_scale", "logit_mean", "logit_std", "mode_scale")
_BY_SIGMOID = ("sigmoid", "shift", "flux_shift")


def translate(keys: Keys, script: Script) -> None:
    scheme = keys.take("weighting_scheme", schema.one_of(_SCHEMES), "none")
    sampling = _sampling(keys, script, scheme)
    if sampling:
        _shape(keys, script, sampling, scheme)
    keys.drop(SAME_THERE if sampling else "the model's own timesteps are drawn", *_SHAPING)

    if scheme in ("sigma_sqrt", "cosmap"):
        default = "sigma_scaled" if script.name == "flux" else "raw"
        if script.weights or keys.left.get("model_prediction_type", default) == "sigma_scaled":
            keys.flags["loss_weighting"] = scheme
        else:
            keys.unused["weighting_scheme"] = SAME_THERE
    elif scheme in ("logit_normal", "mode") and sampling != "sigma":
        keys.unused["weighting_scheme"] = SAME_THERE
    _limits(keys, script, sampling, scheme)


def _sampling(keys: Keys, script: Script, scheme: str) -> str | None:
    """None leaves it to the model."""
    if script.name == "sd3":
        keys.drop(SAME_THERE, "timestep_sampling", "discrete_flow_shift")
        return "sigma"
    sampling = keys.take("timestep_sampling")
    if not sampling:
        sampling = script.sampling or ("sigma" if scheme in ("logit_normal", "mode") else None)
        keys.assumed += [f"timestep_sampling = {sampling}"] if sampling and not keys.passed("timestep_sampling") else []
    if sampling in (None, "sigma", "uniform", "logsnr", *_BY_SIGMOID):
        return sampling
    keys.unused["timestep_sampling"] = f"{sampling[:40]} is not offered, so the model's own timesteps are drawn"
    return None


def _shape(keys: Keys, script: Script, sampling: str, scheme: str) -> None:
    flags = keys.flags
    flags["timestep_sampling"] = scheme if sampling == "sigma" and scheme in ("logit_normal", "mode") else sampling
    if sampling in ("sigma", "shift"):
        keys.move("training_shift" if script.name == "sd3" else "discrete_flow_shift", "timestep_shift", script.shift)
    if sampling in _BY_SIGMOID:
        keys.move("sigmoid_scale", "timestep_scale")
    elif flags["timestep_sampling"] in ("logit_normal", "logsnr"):
        keys.move("logit_mean", "timestep_mean")
        keys.move("logit_std", "timestep_scale")
    elif flags["timestep_sampling"] == "mode":
        keys.move("mode_scale", "timestep_scale")
    if script.name == "sd3" and scheme == "logit_normal":
        flags["timestep_sampling"] = "shift"  # Its draw is the noise level, where the others' counts down from 1.


def _limits(keys: Keys, script: Script, sampling: str | None, scheme: str) -> None:
    if not script.limits:
        keys.drop(SAME_THERE, "min_timestep", "max_timestep")
        return
    low, high = keys.take("min_timestep", whole(0, 999), 0), keys.take("max_timestep", parser_of("max_timestep"), 1000)
    if script.trainer == MUSUBI and sampling == "sigma" and (low, high) != (0, 1000):
        shift = keys.flags["timestep_shift"]
        low, high = (round(1000 * shift * left / (1000 + (shift - 1) * left)) for left in (1000 - high, 1000 - low))
        keys.flags |= {"cut_below": low, "cut_above": high}
        keys.notes.append(
            "With timestep_sampling sigma, musubi-tuner counts min_timestep and max_timestep from the noisy end and "
            f"before the shift, so the timesteps from {low} to {high} are trained on"
            + (f", with {scheme} cut to that range and not squeezed." if scheme in ("logit_normal", "mode") else ".")
        )
    elif keys.switch("preserve_distribution_shape"):
        keys.flags |= {"cut_below": low, "cut_above": high}
    else:
        keys.flags |= {"min_timestep": low, "max_timestep": high}

"""A setting is declared once, and its check and its flag follow."""

from argparse import ArgumentParser

import pytest

from framekiln.core.cli.flags import add_flags, given
from framekiln.core.cli.main import parser
from framekiln.core.cli.options import vae_from
from framekiln.core.errors import KilnError
from framekiln.core.settings.accel import AccelSettings, StepCacheSettings
from framekiln.core.settings.declaring import declared
from framekiln.core.settings.model import VaeOptions
from framekiln.core.settings.request import Request
from framekiln.core.settings.train import TrainSettings
from framekiln.core.settings.world import CameraSettings, WorldRequest

CHECKED = [AccelSettings, StepCacheSettings, VaeOptions, Request, WorldRequest, CameraSettings, TrainSettings]


def make(settings, **values):
    return settings("a prompt", **values) if settings in (Request, WorldRequest) else settings(**values)


@pytest.mark.parametrize("settings", CHECKED)
def test_a_value_outside_its_declaration_is_refused(settings):
    for name, about in declared(settings).items():
        wrong = ["unheard-of"] if about.choices else []
        if about.low is not None:
            wrong += [about.low - 1, about.high + 1, float("nan")]
        for value in wrong:
            with pytest.raises(KilnError, match=f"is '?{value}'?: (give|choose)"):
                make(settings, **{name: value})


@pytest.mark.parametrize("settings", CHECKED)
def test_flags_that_are_not_passed_leave_the_defaults(settings):
    flags = ArgumentParser()
    add_flags(flags, settings)
    assert given(flags.parse_args([]), settings) == {}


def test_flags_reach_fields_of_another_name():
    sample = ["sample", "--model", "tiny-anima", "--prompt", "a", "--out", "out"]
    flags = ["--vae-precision", "fp16", "--vae-tile", "0", "--vae-patch-conv", "--no-cudnn"]
    assert vae_from(parser().parse_args(sample)) == VaeOptions()
    assert vae_from(parser().parse_args(sample + flags)) == VaeOptions("fp16", 0, True, False)

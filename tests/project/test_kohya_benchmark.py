"""The parts of benchmarks/kohya.py that need no checkout."""

import runpy
from pathlib import Path

import pytest

from framekiln.core.accel import recompute
from framekiln.core.accel.kept_outputs import Keep

BENCHMARKS = Path(__file__).parents[2] / "benchmarks"
KEEPING = runpy.run_path(str(BENCHMARKS / "kohya_keeping.py"))
PEERS = runpy.run_path(str(BENCHMARKS / "kohya_peers.py"))


@pytest.mark.parametrize(("peer", "variable"), [("SdScripts", "SD_SCRIPTS_PATH"), ("MusubiTuner", "MUSUBI_PATH")])
def test_a_missing_checkout_is_named(peer, variable, monkeypatch, tmp_path):
    monkeypatch.delenv(variable, raising=False)
    with pytest.raises(SystemExit, match=f"{variable} is not set: clone"):
        PEERS[peer]().put_on_path()
    monkeypatch.setenv(variable, str(tmp_path))
    with pytest.raises(SystemExit, match=r"models\.py does not exist: clone"):
        PEERS[peer]().put_on_path()


def test_few_blocks_keep_no_more_than_their_share():
    levels = [Keep.EVERYTHING] * 10 + [Keep.PRODUCTS] * 18
    assert KEEPING["thinned"](levels, 4) == [Keep.PRODUCTS] * 3 + [Keep.EVERYTHING]


def test_a_level_that_the_run_gave_up_is_not_imposed():
    with KEEPING["keeping"]([Keep.PRODUCTS, Keep.EVERYTHING]):
        assert recompute.fill("ab", {Keep.EVERYTHING: {}}, 0) == {"a": Keep.INPUTS, "b": Keep.EVERYTHING}

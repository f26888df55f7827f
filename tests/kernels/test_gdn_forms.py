import sys

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import FlopCounterMode

from framekiln.kernels.gdn import reference as gdn_reference
from framekiln.kernels.gdn.merged import merged
from framekiln.kernels.gdn.reference import flip_free, plain
from framekiln.kernels.gdn.scan import GdnScan

from . import gdn_cases as cases

FORMS = {"plain": lambda: plain, "flip_free": lambda: flip_free, "merged": lambda: merged, "gated": GdnScan}
SHAPES = [(1, 1, 1, 1, 1), (2, 3, 14, 1, 11), (1, 2, 40, 4, 15), (2, 1, 7, 5, 33)]


@pytest.mark.oracle
@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("form", FORMS)
def test_gdn_scan(form, transposed):
    cases.check_golden(FORMS[form](), transposed)


@pytest.mark.oracle
@pytest.mark.parametrize("reverse", [gdn_reference.reverse_by_flipping, gdn_reference.reverse_in_place])
def test_gdn_scan_reverse_alone(reverse):
    tolerance, golden = cases.golden()
    pairs = [pair for chunks in golden.values() for pair in chunks if "reverse_num" in pair[1]]
    assert pairs
    for chunk, expected in pairs:
        torch.testing.assert_close(reverse(chunk), (expected["reverse_num"], expected["reverse_den"]), **tolerance)


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("frame_beta", [False, True])
@pytest.mark.parametrize("camera", [False, True])
def test_forms_agree(shape, transposed, frame_beta, camera):
    options = {"transposed": transposed, "frame_beta": frame_beta, "camera": camera}
    cases.check_against_reference(merged, shape, **options)
    chunk, state = cases.random_case(shape, **options)
    cases.assert_same(flip_free(chunk, state), plain(chunk, state), atol=0, rtol=0)


@pytest.mark.parametrize("form", [flip_free, merged])
def test_nan_and_inf_reach_the_same_places(form):
    cases.check_spread(form)


class Watch(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = set()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.seen.add(func.overloadpacket)
        return func(*args, **(kwargs or {}))


@pytest.mark.parametrize(("form", "flips"), [(plain, True), (flip_free, False), (merged, False)])
def test_only_the_plain_form_flips(form, flips):
    with Watch() as watch:
        form(*cases.random_case(SHAPES[2]))
    assert (torch.ops.aten.flip in watch.seen) == flips


def test_merged_form_has_three_large_products_a_frame():
    size, frames, tokens = 112, 4, 880
    chunk, state = cases.random_case((1, 1, size, frames, tokens))
    with FlopCounterMode(display=False) as counter:
        merged(chunk, state)
    assert 3 <= counter.get_total_flops() / (frames * 2 * size * size * tokens) < 3.5


def test_without_triton_the_merged_form_runs_and_says_why(monkeypatch):
    monkeypatch.setitem(sys.modules, "triton", None)
    scan = GdnScan()
    cases.check_against_reference(scan, SHAPES[2])
    kernels, in_torch = scan.statuses()
    assert (kernels.how, kernels.why_not) == (None, "Triton is not installed")
    assert in_torch.how and not in_torch.why_not


def test_a_wrong_merged_form_falls_back_for_that_model_only(monkeypatch):
    healthy = GdnScan()
    monkeypatch.setattr("framekiln.kernels.gdn.scan.merged", lambda chunk, state: merged(chunk))
    broken = GdnScan()
    for scan in (broken, healthy):
        cases.check_against_reference(scan, SHAPES[2])
    assert "differed" in broken.statuses()[1].why_not and "bit for bit" in broken.statuses()[2].how
    assert len(healthy.statuses()) == 2


@pytest.mark.parametrize(
    "spoil",
    [
        lambda chunk, state: (chunk._replace(k=None), None),
        lambda chunk, state: (chunk._replace(q_rot=chunk.q_rot[:, :1]), state),
        lambda chunk, state: (chunk._replace(decay=torch.ones(1, 2, 7)), state),
        lambda chunk, state: (chunk._replace(beta=chunk.beta[:, :, :1]), state),
        lambda chunk, state: (chunk, state._replace(normaliser=None)),
        lambda chunk, state: (chunk, state._replace(memory=state.memory[:, :1])),
    ],
)
def test_shapes_that_do_not_fit_are_refused(spoil):
    with pytest.raises(ValueError):
        GdnScan()(*spoil(*cases.random_case(SHAPES[2])))


def test_a_verified_scan_compiles_whole_and_replays_on_new_inputs():
    torch.compiler.reset()
    scan = GdnScan()
    scan(*cases.random_case(SHAPES[2], transposed=True))
    compiled = torch.compile(lambda chunk, state: scan(chunk, state), backend="aot_eager", fullgraph=True)
    scan.start_run()
    for seed in (1, 2):
        chunk, state = cases.random_case(SHAPES[2], transposed=True, seed=seed)
        cases.assert_same(compiled(chunk, state), plain(chunk, state))
    assert scan.statuses()[1].how and len(scan.statuses()) == 2

import pytest
import torch

from framekiln.kernels.gate import Gate


def double(x):
    return x * 2


class Counted:
    def __init__(self, function):
        self.function, self.calls = function, 0

    def __call__(self, *args):
        self.calls += 1
        return self.function(*args)


def counted_gate(function, **options):
    fast, reference = Counted(function), Counted(double)
    return Gate("doubling", fast, reference, **options), fast, reference


def test_each_signature_is_checked_once():
    gate, fast, reference = counted_gate(lambda x: x + x)
    square = torch.rand(3, 3)
    for checks, x in enumerate([square, square.T, square.double(), square[:2]], start=1):
        for _ in range(2):
            assert torch.equal(gate(x), x * 2)
        assert (fast.calls, reference.calls) == (2 * checks, checks)
    with torch.autocast("cpu"):
        gate(square)
    assert reference.calls == 5
    assert "bit for bit" in gate.status.how and gate.status.why_not is None


def test_matmul_precision_is_part_of_the_signature():
    gate, _, reference = counted_gate(double)
    gate(torch.ones(2))
    matmul = torch.backends.cuda.matmul
    before, matmul.fp32_precision = matmul.fp32_precision, "tf32"
    try:
        gate(torch.ones(2))
    finally:
        matmul.fp32_precision = before
    assert reference.calls == 2


def fail(x):
    raise RuntimeError("context\nout of shared memory")


@pytest.mark.parametrize(
    ("wrong", "tolerance", "reported"),
    [
        (lambda x: torch.nextafter(x * 2, x * 3), None, "differed"),
        (lambda x: (x * 2).where(x != 0, -0.0), None, "differed"),
        (lambda x: x * 2.001, 1e-4, "differed"),
        (lambda x: (x * 2).where(x != 1, torch.nan), 1e-4, "differed"),
        (lambda x: (x * 2)[None], 1e-4, "differed"),
        (lambda x: (x * 2).double(), 1e-4, "differed"),
        (lambda x: (x * 2,), 1e-4, "differed"),
        (lambda x: None, 1e-4, "differed"),
        (fail, None, "RuntimeError (out of shared memory)"),
    ],
)
def test_a_failure_returns_the_reference_and_turns_the_path_off(wrong, tolerance, reported):
    gate, fast, _ = counted_gate(wrong, tolerance=tolerance)
    for x in (torch.arange(4.0), torch.arange(4.0), torch.arange(9.0)):
        gate.start_run()
        assert torch.equal(gate(x), x * 2)
        assert gate.status.how is None and reported in gate.status.why_not
    assert fast.calls == 1


def test_within_tolerance_the_first_result_is_the_same_as_later_ones():
    gate, _, _ = counted_gate(lambda x: x * 2.0001, tolerance=1e-4)
    x = torch.arange(4.0)
    assert torch.equal(gate(x), x * 2.0001) and torch.equal(gate(x), x * 2.0001)


def test_an_exception_after_the_check_also_turns_the_path_off():
    gate, fast, _ = counted_gate(double)
    gate(torch.ones(2))
    fast.function = fail
    for _ in range(2):
        assert gate(torch.ones(2)).tolist() == [2, 2]
    assert fast.calls == 2 and gate.status.how and "RuntimeError" in gate.status.why_not


@pytest.mark.parametrize("checked", [False, True])
@pytest.mark.parametrize(
    "error",
    [
        torch.OutOfMemoryError("Tried to allocate 2.00 GiB"),
        MemoryError(),
        RuntimeError("DefaultCPUAllocator: can't allocate memory"),
        RuntimeError("Triton Error [CUDA]: out of memory"),
    ],
)
def test_running_out_of_memory_costs_only_that_call(error, checked):
    def exhaust(x):
        raise error

    gate, fast, _ = counted_gate(double)
    if checked:
        gate(torch.ones(2))
    fast.function = exhaust
    assert gate(torch.ones(2)).tolist() == [2, 2] and "out of memory" in gate.status.why_not
    fast.function = double
    gate.start_run()
    assert gate(torch.ones(2)).tolist() == [2, 2] and gate.status.how and gate.status.why_not is None


def test_a_cancel_passes_through_and_leaves_the_path_on():
    def cancel(x):
        raise KeyboardInterrupt

    gate, fast, _ = counted_gate(cancel)
    with pytest.raises(KeyboardInterrupt):
        gate(torch.ones(2))
    fast.function = double
    gate(torch.ones(2))
    assert gate.status.how and not gate.status.why_not


@pytest.mark.parametrize("tolerance", [None, 1e-4])
def test_agreeing_on_nan_verifies_nothing(tolerance):
    gate, _, _ = counted_gate(lambda x: x * 3, tolerance=tolerance)
    assert gate(torch.full((2,), torch.nan)).isnan().all() and not gate.status.why_not
    assert gate(torch.ones(2)).tolist() == [2, 2] and "differed" in gate.status.why_not


def test_an_obstacle_holds_for_its_call_only():
    gate, fast, _ = counted_gate(double, obstacle=lambda x: "it needs a matrix" if x.ndim != 2 else None)
    gate(torch.ones(2))
    assert fast.calls == 0 and gate.status.why_not == "it needs a matrix"
    gate.start_run()
    gate(torch.ones(2, 2))
    assert fast.calls == 1 and gate.status.why_not is None


def test_compilation_never_verifies_and_uses_what_is_verified():
    torch.compiler.reset()
    gate = Gate("doubling", lambda x: x * 2.0001, double, tolerance=1e-4)
    compiled = torch.compile(lambda x: gate(x), backend="eager", fullgraph=True)
    x, longer = torch.arange(4.0), torch.arange(6.0)
    assert torch.equal(compiled(x), x * 2)
    assert gate.status.how is None and "compiled or captured" in gate.status.why_not
    gate(x)
    assert torch.equal(compiled(x + 1), (x + 1) * 2.0001)
    assert torch.equal(compiled(longer), longer * 2)


def test_capture_never_verifies_and_uses_what_is_verified(monkeypatch):
    gate, fast, reference = counted_gate(double)
    gate(torch.ones(2))
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
    gate(torch.ones(3))
    assert (fast.calls, reference.calls) == (1, 2)
    gate(torch.ones(2))
    assert (fast.calls, reference.calls) == (2, 2)

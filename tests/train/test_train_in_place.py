"""The LoRA that is added in place, against plain autograd."""

import pytest
import torch
from torch.nn import functional

from framekiln.core.train.adapter.in_place import with_lora

BASES = {
    "linear": lambda x, weight: functional.linear(x, weight),
    "strided output": lambda x, weight: functional.linear(x, torch.cat([weight, weight]))[..., : len(weight)],
    "wider output": lambda x, weight: functional.linear(x.double(), weight.double()),
}


@pytest.mark.parametrize("base", BASES)
@pytest.mark.parametrize("shape", [(6,), (3, 6), (2, 3, 6)])
@pytest.mark.parametrize("tracked", [True, False])
def test_the_output_and_gradients_are_those_of_the_plain_sum(base, shape, tracked):
    generator = torch.Generator().manual_seed(0)
    x, weight, down, up = (torch.randn(size, generator=generator) for size in (shape, (5, 6), (2, 6), (5, 2)))
    leaves = [each.requires_grad_() for each in (down, up, *[x] * tracked)]
    ours = with_lora(lambda x: BASES[base](x, weight), x, down, up)
    plain = BASES[base](x, weight) + x @ down.T @ up.T
    assert torch.allclose(ours, plain, atol=1e-5) and ours.dtype == plain.dtype
    # The host's networks go on to write to a layer's output.
    found, expected = (torch.autograd.grad(each.mul_(2).sin().sum(), leaves) for each in (ours, plain))
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)

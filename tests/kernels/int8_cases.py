"""Checks of the int8 kernels that hold under the interpreter and on a card."""

import torch

from framekiln.kernels.int8 import reference

LAST_BIT = {torch.float32: 1e-6, torch.float16: 2**-10, torch.bfloat16: 2**-7}


def random_case(tokens, outputs, inputs, dtype=torch.float32, device="cpu", per_row=True):
    """Input, weight, scale, bias and the output's gradient. Tokens differ in size, and the second is padding."""
    generator = torch.Generator().manual_seed(0)
    sizes = torch.rand(tokens, 1, generator=generator) * 4 + 0.1
    sizes[1:2] = 0
    x, gradient = (torch.randn(tokens, width, generator=generator) * sizes for width in (inputs, outputs))
    weight = torch.randint(-128, 128, (outputs, inputs), generator=generator, dtype=torch.int8)
    scale = (torch.rand((outputs, 1) if per_row else (), generator=generator) + 0.1) / 1000
    bias = torch.randn(outputs, generator=generator)
    return x.to(device, dtype), weight.to(device), scale.to(device), bias.to(device, dtype), gradient.to(device, dtype)


def assert_same(found, expected):
    step = LAST_BIT[expected.dtype]
    torch.testing.assert_close(found, expected, rtol=step, atol=1e-6 * expected.abs().max().item() + 1e-7)


def check_against_reference(products, shape, biased=True, **options):
    x, weight, scale, bias, gradient = random_case(*shape, **options)
    x, bias = torch.cat([x, x], dim=1)[:, : x.shape[1]], bias if biased else None  # As a part of a fused projection.
    assert all(map(torch.equal, products.quantize(x), reference.quantize(x)))
    assert_same(products.linear(x, weight, scale, bias), reference.linear(x, weight, scale, bias))
    gradient = gradient.T.contiguous().T
    assert_same(products.input_gradient(gradient, weight, scale), reference.input_gradient(gradient, weight, scale))


def check_edge_values(products, device="cpu"):
    x, weight, scale, bias, gradient = random_case(5, 16, 32, device=device)
    x[0, :6], x[0, 6:] = torch.tensor([127, 0.5, 1.5, 2.5, -0.5, -63.5]), 0
    assert products.quantize(x)[0][0, :6].tolist() == [127, 0, 2, 2, 0, -64], "ties go to even"

    tiny = products.input_gradient(gradient * 2.0**-50, weight, scale)
    assert torch.equal(tiny * 2.0**50, products.input_gradient(gradient, weight, scale))

    x[2, 7], x[3, 9] = torch.nan, torch.inf
    finite = products.linear(x, weight, scale, bias).isfinite()
    assert finite[[0, 1, 4]].all() and not finite[2:4].any()

# ruff: noqa: ANN001, ANN201, ANN202
# mypy: allow-untyped-defs
"""The int8 products' Triton kernels. This module needs Triton, so it is imported only when they are launched.

Matrices are packed, but for the input's rows. A video's activations pass 2^31 values, so rows are placed in int64.
"""

import triton
import triton.language as tl


@triton.jit
def _folded(x, fold, fold_stride, columns, width, FOLD: tl.constexpr):
    values = tl.load(x + columns, columns < width, 0.0).to(tl.float32)
    if FOLD:
        values *= tl.load(fold + columns * fold_stride, columns < width, 0.0)
    return values


@triton.jit
def quantize(
    x, x_stride, fold, fold_stride, levels, scales, width,
    FOLD: tl.constexpr, STEP: tl.constexpr, FLOOR: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """One token, times `fold`, to the same bits as the reference. Its second reading comes from the cache."""
    token = tl.program_id(0).to(tl.int64)
    x += token * x_stride
    largest = tl.zeros((COLUMNS,), tl.float32)
    for start in range(0, width, COLUMNS):
        values = _folded(x, fold, fold_stride, start + tl.arange(0, COLUMNS), width, FOLD)
        # A maximum skips NaN, which would hide a diverged run.
        largest = tl.maximum(largest, tl.where(values == values, tl.abs(values), float("inf")))
    scale = tl.maximum(tl.max(largest) * STEP, FLOOR)
    tl.store(scales + token, scale)
    for start in range(0, width, COLUMNS):
        columns = start + tl.arange(0, COLUMNS)
        scaled = tl.div_rn(_folded(x, fold, fold_stride, columns, width, FOLD), scale)
        rounded = (scaled + 12582912.0) - 12582912.0  # At 1.5 * 2^23 fp32 holds only integers, with ties to even.
        tl.store(levels + token * width + columns, rounded.to(tl.int8), columns < width)


@triton.jit(do_not_specialize=["tokens"])
def product(
    levels, token_scales, weight, scale, scale_stride, bias, output, tokens, outputs, inputs,
    SCALED: tl.constexpr, BIASED: tl.constexpr, WHOLE: tl.constexpr,
    TOKENS: tl.constexpr, OUTPUTS: tl.constexpr, INPUTS: tl.constexpr, BAND: tl.constexpr,
):  # fmt: skip
    """One tile of the output. Tiles go down a band of tokens and then across, so that both factors stay in L2."""
    per_band = BAND * tl.cdiv(outputs, OUTPUTS)
    top, place = tl.program_id(0) // per_band * BAND, tl.program_id(0) % per_band
    height = tl.minimum(tl.cdiv(tokens, TOKENS) - top, BAND)
    rows = (top + place % height) * TOKENS + tl.arange(0, TOKENS)
    columns = place // height * OUTPUTS + tl.arange(0, OUTPUTS)
    inner = tl.arange(0, INPUTS)
    # Lanes past an edge read the last row again, which spares the loop its masks.
    left = levels + tl.minimum(rows, tokens - 1).to(tl.int64)[:, None] * inputs + inner[None, :]
    right = weight + tl.minimum(columns, outputs - 1).to(tl.int64)[None, :] * inputs + inner[:, None]

    sums = tl.zeros((TOKENS, OUTPUTS), tl.int32)
    for start in range(0, inputs, INPUTS):
        if WHOLE:
            sums = tl.dot(tl.load(left), tl.load(right), sums, out_dtype=tl.int32)
        else:
            inside = inner < inputs - start
            sums = tl.dot(
                tl.load(left, inside[None, :], 0), tl.load(right, inside[:, None], 0), sums, out_dtype=tl.int32
            )
        left += INPUTS
        right += INPUTS

    result = sums.to(tl.float32) * tl.load(token_scales + rows, rows < tokens, 0.0)[:, None]
    if SCALED:
        result *= tl.load(scale + columns * scale_stride, columns < outputs, 0.0)[None, :]
    if BIASED:
        result += tl.load(bias + columns, columns < outputs, 0.0).to(tl.float32)[None, :]
    cells = output + rows.to(tl.int64)[:, None] * outputs + columns[None, :]
    tl.store(cells, result.to(output.dtype.element_ty), (rows < tokens)[:, None] & (columns < outputs)[None, :])


@triton.jit
def transpose(weight, transposed, height, width, TILE: tl.constexpr):
    """int8 tensor cores want both factors packed along the sum. Read across, a weight is loaded byte by byte."""
    rows = tl.program_id(0).to(tl.int64) * TILE + tl.arange(0, TILE)[:, None]
    columns = tl.program_id(1).to(tl.int64) * TILE + tl.arange(0, TILE)[None, :]
    inside = (rows < height) & (columns < width)
    tl.store(transposed + columns * height + rows, tl.load(weight + rows * width + columns, inside), inside)

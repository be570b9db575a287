"""Launches the product of a few rows with a matrix, on back ends whose own is slow at that."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import mlx.core as mx

from ..layers.linear import DenseMatrix, Format, QuantizedMatrix
from ..layers.stack import DenseStack, Pairs, QuantizedStack
from ..ops.interface import SILU, Activation
from .library import Kernels
from .rowwise import activation_constants

MOST_ROWS = 32
_TILE_LINES, _BATCH_ROWS, _LOAD_BITS = 16, 8, 128
_MOST_WARPS = 8
_FEWEST_GROUPS = 128  # About one for each of a large GPU's processors.


class Operands(NamedTuple):
    arrays: Sequence[mx.array]
    form: Format | None


def operands_of(weights: object) -> Operands | None:
    """None for several matrices, or for one with a bias."""
    match weights:
        case DenseMatrix() | DenseStack():
            return Operands([weights.weight], None)
        case QuantizedMatrix() | QuantizedStack():
            return Operands(weights.arrays, weights.form)
        case _:
            return None


def takes(kernels: Kernels, x: mx.array, operands: Operands) -> bool:
    """Whether the kernel can read such weights."""
    if not kernels.dialect.has_tiles_for(x.dtype):
        return False
    if form := operands.form:
        return form["mode"] == "affine" and form["bits"] in (4, 8)
    return x.shape[-1] % (_LOAD_BITS // 16) == 0


def product(
    kernels: Kernels,
    x: mx.array,
    operands: Operands,
    activation: Activation | None,
    pairs: Pairs | None = None,
) -> mx.array:
    (arrays, form), inputs = operands, x.shape[-1]
    lines, bits = arrays[0].shape[-2], form["bits"] if form else 16
    outputs = lines // 2 if activation else lines
    batches = 1 if pairs or len(x) <= _BATCH_ROWS else MOST_ROWS // _BATCH_ROWS
    cut = _cut(lines, inputs * bits // _LOAD_BITS, batches, bits)
    rows = (*pairs.experts.shape, 1) if pairs else (len(x),)
    return kernels.run(
        "product",
        x.dtype,
        {"x": x}
        | dict(zip(("weight", "scales", "biases"), arrays, strict=False))
        | ({"experts": pairs.experts, "sources": pairs.rows} if pairs else {}),
        {"y": ((*rows, outputs), x.dtype)},
        (math.ceil(lines / (_TILE_LINES * cut["TILES"])), pairs.experts.size if pairs else 1),
        INPUTS=inputs,
        OUTPUTS=outputs,
        BITS=bits,
        GROUP=form["group_size"] if form else 0,
        BATCHES=batches,
        GATED=activation is not None,
        **cut,
        **activation_constants(activation or SILU),
    )[0]


def _cut(lines: int, loads: int, batches: int, bits: int) -> dict[str, int]:
    """Every group reads all the rows, so with many of those it takes as many lines as it can."""
    tiles = 1 if batches == 1 else min(4, max(1, lines // (_TILE_LINES * _FEWEST_GROUPS)))
    turns = math.ceil(loads / 4)  # Four lanes share a line.
    ahead = min(
        turns, max(1, bits // 2 // (1 if batches == 1 and bits < 16 else 2 if tiles <= 2 else 4))
    )
    return {"TILES": tiles, "AHEAD": ahead, "WARPS": min(_MOST_WARPS, math.ceil(turns / ahead))}

"""Experts' weights, [experts, outputs, inputs]. A row is multiplied by those that it chose."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import mlx.core as mx
import numpy as np

from ...cache.arrays import from_numpy
from .linear import Format, expanded_parts, mlx_multiplies, with_biases


class Pairs(NamedTuple):
    """Which expert takes which row. Without `rows`, row i is pair i's and `experts` is sorted."""

    experts: mx.array
    rows: mx.array | None


def head_pairs(rows: int, heads: int) -> Pairs:
    """For [rows * heads] vectors, where each head has a matrix of its own."""
    vectors = np.arange(rows * heads, dtype=np.uint32).reshape(rows, heads)
    return Pairs(from_numpy(vectors % heads), from_numpy(vectors))


class ExpertWeights(Protocol):
    def __call__(self, x: mx.array, pairs: Pairs, /) -> mx.array:
        """From [..., 1, inputs] to [*pairs, 1, outputs]."""
        ...


class DenseExperts:
    def __init__(self, weight: mx.array, transposed: mx.array) -> None:
        self.weight, self.transposed = weight, transposed

    def __call__(self, x: mx.array, pairs: Pairs, /) -> mx.array:
        experts, rows = pairs
        return mx.gather_mm(x, self.transposed, rows, experts, sorted_indices=rows is None)


class QuantizedExperts:
    def __init__(self, arrays: Sequence[mx.array], form: Format) -> None:
        self.arrays, self.form = arrays, form

    def __call__(self, x: mx.array, pairs: Pairs, /) -> mx.array:
        if not mlx_multiplies(x, self.form):
            return self._by_expanding(x, pairs)
        experts, rows = pairs
        return mx.gather_qmm(
            x, *with_biases(self.arrays), rows, experts, **self.form, sorted_indices=rows is None
        )

    def _by_expanding(self, x: mx.array, pairs: Pairs) -> mx.array:
        arrays, (experts, rows) = self.arrays, pairs
        if experts.size < len(arrays[0]):  # Only those that are chosen.
            arrays = [each[experts.flatten()] for each in arrays]
            pairs = Pairs(_numbered(experts), rows)
        # On the CPU, MLX gathers no other type.
        wide, parts = x.astype(mx.float32), expanded_parts(arrays, self.form, mx.float32)
        outputs = [DenseExperts(part, part.swapaxes(1, 2))(wide, pairs) for part in parts]
        return mx.concatenate(outputs, axis=-1).astype(x.dtype)


class ReorderedExperts:
    """Column i of expert e takes input `orders[e, i]`."""

    def __init__(self, stack: ExpertWeights, orders: mx.array) -> None:
        self.parts, self._orders = [stack], orders

    def __call__(self, x: mx.array, pairs: Pairs, /) -> mx.array:
        return self.parts[0](*self.inputs(x, pairs))

    def inputs(self, x: mx.array, pairs: Pairs) -> tuple[mx.array, Pairs]:
        """A row for each pair."""
        (experts, rows), x = pairs, x.flatten(0, -2)
        x = x if rows is None else x[rows.flatten()]
        taken = mx.take_along_axis(x, self._orders[experts.flatten()], axis=1)[:, None]
        return taken, Pairs(experts, None if rows is None else _numbered(experts))


class JoinedExperts:
    """Several stacks' outputs side by side, plus each expert's bias."""

    def __init__(self, stacks: Sequence[ExpertWeights], bias: mx.array | None) -> None:
        self.parts, self._bias = stacks, bias

    def __call__(self, x: mx.array, pairs: Pairs, /) -> mx.array:
        return self.join([stack(x, pairs) for stack in self.parts], pairs)

    def join(self, outputs: list[mx.array], pairs: Pairs) -> mx.array:
        y = mx.concatenate(outputs, axis=-1)
        return y if self._bias is None else y + self._bias[pairs.experts[..., None]]


def _numbered(experts: mx.array) -> mx.array:
    return from_numpy(np.arange(experts.size, dtype=np.uint32).reshape(experts.shape))

"""Weight matrices, [outputs, inputs], which serve as projections and as embedding tables."""

from collections.abc import Callable, Sequence
from typing import Protocol

import mlx.core as mx

from ...cache.arrays import evaluate

Linear = Callable[[mx.array], mx.array]


class Matrix(Protocol):
    def __call__(self, x: mx.array, /) -> mx.array: ...

    def rows(self, indexes: mx.array) -> mx.array: ...


class DenseMatrix:
    def __init__(self, weight: mx.array) -> None:
        self.weight = weight
        self._transposed = weight.T  # A view, made once to save a graph node in every step.
        evaluate(self._transposed)

    def __call__(self, x: mx.array, /) -> mx.array:
        return x @ self._transposed

    def rows(self, indexes: mx.array) -> mx.array:
        return self.weight[indexes]


class QuantizedMatrix:
    def __init__(self, packed: mx.array, scales: mx.array, biases: mx.array, inputs: int) -> None:
        self.packed, self.scales, self.biases = packed, scales, biases
        self.bits = packed.shape[1] * 32 // inputs
        self.group_size = inputs // scales.shape[1]

    def __call__(self, x: mx.array, /) -> mx.array:
        return mx.quantized_matmul(
            x, self.packed, self.scales, self.biases, group_size=self.group_size, bits=self.bits
        )

    def rows(self, indexes: mx.array | slice) -> mx.array:
        parts = self.packed[indexes], self.scales[indexes], self.biases[indexes]
        return mx.dequantize(*parts, group_size=self.group_size, bits=self.bits)


class Joined:
    """Several matrices' outputs side by side, plus a bias."""

    def __init__(self, matrices: Sequence[Matrix], bias: mx.array | None) -> None:
        self._matrices, self._bias = matrices, bias

    def __call__(self, x: mx.array, /) -> mx.array:
        y = mx.concatenate([matrix(x) for matrix in self._matrices], axis=-1)
        return y if self._bias is None else y + self._bias

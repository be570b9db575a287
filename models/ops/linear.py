"""Weight matrices, [outputs, inputs], which serve as projections and as embedding tables."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Protocol, TypedDict

import mlx.core as mx

from ...cache.arrays import compiled_on_gpu

Linear = Callable[[mx.array], mx.array]

# The one mode that MLX lacks: bytes of e4m3, times scales that are any float32.
FP8 = "fp8"
_WEIGHTS_AT_ONCE = 2**26  # That a plain product expands.
_CUDA_INPUTS = 64  # MLX's quantized products on CUDA take only multiples of this.


class Format(TypedDict):
    """A quantization. Its arrays are the packed weight, scales and perhaps biases."""

    mode: str
    bits: int
    group_size: int


class Matrix(Protocol):
    def __call__(self, x: mx.array, /) -> mx.array: ...

    def rows(self, indexes: mx.array) -> mx.array: ...


class DenseMatrix:
    def __init__(self, weight: mx.array, transposed: mx.array) -> None:
        self.weight = weight
        self._transposed = transposed  # A view, made once to save a graph node in every step.

    def __call__(self, x: mx.array, /) -> mx.array:
        return x @ self._transposed

    def rows(self, indexes: mx.array) -> mx.array:
        return self.weight[indexes]


class WideMatrix:
    """Its weight and inputs have 16 bits, and its outputs stay in float32."""

    def __init__(self, weight: mx.array, in_float32: mx.array) -> None:
        self.weight, self._in_float32 = weight, in_float32  # MLX multiplies only one type.

    def __call__(self, x: mx.array, /) -> mx.array:
        return x.astype(mx.float32) @ self._in_float32.T


class QuantizedMatrix:
    def __init__(self, arrays: Sequence[mx.array], form: Format, dtype: mx.Dtype) -> None:
        self.arrays, self.form, self._dtype = arrays, form, dtype

    def __call__(self, x: mx.array, /) -> mx.array:
        if not mlx_multiplies(x, self.form):
            parts = expanded_parts(self.arrays, self.form, x.dtype)
            return mx.concatenate([x @ part.T for part in parts], axis=-1)
        return mx.quantized_matmul(x, *with_biases(self.arrays), **self.form)

    def rows(self, indexes: mx.array | slice) -> mx.array:
        return expand([array[indexes] for array in self.arrays], self.form, self._dtype)


class Joined:
    """Several matrices' outputs side by side, plus a bias."""

    def __init__(self, matrices: Sequence[Matrix], bias: mx.array | None) -> None:
        self.parts, self._bias = matrices, bias

    def __call__(self, x: mx.array, /) -> mx.array:
        return self.join([matrix(x) for matrix in self.parts])

    def join(self, outputs: list[mx.array]) -> mx.array:
        y = mx.concatenate(outputs, axis=-1)
        return y if self._bias is None else y + self._bias


class Reordered:
    """A matrix whose column i takes input `order[i]`, as GPTQ's act-order needs."""

    def __init__(self, matrix: Matrix, order: mx.array) -> None:
        self.parts, self._order = [matrix], order

    def __call__(self, x: mx.array, /) -> mx.array:
        return self.parts[0](self.inputs(x))

    def inputs(self, x: mx.array) -> mx.array:
        return mx.take(x, self._order, axis=-1)

    def rows(self, indexes: mx.array) -> mx.array:
        return mx.take(self.parts[0].rows(indexes), mx.argsort(self._order), axis=-1)


def mlx_multiplies(x: mx.array, form: Format) -> bool:
    """Whether MLX has a product for such a matrix. If not, the matrix must be expanded."""
    is_ragged = x.shape[-1] % _CUDA_INPUTS != 0
    return form["mode"] != FP8 and not (is_ragged and mx.cuda.is_available())


def with_biases(arrays: Sequence[mx.array]) -> tuple[mx.array, mx.array, mx.array | None]:
    return arrays[0], arrays[1], arrays[2] if len(arrays) > 2 else None


def expand(arrays: Sequence[mx.array], form: Format, dtype: mx.Dtype) -> mx.array:
    if form["mode"] != FP8:
        return mx.dequantize(*with_biases(arrays), **form, dtype=dtype)
    codes, scales = arrays
    values = mx.from_fp8(codes.view(mx.uint8), dtype)  # Exact in any type.
    groups = mx.unflatten(values, -1, (-1, form["group_size"]))
    return _scaled(groups, scales[..., None]).flatten(-2)


def expanded_parts(arrays: Sequence[mx.array], form: Format, dtype: mx.Dtype) -> Iterator[mx.array]:
    """Some outputs at a time, so that neither a vocabulary nor a layer's experts expand whole."""
    *experts, outputs, groups = arrays[1].shape
    step = max(1, _WEIGHTS_AT_ONCE // (math.prod(experts) * groups * form["group_size"]))
    for start in range(0, outputs, step):
        yield expand([each[..., start : start + step, :] for each in arrays], form, dtype)


@compiled_on_gpu
def _scaled(values: mx.array, scales: mx.array) -> mx.array:
    return (values * scales).astype(values.dtype)

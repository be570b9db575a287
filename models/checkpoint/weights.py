"""Turns a checkpoint's tensors into layers, checking every name and shape."""

from collections.abc import Mapping
from itertools import groupby
from pathlib import Path
from typing import cast

import mlx.core as mx

from ...cache.arrays import evaluate
from ..layers.linear import DenseMatrix, Joined, Linear, Matrix, QuantizedMatrix
from ..layers.linear_cpu import CpuDenseMatrix, CpuQuantizedMatrix
from .folder import CheckpointError, weight_files

_FLOAT_TYPES = (mx.float32, mx.bfloat16, mx.float16)
_BITS = (2, 3, 4, 5, 6, 8)
_GROUP_SIZES = (32, 64, 128)


def read_tensors(folder: Path) -> dict[str, mx.array]:
    """Every tensor, lazily: none is read until it is evaluated."""
    tensors: dict[str, mx.array] = {}
    for file in weight_files(folder):
        try:
            tensors |= cast(dict[str, mx.array], mx.load(str(file), format="safetensors"))
        except (RuntimeError, ValueError) as error:
            raise CheckpointError(f"cannot read {file}: {error}") from None
    return tensors


class Weights:
    """Hands out each tensor once. Layers are evaluated one by one, so loading needs little extra.

    With `through_numpy`, everything is float32 and products go through NumPy's BLAS.
    """

    def __init__(self, tensors: dict[str, mx.array], *, through_numpy: bool = False) -> None:
        self._tensors = tensors
        self._through_numpy = through_numpy
        self.dtype = mx.float32 if through_numpy else _main_float_type(tensors)

    def __contains__(self, name: str) -> bool:
        return name in self._tensors

    @property
    def dtype_name(self) -> str:
        return str(self.dtype).rpartition(".")[2]

    def vector(self, name: str, size: int) -> mx.array:
        vector = self._take_floats(name, (size,))
        self._hold([vector])
        return vector

    def matrix(self, name: str, outputs: int, inputs: int) -> Matrix:
        return self._stack([self._take_matrix(name, outputs, inputs)], inputs)

    def linear(self, outputs: Mapping[str, int], inputs: int, *, bias: bool = False) -> Linear:
        """Projections of one input, side by side. Neighbours of one format become one product."""
        parts = [self._take_matrix(name, size, inputs) for name, size in outputs.items()]
        runs = groupby(parts, key=lambda part: [array.shape[1] for array in part])
        matrices = [self._stack(list(run), inputs) for _, run in runs]
        biases = None
        if bias:
            biases = mx.concatenate(
                [self._take_floats(f"{name}.bias", (size,)) for name, size in outputs.items()]
            )
            self._hold([biases])
        return matrices[0] if len(matrices) == 1 and not bias else Joined(matrices, biases)

    def skip(self, *, containing: str) -> None:
        for name in [name for name in self._tensors if containing in name]:
            del self._tensors[name]

    def finish(self) -> None:
        if self._tensors:
            first, *rest = sorted(self._tensors)
            more = f" and {len(rest)} more" if rest else ""
            raise CheckpointError(f"the architecture has no use for the tensor {first}{more}")

    def _take_matrix(self, name: str, outputs: int, inputs: int) -> list[mx.array]:
        if f"{name}.scales" not in self._tensors:
            return [self._take_floats(f"{name}.weight", (outputs, inputs))]
        # The shapes tell each layer's own format, whatever overrides the config lists.
        packed = self._take(f"{name}.weight")
        bits, spare_bits = divmod(packed.shape[-1] * 32, inputs)
        groups = self._tensors[f"{name}.scales"].shape[-1]
        if (
            packed.dtype != mx.uint32
            or packed.shape[:-1] != (outputs,)
            or spare_bits
            or bits not in _BITS
            or inputs not in (groups * size for size in _GROUP_SIZES)
        ):
            raise CheckpointError(
                f"{name} is not a {outputs} x {inputs} matrix in MLX's affine quantization"
            )
        scales = self._take_floats(f"{name}.scales", (outputs, groups))
        return [packed, scales, self._take_floats(f"{name}.biases", (outputs, groups))]

    def _stack(self, parts: list[list[mx.array]], inputs: int) -> Matrix:
        arrays = [mx.concatenate(list(column)) for column in zip(*parts, strict=True)]
        parts.clear()
        self._hold(arrays)
        return self._matrix_of(arrays, inputs)

    def _hold(self, arrays: list[mx.array]) -> None:
        evaluate(arrays)

    def _matrix_of(self, arrays: list[mx.array], inputs: int) -> Matrix:
        if len(arrays) == 1:
            return (CpuDenseMatrix if self._through_numpy else DenseMatrix)(arrays[0])
        packed, scales, biases = arrays
        kind = CpuQuantizedMatrix if self._through_numpy else QuantizedMatrix
        return kind(packed, scales, biases, inputs)

    def _take_floats(self, name: str, shape: tuple[int, ...]) -> mx.array:
        tensor = self._take(name)
        if tensor.shape != shape:
            raise CheckpointError(f"{name} has shape {tensor.shape}; config.json implies {shape}")
        if tensor.dtype not in _FLOAT_TYPES:
            raise CheckpointError(f"{name} has type {tensor.dtype}, not a float of 16 or 32 bits")
        return tensor.astype(self.dtype)

    def _take(self, name: str) -> mx.array:
        if name not in self._tensors:
            raise CheckpointError(f"the checkpoint lacks the tensor {name}")
        return self._tensors.pop(name)


def _main_float_type(tensors: Mapping[str, mx.array]) -> mx.Dtype:
    """The type of most of the numbers: some checkpoints keep their norms wider than the rest."""
    return max(
        _FLOAT_TYPES,
        key=lambda dtype: sum(tensor.size for tensor in tensors.values() if tensor.dtype == dtype),
    )

"""The tensors that a config implies, for building a model without its checkpoint."""

import mlx.core as mx
from msgspec import Struct

from ..layers.linear import DenseMatrix, Matrix
from .folder import Json, parse
from .weights import Weights


class _Format(Struct):
    bits: int = 4
    group_size: int = 64


class Outline(Weights):
    """Hands out arrays that are never evaluated, and adds up the bytes they would take."""

    def __init__(self, config: Json, *, through_numpy: bool = False) -> None:
        super().__init__({}, through_numpy=through_numpy)
        if not through_numpy:
            named = config.get("dtype") or config.get("torch_dtype")
            self.dtype = getattr(mx, named) if named in ("float32", "float16") else mx.bfloat16
        self._quantization = parse(config.get("quantization") or {}, Json)
        self.held_bytes = 0

    def _take_matrix(self, name: str, outputs: int, inputs: int) -> list[mx.array]:
        settings = self._quantization.get(name, True)
        if self._quantization and settings:
            form = parse(self._quantization if settings is True else settings, _Format)
            if inputs % form.group_size == 0:
                scales = mx.zeros((outputs, inputs // form.group_size), self.dtype)
                return [mx.zeros((outputs, inputs * form.bits // 32), mx.uint32), scales, scales]
        return [self._take_floats(name, (outputs, inputs))]

    def _take_floats(self, name: str, shape: tuple[int, ...]) -> mx.array:
        return mx.zeros(shape, self.dtype)

    def _hold(self, arrays: list[mx.array]) -> None:
        self.held_bytes += sum(array.nbytes for array in arrays)

    def _matrix_of(self, arrays: list[mx.array], inputs: int) -> Matrix:
        return DenseMatrix(mx.zeros((1, 1)))

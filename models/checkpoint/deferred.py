"""Tensors that MLX cannot load lazily by itself."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import mlx.core as mx


@dataclass(frozen=True)
class Deferred:
    """`read` gives the exact values, as float32 where `dtype`, the type to run in, would round."""

    shape: tuple[int, ...]
    dtype: mx.Dtype
    read: Callable[[], mx.array]

    @property
    def size(self) -> int:
        return math.prod(self.shape)


Tensor = mx.array | Deferred


def as_array(tensor: Tensor) -> mx.array:
    return tensor.read() if isinstance(tensor, Deferred) else tensor

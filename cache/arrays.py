"""Typed forms of the few MLX calls whose own stubs leave their arguments unknown."""

from typing import Any

import mlx.core as mx
import numpy as np
from numpy.typing import NDArray

_mx: Any = mx


def evaluate(*trees: object) -> None:
    _mx.eval(*trees)


def start_evaluating(*trees: object) -> None:
    _mx.async_eval(*trees)


def from_numpy(values: NDArray[Any]) -> mx.array:
    return _mx.array(np.ascontiguousarray(values))


def numpy_view(array: mx.array) -> NDArray[Any]:
    """Evaluates `array`. On the CPU the result shares its memory."""
    untyped: Any = array
    return np.asarray(untyped)


def scatter_add(array: Any, places: tuple[mx.array, ...], amounts: mx.array | float) -> mx.array:
    return array.at[places].add(amounts)

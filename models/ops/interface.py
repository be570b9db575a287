"""What a layer may ask of the step that it runs in."""

from dataclasses import dataclass
from typing import Protocol

import mlx.core as mx

from ..layers.rope import Rope


@dataclass(frozen=True, eq=False)
class Norm:
    """RMS normalisation."""

    weight: mx.array
    epsilon: float


@dataclass(frozen=True, eq=False, kw_only=True)
class Heads:
    """One attention layer. Its state's rows are [2, kv, size]: keys, then values."""

    state: int
    queries: int
    kv: int
    size: int
    scale: float
    rope: Rope | None
    norms: tuple[Norm, Norm] | None  # For queries and for keys, before RoPE.


class Ops(Protocol):
    """Bound to one step's batch. Arrays are [rows, width], a row for each token of any sequence."""

    def add_norm(
        self, residual: mx.array, update: mx.array, norm: Norm
    ) -> tuple[mx.array, mx.array]:
        """The sum, and the sum normalised."""
        ...

    def swiglu(self, gate_up: mx.array) -> mx.array:
        """silu(gate) * up, given the two side by side."""
        ...

    def attend(self, qkv: mx.array, heads: Heads) -> mx.array:
        """Norm and rotate, store keys and values, then attend within each sequence."""
        ...

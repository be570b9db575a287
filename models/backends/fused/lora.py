"""Adds adapters' updates in as few graph nodes as can be, since their number bounds a decode."""

import math
from collections.abc import Mapping
from typing import NamedTuple

import mlx.core as mx

from ...ops.interface import RowOps
from ...ops.linear import Linear
from ...ops.lora import TILE_COLUMNS, AdaptedOps, LoraWeights
from ...ops.rowwise import SILU, Activation, Norm
from . import rowwise
from .library import LANES, Kernels, pack_for

# Each row reads its adapter for itself, so more rows than this are left to MLX's products.
MAX_EAGER_ROWS = 64
_WARPS = 8
_MAX_PACK = TILE_COLUMNS // (_WARPS * LANES)  # So that a group lies within one tile.


class _Sum(NamedTuple):
    result: mx.array
    x: mx.array
    y: mx.array
    lora: LoraWeights


class FusedAdaptedOps(AdaptedOps):
    """A product takes one more node, or none if `add_norm` is all that reads it."""

    def __init__(
        self, ops: RowOps, weights: Mapping[Linear, LoraWeights], slots: mx.array, kernels: Kernels
    ) -> None:
        super().__init__(ops, weights, slots)
        self._kernels = kernels
        self._last: _Sum | None = None

    def add_lora(
        self, x: mx.array, y: mx.array, lora: LoraWeights, activation: Activation | None
    ) -> mx.array:
        width = activation.outputs(y.shape[1]) if activation else y.shape[1]
        pack, is_gated = min(pack_for(width, y.dtype), _MAX_PACK), width < y.shape[1]
        # A gated group has columns in two tiles, so it takes all of the adapter's ranks.
        spans, tiles = (lora.spans, 1) if is_gated else (lora.tile_spans, lora.reaches.shape[1])
        (result,) = self._kernels.run(
            "lora",
            y.dtype,
            {"base": y, **self._inputs(x, lora, spans)},
            {"adapted": ((len(y), width), y.dtype)},
            (len(y), math.ceil(width / (pack * _WARPS * LANES))),
            WARPS=_WARPS,
            WIDTH=width,
            PACK=pack,
            GATED=is_gated,
            TILE_COLUMNS=TILE_COLUMNS,
            **_constants(x, tiles),
            **rowwise.activation_constants(activation or SILU),
        )
        self._last = None if activation else _Sum(result, x, y, lora)
        return result

    def add_norm(
        self,
        residual: mx.array,
        update: mx.array,
        norm: Norm,
        update_norm: Norm | None = None,
        factor: mx.array | None = None,
    ) -> tuple[mx.array, mx.array]:
        """It does the last `add_lora` itself. MLX never runs a node whose result is not used."""
        last, rest = self._last, (norm, update_norm, factor)
        if not (last and update is last.result and self._kernels.uses("add_norm")):
            return self._ops.add_norm(residual, update, *rest)
        inputs = self._inputs(last.x, last.lora, last.lora.spans)
        return rowwise.add_norm(
            self._kernels, residual, last.y, *rest, inputs, **_constants(last.x, tiles=1)
        )

    def _inputs(self, x: mx.array, lora: LoraWeights, spans: mx.array) -> dict[str, mx.array]:
        own = {"lora_a": lora.a, "lora_b": lora.b, "spans": spans}
        return {"lora_x": x, "slots": self._slots, **own}


def _constants(x: mx.array, tiles: int) -> dict[str, int]:
    """No rank is among them, so another adapter needs no other kernel."""
    inputs = x.shape[1]
    return {"LORA_INPUTS": inputs, "LORA_PACK": pack_for(inputs, x.dtype), "LORA_TILES": tiles}

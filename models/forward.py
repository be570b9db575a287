"""The forward pass over a step's pieces, with one set of operations or another."""

from collections.abc import Callable, Sequence
from typing import Protocol

import mlx.core as mx

from ..cache.pages import Resize
from ..cache.pools import Pools
from .kernels.library import Kernels
from .model import Model
from .ops.fused import FusedOps
from .ops.plain import PlainOps
from .ops.tables import Tables, build_tables, is_long
from .plan import Piece

_Decode = Callable[[mx.array, Tables, dict[int, mx.array]], mx.array]


class Forward(Protocol):
    # Whether a step may be queued while the one before still runs.
    overlaps: bool

    def hidden(self, tokens: mx.array, pieces: Sequence[Piece]) -> mx.array:
        """A hidden state for each token. Evaluating any of them completes the pool writes."""
        ...

    def decode_rows(self, pieces: int) -> int:
        """How many tokens `decode` takes for this many pieces, padding included."""
        ...

    def decode(self, tokens: mx.array, pieces: Sequence[Piece]) -> mx.array:
        """Logits for pieces of one token each, and for any padding."""
        ...

    def resize(self, order: Resize) -> None: ...


class PlainForward:
    # A scatter into a pool that a running step still reads would copy the whole pool.
    overlaps = False

    def __init__(self, model: Model, pools: Pools, ops: type[PlainOps] = PlainOps) -> None:
        self._model, self._pools, self._ops = model, pools, ops

    def hidden(self, tokens: mx.array, pieces: Sequence[Piece]) -> mx.array:
        mx.synchronize()  # The last step's tasks let go of the pools only after they signal.
        return self._model.hidden(tokens, self._ops(pieces, self._pools))

    def decode_rows(self, pieces: int) -> int:
        return pieces

    def decode(self, tokens: mx.array, pieces: Sequence[Piece]) -> mx.array:
        return self._model.logits(self.hidden(tokens, pieces))

    def resize(self, order: Resize) -> None:
        self._pools.resize(order)


class FusedForward:
    overlaps = True

    def __init__(
        self, model: Model, pools: Pools, kernels: Kernels, *, compiled: bool = True
    ) -> None:
        self._model, self._pools, self._kernels, self._compiled = model, pools, kernels, compiled
        self._decode = self._new_decode()

    def hidden(self, tokens: mx.array, pieces: Sequence[Piece]) -> mx.array:
        layout = self._pools.layout
        tables = build_tables(pieces, layout, tokens.size)
        long_pieces = [piece for piece in pieces if is_long(piece)]
        ops = FusedOps(self._kernels, layout, self._pools.arrays, tables, long_pieces)
        return self._model.hidden(tokens, ops)

    def decode_rows(self, pieces: int) -> int:
        return pieces if pieces <= 8 else -(-pieces // 8) * 8

    def decode(self, tokens: mx.array, pieces: Sequence[Piece]) -> mx.array:
        tables = build_tables(pieces, self._pools.layout, tokens.size)
        return self._decode(tokens, tables, self._pools.arrays)

    def resize(self, order: Resize) -> None:
        self._decode = self._new_decode()  # Traces for the old shapes would only pile up.
        self._pools.resize(order)

    def _new_decode(self) -> _Decode:
        model, kernels, layout = self._model, self._kernels, self._pools.layout

        def decode(tokens: mx.array, tables: Tables, pools: dict[int, mx.array]) -> mx.array:
            return model.logits(model.hidden(tokens, FusedOps(kernels, layout, pools, tables)))

        return mx.compile(decode) if self._compiled else decode

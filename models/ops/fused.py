"""The operations as GPU kernels.

`rotate_and_store` writes the pool through an input pointer, which MLX cannot see. The order holds
because every kernel that reads the pool also takes that kernel's queries as an input, and because
a step starts only after the one before, or takes its tokens from that one's picks.
"""

from collections.abc import Mapping, Sequence
from functools import cache

import mlx.core as mx

from ...cache.layout import Group, Layout
from ..kernels.library import Kernels
from ..layers.rope import Rope
from ..plan import Piece
from .addressing import page_table
from .interface import Heads, Norm
from .tables import Tables, padded, power_of_two_above


class FusedOps:
    def __init__(
        self,
        kernels: Kernels,
        layout: Layout,
        pools: Mapping[int, mx.array],
        tables: Tables,
        long_pieces: Sequence[Piece] = (),
    ) -> None:
        self._kernels, self._layout, self._pools, self._tables = kernels, layout, pools, tables
        self._long_rows = sum(len(piece.tokens) for piece in long_pieces)
        self._long = [
            [_LongPiece(piece, number, group, kernels) for piece in long_pieces]
            for number, group in enumerate(layout.groups)
        ]

        @cache
        def turns(rope: Rope) -> tuple[mx.array, mx.array]:
            return rope.turns(tables["positions"])

        self._turns = turns

    def add_norm(
        self, residual: mx.array, update: mx.array, norm: Norm
    ) -> tuple[mx.array, mx.array]:
        return self._kernels.add_norm(residual, update, norm)

    def swiglu(self, gate_up: mx.array) -> mx.array:
        return self._kernels.swiglu(gate_up)

    def attend(self, qkv: mx.array, heads: Heads) -> mx.array:
        number = self._layout.group_numbers[heads.state]
        tables, pool = self._tables["groups"][number], self._pools[heads.state]
        turns = self._turns(heads.rope) if heads.rope else None
        queries = self._kernels.rotate_and_store(qkv, heads, turns, tables["slots"], pool)
        row = qkv.shape[0] - self._long_rows
        outputs = [self._kernels.attend(queries, row, heads, pool, tables)] if row else []
        for piece in self._long[number]:
            outputs.append(piece.attend(queries, row, heads, pool))
            row += piece.rows
        return mx.concatenate(outputs)


class _LongPiece:
    """Attention over gathered keys. What is set up here serves every layer of the group."""

    def __init__(self, piece: Piece, number: int, group: Group, kernels: Kernels) -> None:
        self._kernels = kernels
        self.rows = len(piece.tokens)
        first = group.first_visible(piece.start)
        self._table = padded(page_table(piece, number))
        self._query_count, self._key_count = self.rows, piece.end - first
        if kernels.dialect.plans_each_attention_shape:
            self._query_count = power_of_two_above(self._query_count)
            self._key_count = power_of_two_above(self._key_count)
        self._extent = padded([first, piece.end, self._key_count])
        self._mask: mx.array | str = "causal"
        padding_cancels = self._key_count - self._query_count == piece.start - first
        if group.window is not None or not padding_cancels:
            # Padding queries stand at the last position, so that each sees some key.
            positions = mx.minimum(piece.start + mx.arange(self._query_count), piece.end - 1)
            age = positions[:, None] - (first + mx.arange(self._key_count))
            visible = (age >= 0) & (age < (group.window or piece.end))
            self._mask = mx.where(visible, 0.0, -mx.inf).astype(getattr(mx, group.state.dtype))

    def attend(self, queries: mx.array, row: int, heads: Heads, pool: mx.array) -> mx.array:
        keys, values = self._kernels.gather(
            queries, heads, pool, self._table, self._extent, self._key_count
        )
        own = queries[row : row + self.rows]
        if self._query_count > self.rows:
            own = mx.pad(own, [(0, self._query_count - self.rows), (0, 0), (0, 0)])
        output = mx.fast.scaled_dot_product_attention(
            own[None].swapaxes(1, 2), keys, values, scale=heads.scale, mask=self._mask
        )
        return output[0].swapaxes(0, 1)[: self.rows].flatten(1)

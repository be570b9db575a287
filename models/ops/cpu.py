"""Attention through NumPy, whose BLAS is many times faster than the one in MLX's Linux wheel."""

from collections.abc import Sequence

import mlx.core as mx
import numpy as np

from ...cache.arrays import evaluate, from_numpy, numpy_view
from ...cache.pools import Pools
from ..plan import Piece
from .addressing import page_table, slots, visibility
from .interface import Heads
from .plain import PlainOps


class CpuOps(PlainOps):
    """Needs float32. It writes the pools through NumPy views, so they are never copied."""

    def __init__(self, pieces: Sequence[Piece], pools: Pools) -> None:
        super().__init__(pieces, pools)
        self._views = [
            [
                (
                    slots(page_table(piece, n), group, group.first_visible(piece.start), piece.end),
                    ~visibility(piece, group)[:, None],
                )
                for piece in pieces
            ]
            for n, group in enumerate(pools.layout.groups)
        ]

    def store_and_attend(self, queries: mx.array, fresh: mx.array, heads: Heads) -> mx.array:
        evaluate(queries, fresh)
        pool = numpy_view(self.pools.arrays[heads.state]).reshape(-1, 2, heads.kv, heads.size)
        # [kv head, row, query head within it, size]
        grouped = numpy_view(queries).reshape(len(queries), heads.kv, -1, heads.size).swapaxes(0, 1)
        grouped = np.ascontiguousarray(grouped) * np.float32(heads.scale)
        new_rows, output = numpy_view(fresh), np.empty_like(grouped)
        row = 0
        for seen, hidden in self._views[self.pools.layout.group_numbers[heads.state]]:
            count = len(hidden)
            own = slice(row, row + count)
            pool[seen[-count:]] = new_rows[own]
            keys, values = pool[seen].transpose(1, 2, 0, 3)
            scores = grouped[:, own].reshape(heads.kv, -1, heads.size) @ keys.swapaxes(1, 2)
            if count > 1:
                np.copyto(scores.reshape(heads.kv, count, -1, len(seen)), -np.inf, where=hidden)
            scores -= scores.max(axis=-1, keepdims=True)
            np.exp(scores, out=scores)
            mixed = scores @ values / scores.sum(axis=-1, keepdims=True)
            output[:, own] = mixed.reshape(heads.kv, count, -1, heads.size)
            row += count
        return from_numpy(output.swapaxes(0, 1))

"""The operations in plain MLX. They run everywhere, and are the kernels' specification."""

from collections.abc import Sequence
from functools import cache

import mlx.core as mx

from ...cache.arrays import from_numpy
from ...cache.pools import Pools
from ..layers.rope import Rope
from ..plan import Piece
from .addressing import page_table, slots, visibility
from .interface import Heads, Norm


class PlainOps:
    def __init__(self, pieces: Sequence[Piece], pools: Pools) -> None:
        self.pieces, self.pools = pieces, pools
        positions = mx.array([at for piece in pieces for at in range(piece.start, piece.end)])

        @cache
        def turns(rope: Rope) -> tuple[mx.array, mx.array]:
            return rope.turns(positions)

        self._turns = turns

    def add_norm(
        self, residual: mx.array, update: mx.array, norm: Norm
    ) -> tuple[mx.array, mx.array]:
        total = residual + update
        return total, mx.fast.rms_norm(total, norm.weight, norm.epsilon)

    def swiglu(self, gate_up: mx.array) -> mx.array:
        gate, up = mx.split(gate_up.astype(mx.float32), 2, axis=-1)
        return (gate * mx.sigmoid(gate) * up).astype(gate_up.dtype)

    def attend(self, qkv: mx.array, heads: Heads) -> mx.array:
        queries, keys, values = mx.split(
            mx.unflatten(qkv.astype(mx.float32), 1, (-1, heads.size)),
            [heads.queries, heads.queries + heads.kv],
            axis=1,
        )
        if heads.norms:
            queries, keys = (
                mx.fast.rms_norm(x, norm.weight.astype(mx.float32), norm.epsilon)
                for x, norm in zip((queries, keys), heads.norms, strict=True)
            )
        if heads.rope:
            queries, keys = self._rotate(queries, heads.rope), self._rotate(keys, heads.rope)
        fresh = mx.stack([keys, values], axis=1).astype(qkv.dtype)
        return self.store_and_attend(queries.astype(qkv.dtype), fresh, heads).flatten(1)

    def store_and_attend(self, queries: mx.array, fresh: mx.array, heads: Heads) -> mx.array:
        number = self.pools.layout.group_numbers[heads.state]
        group, pool = self.pools.layout.groups[number], self.pools.arrays[heads.state]

        def address(piece: Piece, start: int) -> tuple[mx.array, mx.array]:
            rows = slots(page_table(piece, number), group, start, piece.end)
            return mx.array(rows // group.page_tokens), mx.array(rows % group.page_tokens)

        # One scatter, before any read: a pool that a read still holds would be copied whole.
        pages, offsets = zip(*(address(piece, piece.start) for piece in self.pieces), strict=True)
        pool[mx.concatenate(list(pages)), mx.concatenate(list(offsets))] = fresh
        outputs: list[mx.array] = []
        row = 0
        for piece in self.pieces:
            seen = mx.moveaxis(pool[address(piece, group.first_visible(piece.start))], 0, 2)
            count = len(piece.tokens)
            output = mx.fast.scaled_dot_product_attention(
                queries[None, row : row + count].swapaxes(1, 2),
                seen[:1],
                seen[1:],
                scale=heads.scale,
                mask="causal" if group.window is None else from_numpy(visibility(piece, group)),
            )
            outputs.append(output[0].swapaxes(0, 1))
            row += count
        return mx.concatenate(outputs)

    def _rotate(self, x: mx.array, rope: Rope) -> mx.array:
        cos, sin = (each[:, None] for each in self._turns(rope))
        low, high = x[..., : rope.size // 2], x[..., rope.size // 2 : rope.size]
        turned = [low * cos - high * sin, high * cos + low * sin, x[..., rope.size :]]
        return mx.concatenate(turned, axis=-1)

"""Runs the kernels beside their plain versions, on a model's own weights and shapes."""

import random
from array import array
from collections.abc import Iterator, Sequence
from itertools import count

import mlx.core as mx

from ..cache.arrays import evaluate
from ..cache.layout import Group, Layout
from ..cache.pools import Pools
from .forward import FusedForward
from .kernels.library import Kernels
from .model import Model
from .ops.fused import FusedOps
from .ops.interface import Heads, Norm
from .ops.plain import PlainOps
from .ops.tables import build_tables, is_long
from .plan import Piece

# (start, length): a first token, a page's edge, a decode, rows with many long spans, a long piece.
_PROBES = ((0, 1), (16, 1), (150, 1), (4203, 8), (121, 135))
_PAST_PAGES = 8
_DECODING_PROBES = 3
# The largest error of any row, relative to the row's size: a few roundings of the type.
_TOLERANCES = {mx.float32: 1e-3, mx.float16: 1e-2, mx.bfloat16: 4e-2}


class KernelMismatchError(Exception):
    pass


def check_kernels(model: Model, kernels: Kernels, *, compiled: bool = True) -> None:
    """Raise unless every kernel that the model uses agrees with its plain version."""
    layout = Layout(model.states)
    pieces, pages = _probe_pieces(layout, model.vocab_size)
    ours, theirs = _noisy_pools(layout, pages), _noisy_pools(layout, pages)
    tokens = mx.array([token for piece in pieces for token in piece.tokens])
    evaluate(model.hidden(tokens, _ComparedOps(pieces, kernels, ours, theirs)))
    if compiled:
        # Compiling may reorder work, and MLX cannot see the pool writes.
        tokens, pieces = tokens[:_DECODING_PROBES], pieces[:_DECODING_PROBES]
        got, expected = (
            FusedForward(model, _noisy_pools(layout, pages), kernels, compiled=each).decode(
                tokens, pieces
            )
            for each in (True, False)
        )
        compare("the compiled step", got, expected)


def compare(what: str, got: mx.array, expected: mx.array) -> None:
    tolerance = _TOLERANCES[expected.dtype]
    got, expected = got.astype(mx.float32), expected.astype(mx.float32)
    sizes = mx.linalg.norm(expected, axis=-1)
    errors = mx.linalg.norm(got - expected, axis=-1)
    if not mx.all(errors <= tolerance * sizes).item():  # Also true of a NaN.
        worst = mx.max(errors / mx.maximum(sizes, 1e-30)).item()
        raise KernelMismatchError(f"{what} differs from its plain version by {worst:.2g}")


class _ComparedOps:
    """Gives the kernels' results, after comparing the first call of each kind."""

    def __init__(
        self, pieces: Sequence[Piece], kernels: Kernels, ours: Pools, theirs: Pools
    ) -> None:
        tables = build_tables(pieces, ours.layout, sum(len(piece.tokens) for piece in pieces))
        long_pieces = [piece for piece in pieces if is_long(piece)]
        self._fused = FusedOps(kernels, ours.layout, ours.arrays, tables, long_pieces)
        self._plain = PlainOps(pieces, theirs)
        self._ours, self._theirs = ours, theirs
        self._seen: set[tuple[object, ...]] = set()

    def add_norm(
        self, residual: mx.array, update: mx.array, norm: Norm
    ) -> tuple[mx.array, mx.array]:
        got = self._fused.add_norm(residual, update, norm)
        expected = self._plain.add_norm(residual, update, norm)
        # Every call: the first adds to zeros, which would hide a fault in the sum.
        compare("add_norm", mx.stack(list(got)), mx.stack(list(expected)))
        return got

    def swiglu(self, gate_up: mx.array) -> mx.array:
        got = self._fused.swiglu(gate_up)
        if self._is_new("swiglu", gate_up.shape):
            compare("swiglu", got, self._plain.swiglu(gate_up))
        return got

    def attend(self, qkv: mx.array, heads: Heads) -> mx.array:
        got = self._fused.attend(qkv, heads)
        group = self._ours.layout.group_numbers[heads.state]
        if self._is_new("attend", group, heads.queries, heads.scale, heads.rope, not heads.norms):
            expected = self._plain.attend(qkv, heads)
            evaluate(got, expected)
            stored = (pools.arrays[heads.state].flatten(2) for pools in (self._ours, self._theirs))
            compare("the pool write", *stored)
            compare("attention", got, expected)
        return got

    def _is_new(self, *kind: object) -> bool:
        is_new = kind not in self._seen
        self._seen.add(kind)
        return is_new


def _probe_pieces(layout: Layout, vocab_size: int) -> tuple[list[Piece], int]:
    """Pieces, and how many pages they need in each group. Their pasts share a few pages."""
    chance = random.Random(0)
    fresh_pages = [count(_PAST_PAGES) for _ in layout.groups]

    def table(group: Group, fresh: Iterator[int], start: int, end: int) -> bytes:
        written = group.pages_written(start, end)
        past = chance.choices(range(_PAST_PAGES), k=written.start)
        return array("i", past + [next(fresh) for _ in written]).tobytes()

    pieces = [
        Piece(
            start=start,
            tokens=chance.choices(range(vocab_size), k=length),
            tables=tuple(
                table(group, fresh, start, start + length)
                for group, fresh in zip(layout.groups, fresh_pages, strict=True)
            ),
        )
        for start, length in _PROBES
    ]
    return pieces, max(map(next, fresh_pages))


def _noisy_pools(layout: Layout, pages: int) -> Pools:
    pools = Pools(layout)
    for state, pool in pools.arrays.items():
        noise = mx.random.normal((pages, *pool.shape[1:]), key=mx.random.key(state))
        pools.arrays[state] = noise.astype(pool.dtype)
    evaluate(pools.arrays)
    return pools

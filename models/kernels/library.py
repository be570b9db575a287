"""How each kernel is launched: its constants, its groups and its outputs."""

import math

import mlx.core as mx

from ..ops.interface import Heads, Norm
from ..ops.tables import SPARE_SPANS, GroupTables, power_of_two_above
from .dialect import LANES, Dialect, Kernel

_WARPS = 4
_NORM_WARPS = 8
_LOAD_BYTES = 16
# More query heads at once would not fit a lane's registers, or Apple's 32 KiB of group memory.
_MOST_HEADS_TOGETHER = 4
_MOST_ELEMENTS_TOGETHER = 1024

_SIGNATURES = {
    "add_norm": ("residual update weight", "total normed"),
    "swiglu": ("gate_up", "gated"),
    "rotate_and_store": ("qkv query_norm key_norm cosines sines slots pool", "queries"),
    "attend": ("queries pool pages spans", "partials"),
    "merge_spans": ("partials bounds", "attended"),
    "gather": ("after pool pages extent", "keys values"),
}


class Kernels:
    def __init__(self, dialect: Dialect) -> None:
        self.dialect = dialect
        self._made: dict[tuple[object, ...], Kernel] = {}

    def add_norm(
        self, residual: mx.array, update: mx.array, norm: Norm
    ) -> tuple[mx.array, mx.array]:
        (rows, width), dtype = residual.shape, residual.dtype
        kernel = self._kernel(
            "add_norm",
            dtype,
            WARPS=_NORM_WARPS,
            WIDTH=width,
            PACK=_pack(width, dtype),
            EPSILON=float(norm.epsilon),
        )
        total, normed = kernel(
            [residual, update, norm.weight], (rows, 1), [((rows, width), dtype)] * 2
        )
        return total, normed

    def swiglu(self, gate_up: mx.array) -> mx.array:
        rows, width, dtype = gate_up.shape[0], gate_up.shape[1] // 2, gate_up.dtype
        pack = _pack(width, dtype)
        kernel = self._kernel("swiglu", dtype, WARPS=_WARPS, WIDTH=width, PACK=pack)
        groups = (rows, math.ceil(width / (pack * _WARPS * LANES)))
        return kernel([gate_up], groups, [((rows, width), dtype)])[0]

    def rotate_and_store(
        self,
        qkv: mx.array,
        heads: Heads,
        turns: tuple[mx.array, mx.array] | None,
        slots: mx.array,
        pool: mx.array,
    ) -> mx.array:
        """The queries, [rows, heads, size]. Whatever reads the stored rows must take them."""
        kernel = self._kernel(
            "rotate_and_store",
            qkv.dtype,
            WARPS=_WARPS,
            QUERIES=heads.queries,
            KV=heads.kv,
            SIZE=heads.size,
            ROTATED=heads.rope.size if heads.rope else 0,
            NORMED=heads.norms is not None,
            EPSILON=float(heads.norms[0].epsilon if heads.norms else 0),
        )
        unread = (qkv, qkv)
        norms = [norm.weight for norm in heads.norms] if heads.norms else unread
        rows = qkv.shape[0]
        return kernel(
            [qkv, *norms, *(turns or unread), slots, pool],
            (rows, math.ceil((heads.queries + 2 * heads.kv) / _WARPS)),
            [((rows, heads.queries, heads.size), qkv.dtype)],
        )[0]

    def attend(
        self, queries: mx.array, rows: int, heads: Heads, pool: mx.array, tables: GroupTables
    ) -> mx.array:
        """Attention for the first `rows` queries, [rows, heads * size]."""
        dtype, spans = queries.dtype, rows + SPARE_SPANS
        pack = _pack(heads.size, dtype)
        sharing = heads.queries // heads.kv
        most = min(_MOST_HEADS_TOGETHER, max(1, _MOST_ELEMENTS_TOGETHER // heads.size))
        together = max(count for count in range(1, most + 1) if sharing % count == 0)
        attend = self._kernel(
            "attend",
            dtype,
            WARPS=_WARPS,
            QUERIES=heads.queries,
            KV=heads.kv,
            SIZE=heads.size,
            PAGE=pool.shape[1],
            PACK=pack,
            TEAM=min(LANES, power_of_two_above(heads.size // pack)),
            TOGETHER=together,
            SCALE=float(heads.scale),
        )
        (partials,) = attend(
            [queries, pool, tables["pages"], tables["spans"]],
            (heads.queries // together, spans),
            [((spans, heads.queries, heads.size + 2), mx.float32)],
        )
        merge = self._kernel(
            "merge_spans", dtype, WARPS=_WARPS, QUERIES=heads.queries, SIZE=heads.size
        )
        return merge(
            [partials, tables["bounds"]],
            (rows, heads.queries),
            [((rows, heads.queries * heads.size), dtype)],
        )[0]

    def gather(
        self,
        queries: mx.array,
        heads: Heads,
        pool: mx.array,
        pages: mx.array,
        extent: mx.array,
        count: int,
    ) -> tuple[mx.array, mx.array]:
        """Keys and values, [1, kv, count, size]. `extent` holds first token, end and `count`."""
        kernel = self._kernel(
            "gather",
            pool.dtype,
            WARPS=_WARPS,
            KV=heads.kv,
            SIZE=heads.size,
            PAGE=pool.shape[1],
            PACK=_pack(heads.size, pool.dtype),
        )
        output = ((1, heads.kv, count, heads.size), pool.dtype)
        keys, values = kernel([queries, pool, pages, extent], (count, 1), [output] * 2)
        return keys, values

    def _kernel(self, name: str, dtype: mx.Dtype, **constants: float) -> Kernel:
        key = (name, dtype, *constants.values())
        if key not in self._made:
            inputs, outputs = (names.split() for names in _SIGNATURES[name])
            self._made[key] = Kernel(self.dialect, name, inputs, outputs, dtype, constants)
        return self._made[key]


def _pack(width: int, dtype: mx.Dtype) -> int:
    """The most elements that one load can take while rows of `width` stay aligned."""
    return math.gcd(width, _LOAD_BYTES // dtype.size)

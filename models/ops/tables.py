"""A step's pieces as the integer arrays that the kernels read.

Attention takes one of two roads. Rows of short pieces read the pages where they lie, each cut into
spans of about equal length so that a ragged batch loads the GPU evenly. A long piece has its keys
gathered for MLX's own attention, which uses the matrix units. Short pieces must come first.

The arrays' shapes depend only on the row count and on a power of two, so few shapes get compiled.
"""

from collections.abc import Sequence
from typing import TypedDict

import mlx.core as mx
import numpy as np
from numpy.typing import ArrayLike

from ...cache.layout import Group, Layout
from ..plan import Piece
from .addressing import page_table, slots

SPARE_SPANS = 128  # Beyond one for each row.
_SPAN_MULTIPLE = 64
_SHORT_ROWS = 8
_SHORT_READS = 2**15  # Rows times context.
_SMALLEST_PAGE_TABLE = 2**12
# Metal puts shorter inputs in another address space, and so compiles the kernel again.
_SMALLEST_INPUT = 8


class GroupTables(TypedDict):
    slots: mx.array  # For each row, where its key and value go; -1 for padding.
    pages: mx.array  # The short pieces' page tables, end to end.
    spans: mx.array  # Fours: row, where its page table starts, first token, end.
    bounds: mx.array  # Row r owns spans bounds[r] to bounds[r + 1].


class Tables(TypedDict):
    positions: mx.array
    groups: list[GroupTables]


def is_long(piece: Piece) -> bool:
    return len(piece.tokens) > _SHORT_ROWS and len(piece.tokens) * piece.end > _SHORT_READS


def power_of_two_above(count: int) -> int:
    return 1 << (count - 1).bit_length()


def padded(values: ArrayLike, length: int = 0, fill: int = 0) -> mx.array:
    flat = np.ravel(values)
    array = np.full(max(length, len(flat), _SMALLEST_INPUT), fill, np.int32)
    array[: len(flat)] = flat
    return mx.array(array)


def build_tables(pieces: Sequence[Piece], layout: Layout, rows: int) -> Tables:
    """`rows` may exceed the pieces' own; the rest are padding that reads and writes nothing."""
    positions = [at for piece in pieces for at in range(piece.start, piece.end)]
    return Tables(
        positions=padded(positions, rows),
        groups=[_group_tables(pieces, n, group, rows) for n, group in enumerate(layout.groups)],
    )


def _group_tables(pieces: Sequence[Piece], number: int, group: Group, rows: int) -> GroupTables:
    written = [slots(page_table(piece, number), group, piece.start, piece.end) for piece in pieces]
    short = [piece for piece in pieces if not is_long(piece)]
    pages = np.frombuffer(b"".join(piece.tables[number] for piece in short), np.int32)
    reads: list[tuple[int, int, int]] = []
    table_start = 0
    for piece in short:
        for position in range(piece.start, piece.end):
            reads.append((table_start, group.first_visible(position), position + 1))
        table_start += len(page_table(piece, number))

    total = sum(end - first for _, first, end in reads)
    length = -(-total // (SPARE_SPANS * _SPAN_MULTIPLE)) * _SPAN_MULTIPLE
    spans: list[int] = []
    bounds = [0]
    for row, (table_start, first, end) in enumerate(reads):
        for start in range(first, end, length):
            spans += (row, table_start, start, min(start + length, end))
        bounds.append(len(spans) // 4)

    short_rows = rows - sum(len(piece.tokens) for piece in pieces if is_long(piece))
    return GroupTables(
        slots=padded(np.concatenate(written), rows, fill=-1),
        pages=padded(pages, max(_SMALLEST_PAGE_TABLE, power_of_two_above(len(pages)))),
        spans=padded(spans, 4 * (short_rows + SPARE_SPANS)),
        bounds=padded(bounds, short_rows + 1, fill=bounds[-1]),
    )

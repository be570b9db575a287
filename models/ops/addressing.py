"""Where a piece's tokens lie in a group's pool."""

import numpy as np
from numpy.typing import NDArray

from ...cache.layout import Group
from ..plan import Piece

Indexes = NDArray[np.int32]


def page_table(piece: Piece, group_number: int) -> Indexes:
    return np.frombuffer(piece.tables[group_number], np.int32)


def slots(table: Indexes, group: Group, start: int, end: int) -> Indexes:
    """The rows of a pool, counted across its pages, that hold tokens `start` to `end`."""
    places, offsets = np.divmod(np.arange(start, end, dtype=np.int32), group.page_tokens)
    return table[places] * group.page_tokens + offsets


def visibility(piece: Piece, group: Group) -> NDArray[np.bool_]:
    """[queries, keys]: what each token sees, of the keys from the first that any of them sees."""
    keys = np.arange(group.first_visible(piece.start), piece.end)
    age = np.arange(piece.start, piece.end)[:, None] - keys
    return (age >= 0) & (age < (group.window or piece.end))

"""Sequences that wait for admission. A step looks at only a few, however many there are."""

from bisect import bisect_left, insort

from .sequence import Sequence

_FRONT = 32
_Key = tuple[int, ...]


class Waiting:
    def __init__(self) -> None:
        # In order of rank, and of priority and then tokens to compute. A rank is unique.
        self._orders: tuple[list[tuple[_Key, Sequence]], ...] = [], []
        self._keys: dict[Sequence, tuple[_Key, _Key]] = {}

    def add(self, sequence: Sequence) -> None:
        keys = sequence.rank, (sequence.request.priority, sequence.gap, *sequence.rank)
        self._keys[sequence] = keys
        for order, key in zip(self._orders, keys, strict=True):
            insort(order, (key, sequence))

    def discard(self, sequence: Sequence) -> None:
        for order, key in zip(self._orders, self._keys.pop(sequence, ()), strict=False):
            del order[bisect_left(order, (key,))]

    def front(self) -> list[Sequence]:
        """The first in rank and the shortest."""
        return list(dict.fromkeys(each for order in self._orders for _, each in order[:_FRONT]))

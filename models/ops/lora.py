"""LoRA adapters on the device, and the operations of a step in which some row has one.

Adapters are numbered by slots. A step takes its rows' slots as data, so every mix of adapters runs
the same compiled or recorded step. Slot 0 is for rows without any.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import count
from typing import Any

import mlx.core as mx
import numpy as np
from numpy.typing import NDArray

from ...cache.arrays import evaluate, from_numpy, numpy_view
from ..plan import MAX_LIVE_ADAPTERS, Chunk
from .addressing import Indexes
from .interface import RowOps
from .linear import Linear
from .rowwise import Activation

# An adapter adds `x @ a.T @ b` to a matrix's product: a is [rank, inputs] and b [rank, outputs].
LowRank = tuple[mx.array, mx.array]
TILE_COLUMNS = 1024


@dataclass(frozen=True, eq=False)
class LoraWeights:
    """Every adapter's `LowRank` for one matrix, one after another along the ranks."""

    a: mx.array
    b: mx.array
    slots: Indexes  # The slot of each rank.
    # Whether each rank changes each tile of the outputs. In a joined matrix, most change few.
    reaches: NDArray[np.bool_]

    @cached_property
    def owners(self) -> mx.array:
        return from_numpy(self.slots)

    @cached_property
    def spans(self) -> mx.array:
        """Two for each slot: its first rank, and the end of its ranks."""
        return self._spans(np.ones((len(self.slots), 1), np.bool_))

    @cached_property
    def tile_spans(self) -> mx.array:
        """Likewise for each slot and tile, of the ranks that reach that tile."""
        return self._spans(self.reaches)

    def of_slots(self, slots: Sequence[int]) -> "LoraWeights | None":
        """A copy with only these adapters, unless that is all or none of them."""
        kept = np.flatnonzero(np.isin(self.slots, slots))
        if len(kept) in (0, len(self.slots)):
            return self if len(kept) else None
        ranks = from_numpy(kept.astype(np.int32))
        return LoraWeights(self.a[ranks], self.b[ranks], self.slots[kept], self.reaches[kept])

    def _spans(self, reaches: NDArray[np.bool_]) -> mx.array:
        spans = np.zeros((1 + MAX_LIVE_ADAPTERS, reaches.shape[1], 2), np.int32)
        starts, ranks = np.flatnonzero(np.diff(self.slots, prepend=0)), np.indices(reaches.shape)[0]
        firsts = np.minimum.reduceat(np.where(reaches, ranks, len(ranks)), starts)
        ends = np.maximum.reduceat(np.where(reaches, ranks + 1, 0), starts)
        spans[self.slots[starts]] = np.stack([firsts, ends], axis=-1)
        return from_numpy(spans.ravel())


class AdapterBank:
    """It changes one matrix at a time, so a change needs little more memory than its result."""

    def __init__(self) -> None:
        self.weights: dict[Linear, LoraWeights] = {}
        self.uses_kernel = False  # It is set once the kernel has passed its check.
        self._slots: dict[str | None, int] = {None: 0}

    def add(self, key: str, updates: dict[Linear, LowRank]) -> None:
        """It empties `updates`."""
        self._drop_unowned()  # A removal may have run out of memory, and its slot is free.
        slot = self._slots[key] = next(n for n in count() if n not in self._slots.values())
        assert slot <= MAX_LIVE_ADAPTERS
        while updates:
            linear, (a, b) = updates.popitem()
            slots, tiles = np.full(len(a), slot, np.int32), range(0, b.shape[1], TILE_COLUMNS)
            reaches = np.logical_or.reduceat(numpy_view(b != 0), tiles, axis=1)
            if old := self.weights.get(linear):
                a, b = mx.concatenate([old.a, a]), mx.concatenate([old.b, b])
                slots = np.concatenate([old.slots, slots])
                reaches = np.concatenate([old.reaches, reaches])
            evaluate(a, b)
            self.weights[linear] = LoraWeights(a, b, slots, reaches)

    def remove(self, *keys: str) -> None:
        for key in keys:
            self._slots.pop(key, None)
        self._drop_unowned()

    def slots_of(self, chunks: Sequence[Chunk], rows: int) -> Indexes | None:
        """None if no row has an adapter. Rows after the chunks' own are padding."""
        if not any(chunk.adapter for chunk in chunks):
            return None
        slots = [self._slots[chunk.adapter] for chunk in chunks for _ in chunk.tokens]
        return np.array(slots + [0] * (rows - len(slots)), np.int32)

    def _drop_unowned(self) -> None:
        owned = list(self._slots.values())
        for linear in list(self.weights):
            if kept := self.weights[linear].of_slots(owned):
                evaluate(kept.a, kept.b)
                self.weights[linear] = kept
            else:
                del self.weights[linear]


class AdaptedOps:
    """A step's operations, in which `linear` adds each row's adapter. This is the plain version."""

    def __init__(
        self,
        ops: RowOps,
        weights: Mapping[Linear, LoraWeights],
        slots: mx.array,
        present: Sequence[int] | None = None,
    ) -> None:
        """A step that is built anew each time names the slots that are `present`, to save work."""
        self._ops, self._weights, self._slots, self._present = ops, weights, slots, present

    def __getattr__(self, name: str) -> Any:
        return getattr(self._ops, name)

    def linear(
        self, x: mx.array, weights: Linear, activation: Activation | None = None
    ) -> mx.array:
        lora = self._weights.get(weights)
        if lora and self._present is not None:
            lora = lora.of_slots(self._present)
        if not lora:
            return self._ops.linear(x, weights, activation)
        return self.add_lora(x, self._ops.linear(x, weights), lora, activation)

    def add_lora(
        self, x: mx.array, y: mx.array, lora: LoraWeights, activation: Activation | None
    ) -> mx.array:
        """`y` plus each row's own update of `x`, and then any activation."""
        is_own = self._slots[: len(x), None] == lora.owners
        return self._activated(y + mx.where(is_own, x @ lora.a.T, 0) @ lora.b, activation)

    def _activated(self, y: mx.array, activation: Activation | None) -> mx.array:
        return self._ops.activate(y, activation) if activation else y


def distinct(slots: Indexes) -> list[int]:
    return np.unique(slots).tolist()

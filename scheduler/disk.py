"""Joins the disk tier to an engine."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from ..cache.disk.folder import Folder, key_of
from ..cache.disk.format import VERSION, PageBytes
from ..cache.disk.store import Store
from ..cache.pools import Pools
from ..models.plan import Plan
from .engine import Engine
from .gate import DiskGate
from .messages import DiskOrder


class _PoolStorage:
    def __init__(self, pools: Pools, apply_resizes: Callable[[], object]) -> None:
        self._pools, self._apply_resizes = pools, apply_resizes

    def copy_out(self, group: int, pages: Sequence[int]) -> PageBytes:
        self._apply_resizes()
        return self._pools.copy_out(group, pages)

    def copy_in(self, group: int, pages: Sequence[int], contents: PageBytes) -> None:
        self._apply_resizes()
        self._pools.copy_in(group, pages, contents)


def open_gate(
    order: DiskOrder, engine: Engine, numerics: str, wake: Callable[[], None]
) -> DiskGate:
    """`numerics` names the back end and the operations, each of which rounds in its own way."""
    parts: Any = engine
    runner, identity, cache = parts._runner, parts.scheduler._identity, engine.scheduler.cache
    storage = _PoolStorage(
        runner._forward._pools, lambda: runner.launch(Plan([], cache.take_resizes()))
    )
    for group in range(len(cache.layout.groups)):  # A GPU compiles each copy on first use.
        storage.copy_in(group, [0], storage.copy_out(group, [0]))
    key = key_of(f"{VERSION} {numerics} {identity}")
    folder = Folder(Path(order.folder), key, order.model, order.most_bytes, order.free_floor)
    store = Store(folder, cache.layout, wake)
    store.open()
    return DiskGate(engine.scheduler, identity, store, storage)

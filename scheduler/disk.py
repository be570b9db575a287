"""Joins the disk tier to an engine."""

from collections.abc import Callable, Sequence
from pathlib import Path

from ..cache.disk.folder import Folder, key_of
from ..cache.disk.format import VERSION, PageBytes
from ..cache.disk.store import Store
from ..models.runner import Runner
from .engine import Engine
from .gate import DiskGate
from .messages import DiskOrder


class _PoolStorage:
    def __init__(self, engine: Engine) -> None:
        assert isinstance(engine.runner, Runner)
        self._engine, self._pools = engine, engine.runner.pools

    def apply_resizes(self) -> None:
        self._engine.apply_resizes()

    def copy_out(self, group: int, pages: Sequence[int]) -> PageBytes:
        self._engine.apply_resizes()
        return self._pools.copy_out(group, pages)

    def copy_in(self, group: int, pages: Sequence[int], contents: PageBytes) -> None:
        self._engine.apply_resizes()
        self._pools.copy_in(group, pages, contents)


def open_gate(
    order: DiskOrder, engine: Engine, numerics: str, wake: Callable[[], None]
) -> DiskGate:
    """`numerics` names the back end and the operations, each of which rounds in its own way."""
    scheduler, storage = engine.scheduler, _PoolStorage(engine)
    layout = scheduler.cache.layout
    for group in range(len(layout.groups)):  # A GPU compiles each copy on first use.
        storage.copy_in(group, [0], storage.copy_out(group, [0]))
    key = key_of(f"{VERSION} {numerics} {scheduler.identity}")
    folder = Folder(Path(order.folder), key, order.model, order.most_bytes, order.free_floor)
    store = Store(folder, layout, wake)
    store.open()
    return DiskGate(scheduler, store, storage)

"""Unloads a model's vision tower, whose memory is borrowed from the caches."""

import math
from collections.abc import Callable
from typing import NoReturn

import structlog
import trio
from trio.lowlevel import ParkingLot

from ...scheduler.protocol import UnloadTower
from ..generation.output import Generation
from .base_client import ModelClient

NO_ROOM_FOR_TOWER = "the memory budget has no room for its vision tower; raise memory_budget"
_IDLE_SECONDS = 600.0
_log = structlog.get_logger()


class Tower:
    def __init__(
        self, model: ModelClient[Generation], changes: ParkingLot, may_be_busy: Callable[[], bool]
    ) -> None:
        self._model, self._changes, self._may_be_busy = model, changes, may_be_busy
        self.used_at = model.used_at
        self.has_room = True  # Beside the pinned models, with the least cache.
        self.is_granted = False  # The caches have freed `tower_bytes`.

    async def unload_when_idle(self) -> NoReturn:
        model = self._model
        while True:
            deadline = self.used_at + _IDLE_SECONDS
            if not model.tower_bytes or any(each.request.images for each in model.active_requests):
                deadline = math.inf
            with trio.move_on_at(deadline) as waiting:
                await self._changes.park()
            if waiting.cancelled_caught and not self.unload("idle"):
                self.used_at = trio.current_time()

    def unload(self, reason: str) -> bool:
        """Unless an image may be on its way through it. Other models get its memory once freed."""
        model = self._model
        if not model.tower_bytes or self._may_be_busy():
            return False
        model.call(UnloadTower(), freed_bytes=model.tower_bytes)
        model.tower_bytes = 0
        _log.info("vision tower unloaded", model=model.name, reason=reason)
        self._changes.unpark_all()
        return True

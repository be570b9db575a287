"""Sends a worker the pixels of images: new ones at once, and others only when it asks for them.

Each image that is announced or asked for is answered once, with no data if it cannot be had. The
worker waits for that, and asks again if it still needs the image.

A reply that has begun can need an image again, having lost its pages. Its client could not retry,
so if the tower has no room for now, the request is taken from the worker until it has.
"""

from collections.abc import Callable, Collection, Iterable
from typing import Protocol

import structlog
import trio
from trio.lowlevel import ParkingLot

from ...scheduler.protocol import Pixels
from ..errors import RequestError, internal_error
from ..generation.output import Generation
from .budget import memory_will_come
from .process import WorkerProcess

_PART_BYTES = 2**18
_UNASKED_BYTES = 2**24  # For one request. The worker asks for the rest while it encodes these.
_log = structlog.get_logger()


class ReserveTower(Protocol):
    async def __call__(self, generation: Generation, key: bytes, *, before_busy: bool) -> None:
        """Returns when the worker has the memory to encode this image of the request."""


class PixelSender:
    def __init__(
        self,
        requests: Collection[Generation],
        reserve_tower: ReserveTower,
        end: Callable[[Generation, RequestError], None],
        resend: Callable[[Generation], None],
    ) -> None:
        """`resend` is told each request that has entered or left `waiting`."""
        self._requests, self._reserve_tower, self._end = requests, reserve_tower, end
        self._resend = resend
        self.waiting: dict[Generation, trio.CancelScope] = {}  # For room for the tower.
        self._owed: dict[bytes, None] = {}  # Hashes, in order. The first may be under way.
        self._sender = ParkingLot()

    @property
    def is_busy(self) -> bool:
        return bool(self._owed)

    def offer(self, generation: Generation, worker: WorkerProcess) -> None:
        """Before a request is sent: announce its new images, which no cache is likely to hold."""
        if generation.is_offered:
            return
        generation.is_offered, room = True, _UNASKED_BYTES
        for media in generation.request.prompts[0].media:
            is_new = generation.request.images[media.hash].is_new and media.hash not in self._owed
            if is_new and (room := room - media.pixel_bytes) >= 0:
                worker.send(Pixels(media.hash))
                self.ask([media.hash])

    def ask(self, hashes: Iterable[bytes]) -> None:
        for each in hashes:
            self._owed[each] = None
            self._sender.unpark_all()

    def forget(self, generation: Generation) -> None:
        if wait := self.waiting.pop(generation, None):
            wait.cancel()

    def clear(self) -> None:
        """The worker is gone."""
        self._owed.clear()
        self.waiting.clear()

    async def send_forever(self, worker: WorkerProcess) -> None:
        async with trio.open_nursery() as waits:
            while True:
                while not self._owed:
                    await self._sender.park()
                pixels = await self._pixels_of(key := next(iter(self._owed)), waits)
                for start in range(0, len(pixels), _PART_BYTES):
                    worker.send(Pixels(key, pixels[start : start + _PART_BYTES]))
                    await worker.drain()
                worker.send(Pixels(key, is_last=True))
                del self._owed[key]

    async def _pixels_of(self, key: bytes, waits: trio.Nursery) -> bytes:
        """Nothing if every request with this image has ended, or now ends or waits for it."""
        having = [each for each in self._requests if key in each.request.images]
        # The worker does not say who needs it. If a begun reply does too, it will ask again.
        for generation in [each for each in having if not _has_begun(each)] or having:
            if generation not in self._requests or generation in self.waiting:
                continue
            try:
                await self._reserve_tower(generation, key, before_busy=False)
                return await generation.request.images[key].pixels()
            except RequestError as error:
                may_wait = _has_begun(generation) and generation in self._requests
                if may_wait and memory_will_come(error):
                    self.waiting[generation] = wait = trio.CancelScope()
                    self._resend(generation)
                    waits.start_soon(self._await_tower, generation, key, wait)
                else:
                    self._end(generation, error)
            except Exception as error:  # This task serves every other request of the model too.
                _log.error("reading an image failed", request=generation.id, exc_info=error)
                self._end(generation, internal_error(generation.id))
        return b""

    async def _await_tower(
        self, generation: Generation, key: bytes, wait: trio.CancelScope
    ) -> None:
        _log.info("waiting for the vision tower's memory", request=generation.id)
        with wait:
            try:
                await self._reserve_tower(generation, key, before_busy=True)
            except RequestError as error:
                self._end(generation, error)
        if self.waiting.pop(generation, None):
            self._resend(generation)


def _has_begun(generation: Generation) -> bool:
    return any(choice.tokens for choice in generation.choices)

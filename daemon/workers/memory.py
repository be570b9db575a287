"""Keeps the loaded models within the memory budget.

Memory that is taken from one cache is granted to another only once its worker has freed it.

A vision tower borrows from the caches, from the first image until it is idle or they need the room.
So it changes no model's context limit.
"""

from bisect import bisect_right
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import NoReturn, TypeVar

import structlog
import trio
from trio.lowlevel import ParkingLot

from ...models.plan import Media, Prompt
from ...scheduler.probe_messages import MemoryEstimate
from ..config.settings import Settings
from ..errors import RequestError
from ..generation.output import Generation
from ..generation.request import GenerationRequest
from ..units import format_size
from .budget import (
    Demand,
    Reservation,
    admit,
    cache_room,
    divide,
    kv_budget,
    lacks_memory,
    least_cache,
    memory_will_come,
    spare_bytes,
    tower_overflow,
    tower_refusal,
)
from .client import TOKENS_AHEAD, LoadedModel
from .host import ModelHost
from .kinds import Model

_POLL_SECONDS = 0.25  # A growing reply wakes nobody, so it is polled.
_PAUSE_SECONDS = 0.01  # So that a burst of requests causes one rebalance.
_BUSY_SECONDS = 300.0  # A limit, since one of their requests may be waiting for memory too.
_T = TypeVar("_T")
_log = structlog.get_logger()


class MemoryManager:
    def __init__(
        self, settings: Settings, hosts: Mapping[str, ModelHost], changes: ParkingLot
    ) -> None:
        self._settings, self._hosts, self._changes = settings, hosts, changes
        self._device_bytes = 0
        self.backend = ""  # Until the device is measured.
        self._reserving = trio.StrictFIFOLock()
        self._idle_task = ParkingLot()
        # What models will hold once busy ones have made way. Only admissions count it.
        self._promised: dict[str, Reservation] = {}
        # Likewise, but only those that do not go before busy models, so no two wait for each other.
        self._awaited_towers: list[tuple[ModelHost, int]] = []

    @property
    def budget(self) -> int:
        """0 until a model has been inspected, which is when the device is measured."""
        return self._settings.memory_budget or self._device_bytes

    def measure(self, estimate: MemoryEstimate) -> None:
        """Only once: on CUDA the figure is what is free, which our own workers then lower."""
        self._device_bytes = self._device_bytes or estimate.memory_bytes
        self.backend = estimate.backend

    def kv_budget(self, host: ModelHost) -> int:
        if not (own := _reservation(host)).cache_bytes:  # An encoder has no cache.
            return 0
        pinned = [_reservation(each) for each in self._residents() if each.is_pinned]
        most = kv_budget(self.budget, own, pinned)
        return max(own.cache_bytes, min(most, host.max_cache_bytes or most))

    def staying_beside(self, host: ModelHost, *, at_start: bool) -> list[Reservation]:
        """What the models hold that could not be evicted for it."""
        others = (_present_need(each) for each in self._residents() if each is not host)
        return [each for each in others if each.obstacle or at_start]

    async def reserve(self, host: ModelHost, estimate: MemoryEstimate, *, at_start: bool) -> None:
        """Returns when the memory is free: others have been evicted, or their caches shrunk."""
        self.measure(estimate)
        async with self._reserving:
            own = Reservation.of(host.name, estimate, host.kv_cache)
            others = self._needs_beside(own)
            if at_start:
                others = [replace(each, obstacle="named at start") for each in others]
            await self._evict(admit(self.budget, own, others), host)
            host.estimate = estimate
            await self._shrink_caches()

    async def reserve_before_busy(self, host: ModelHost, estimate: MemoryEstimate) -> None:
        """Likewise, but a busy model in its way is evicted too, when its requests have ended."""

        async def promise() -> list[ModelHost]:
            async with self._reserving:
                own = Reservation.of(host.name, estimate, host.kv_cache)
                evicted = self._unload_busy_too(own, host)
                self._promised[host.name] = replace(own, obstacle="busy")
                return evicted

        evicted = await _until_there_is_room(host, promise)
        # Without the lock, which their requests may need for a tower or an adapter.
        try:
            with trio.fail_after(_BUSY_SECONDS):
                await self._await_gone(evicted)
        except trio.TooSlowError:
            message = "busy models have not made room in the memory budget; try again"
            raise lacks_memory(message, is_temporary=True) from None
        finally:
            del self._promised[host.name]
        host.estimate = estimate
        await self._shrink_caches()

    async def reserve_tower(
        self, host: ModelHost, generation: Generation, key: bytes, *, before_busy: bool
    ) -> None:
        """Like either of those, for encoding the request's image with this hash."""
        model = host.model
        assert isinstance(model, LoadedModel)
        assert model.ready.tower
        places = ((own, each) for own in generation.request.prompts for each in own.media)
        prompt, media = next(pair for pair in places if pair[1].hash == key)
        size = model.ready.tower.bytes_for(media)
        # A reply that has outgrown the room beside the tower would wait for itself.
        waits = before_busy and self._could_hold(
            host, size, max(model.cache_needs(generation), default=0)
        )

        async def attempt() -> None:
            if size <= model.tower_bytes and model.tower.is_granted:
                return
            async with self._reserving:
                own = _plus(_present_need(host), max(size, model.tower_bytes))
                others = self._needs_beside(own, before_busy=waits)
                if self._fits_beside_obstacles(own, others):
                    await self._evict(admit(self.budget, own, others), host)
                    await self._grant_tower(model, size)
                    return
                self._check_length(host, model, prompt, media, TOKENS_AHEAD)
                need = model.ready.footprint.peak_bytes(len(prompt.tokens), prompt.longest_span)
                alone = replace(own, cache_bytes=max(need, _reservation(host).cache_bytes))
                if waits and not host.is_evicted:
                    with suppress(RequestError):  # Long requests or other towers are in the way.
                        self._unload_busy_too(own, host)
                raise tower_refusal(self.budget, alone, size, others)

        if not waits:
            await attempt()
            return
        self._awaited_towers.append(claim := (host, size))
        try:
            await _until_there_is_room(host, attempt)
        finally:
            self._awaited_towers.remove(claim)

    async def reserve_adapter(self, host: ModelHost, size: int) -> None:
        """Likewise. Unlike a tower, an adapter counts as weights, so it may lower the context."""
        assert host.model
        async with self._reserving:
            own = _plus(_present_need(host), host.tower_bytes + size)
            await self._evict(admit(self.budget, own, self._needs_beside(own)), host)
            host.model.adapter_bytes += size
            try:
                await self._shrink_caches()
            except trio.Cancelled:
                host.model.adapter_bytes -= size
                raise

    def check_new_images(self, model: LoadedModel, request: GenerationRequest) -> None:
        """They will need the tower, and an overflow is best told before a stream has begun."""
        host, ahead = self._hosts.get(model.name), min(request.params.max_tokens, TOKENS_AHEAD)
        for prompt in request.prompts:
            new = [each for each in prompt.media if request.images[each.hash].is_new]
            if new and host and host.model is model:
                self._check_length(host, model, prompt, max(new, key=lambda m: m.length), ahead)

    async def run(self) -> NoReturn:
        """Rebalances as requests come and grow, but only while a model may run short."""
        while True:
            while not self._is_contended():
                await self._idle_task.park()
            with trio.CancelScope() as waiting:
                if any(model.active_requests for model in self._models()):
                    waiting.relative_deadline = _POLL_SECONDS
                await self._changes.park()
            await trio.sleep(_PAUSE_SECONDS)
            self.rebalance()

    def rebalance(self) -> None:
        residents = self._residents()
        self._unload_towers_unless_room()
        weights = [_plus(_reservation(host), host.tower_bytes) for host in residents]
        room = cache_room(self.budget, weights)
        room -= sum(_reservation(host).cache_bytes for host in residents if not host.model)
        loaded = [(host, host.model) for host in residents if host.model]
        for host, model in loaded:
            _set_kv_budget(host, model, self.kv_budget(host))
            if isinstance(model, LoadedModel) and model.ready.tower:
                model.tower.has_room = self._could_hold(host, model.ready.tower.fixed_bytes)
        demands = [_demand(host, model) for host, model in loaded]
        for (_, model), demand, share in zip(loaded, demands, divide(room, demands), strict=True):
            free = room - sum(other.kv_bytes_promised for _, other in loaded if other is not model)
            model.grant(min(share, max(free, demand.granted, demand.minimum)))
        self._evict_for_long_requests(residents)
        self._idle_task.unpark_all()

    def evict_to_fit(self) -> None:
        """After the budget has been lowered. Busy models go last, when their requests end."""
        staying = [host for host in self._residents() if not host.unload_reason]
        for host in [each for each in staying if not each.is_pinned]:
            if spare_bytes(self.budget, [_reservation(each) for each in staying]) < 0:
                host.unload("over the memory budget")
                staying.remove(host)

    async def _grant_tower(self, model: LoadedModel, size: int) -> None:
        model.tower_bytes, model.tower.is_granted = max(size, model.tower_bytes), False
        _log.info("vision tower reserved", model=model.name, memory=format_size(size))
        await self._shrink_caches()
        model.tower.is_granted = True

    def _check_length(
        self, host: ModelHost, model: LoadedModel, prompt: Prompt, media: Media, ahead: int
    ) -> None:
        """Raises if only a shorter prompt would fit beside the tower, with `ahead` more tokens."""
        if not (tower := model.ready.tower):
            return
        own = _plus(_reservation(host), tower.bytes_for(media))
        pinned = [_reservation(each) for each in self._residents() if each.is_pinned]
        if not own.cache_bytes <= (room := kv_budget(self.budget, own, pinned)) < model.kv_budget:
            return  # The tower has no room at all, or takes none from the cache.
        peak_bytes, tokens = model.ready.footprint.peak_bytes, len(prompt.tokens)
        lengths = range(1, min(tokens + ahead, model.context_limit) + 1)
        longest = bisect_right(lengths, room, key=lambda n: peak_bytes(n, prompt.longest_span))
        if longest < len(lengths) and longest - ahead > media.length:
            raise tower_overflow(longest - ahead, tokens)

    def _could_hold(self, host: ModelHost, tower_bytes: int, cache_bytes: int = 0) -> bool:
        own = _plus(_reservation(host), tower_bytes)
        own = replace(own, cache_bytes=max(own.cache_bytes, cache_bytes))
        pinned = [_reservation(h) for h in self._residents() if h.is_pinned and h is not host]
        return spare_bytes(self.budget, [own, *pinned]) >= 0

    def _needs_beside(self, own: Reservation, *, before_busy: bool = False) -> list[Reservation]:
        """The other models', once they have given up the towers that would be in its way."""

        def need(host: ModelHost) -> Reservation:
            tower = max([host.tower_bytes, *(size for each, size in awaited if each is host)])
            return replace(_plus(_present_need(host), tower), tower_bytes=tower)

        awaited = [] if before_busy else self._awaited_towers
        self._unload_towers_unless_room(own)
        others = [host for host in self._residents() if host.name != own.name]
        return [self._promised.get(host.name) or need(host) for host in others]

    def _fits_beside_obstacles(self, own: Reservation, others: Sequence[Reservation]) -> bool:
        return spare_bytes(self.budget, [own, *(each for each in others if each.obstacle)]) >= 0

    def _unload_busy_too(self, own: Reservation, host: ModelHost) -> list[ModelHost]:
        others = self._needs_beside(own, before_busy=True)
        if not self._fits_beside_obstacles(own, others):
            others = [replace(e, obstacle=None) if self._gives_way(e) else e for e in others]
        return self._unload(admit(self.budget, own, others), host)

    def _gives_way(self, other: Reservation) -> bool:
        """Not one that is waiting for memory itself, since its requests cannot end."""
        return other.obstacle == "busy" and other.name not in self._promised

    def _unload_towers_unless_room(self, *claims: Reservation) -> None:
        others = [h for h in self._residents() if all(h.name != each.name for each in claims)]
        for host in others:
            if isinstance(host.model, LoadedModel) and host.tower_bytes:
                needs = [_plus(_present_need(each), each.tower_bytes) for each in others]
                if spare_bytes(self.budget, [*claims, *needs]) < 0:
                    host.model.tower.unload("its memory is needed")

    async def _evict(self, names: Sequence[str], host: ModelHost) -> None:
        await self._await_gone(self._unload(names, host))

    def _unload(self, names: Sequence[str], host: ModelHost) -> list[ModelHost]:
        evicted = [self._hosts[name] for name in names]
        for each in evicted:
            each.evict_for(host.name)
        return evicted

    async def _await_gone(self, evicted: Sequence[ModelHost]) -> None:
        while any(each in self._hosts.values() for each in evicted):
            await self._changes.park()

    async def _shrink_caches(self) -> None:
        self.rebalance()
        while any(each.kv_bytes_promised > each.kv_bytes_granted for each in self._models()):
            await self._changes.park()

    def _residents(self) -> list[ModelHost]:
        """Those with memory reserved, in the order in which to evict them."""
        residents = (host for host in self._hosts.values() if host.estimate)
        return sorted(residents, key=lambda h: (not h.unload_reason, h.is_busy, h.used_at))

    def _models(self) -> list[Model]:
        return [host.model for host in self._hosts.values() if host.model]

    def _is_contended(self) -> bool:
        """Whether a cache is below its budget, or a request may outgrow a lowered limit."""
        return any(
            model.kv_bytes_granted < model.kv_budget or model.may_outgrow_limit
            for model in self._models()
        )

    def _evict_for_long_requests(self, residents: Sequence[ModelHost]) -> None:
        """Evict other models for the oldest request that cannot fit beside their weights."""
        minimum = {host: _reservation(host) for host in residents}
        short = [
            (host, host.model)
            for host in residents
            if host.model
            and host.model.active_requests
            and spare_bytes(self.budget, [*(minimum | {host: _present_need(host)}).values()]) < 0
        ]
        if not short:
            return
        (first, _), *later = sorted(short, key=lambda pair: _demand(*pair).since)
        staying = minimum | {first: _present_need(first)}
        for host in residents:
            is_short = spare_bytes(self.budget, [*staying.values()]) < 0
            if is_short and host is not first and not host.is_pinned:
                host.evict_for(first.name)
                del staying[host]
        for host, model in later:
            if host not in staying:  # Or each would wait for the other to be unloaded.
                message = f"{first.name} needs the memory for an earlier request; try again"
                model.end_longer_than(
                    model.tokens_granted, lacks_memory(message, is_temporary=True)
                )


async def _until_there_is_room(host: ModelHost, attempt: Callable[[], Awaitable[_T]]) -> _T:
    """An evicted model does not wait, since the one in its way may be waiting for it to go."""
    deadline = trio.current_time() + _BUSY_SECONDS
    while True:
        try:
            return await attempt()
        except RequestError as error:
            if not memory_will_come(error) or host.is_evicted or trio.current_time() >= deadline:
                raise
        await trio.sleep(_POLL_SECONDS)


def _reservation(host: ModelHost) -> Reservation:
    assert host.estimate
    own = Reservation.of(host.name, host.estimate, host.kv_cache)
    if not host.model:
        return own
    own = _plus(own, host.adapter_bytes)
    ready = host.model.ready  # The estimate is from a config, which can have the wrong dtype.
    return replace(own, cache_bytes=least_cache(ready.footprint, ready.max_positions, own.kv_cache))


def _plus(reservation: Reservation, size: int) -> Reservation:
    return replace(reservation, weight_bytes=reservation.weight_bytes + size)


def _present_need(host: ModelHost) -> Reservation:
    """Its reservation, with room for the longest sequence that it has now."""
    own = _reservation(host)
    extra = max(0, _demand(host, host.model).longest - own.cache_bytes) if host.model else 0
    return replace(
        own,
        cache_bytes=own.cache_bytes + extra,
        request_bytes=extra,
        obstacle="pinned" if host.is_pinned else "busy" if host.is_busy else None,
    )


def _demand(host: ModelHost, model: Model) -> Demand:
    needs = model.cache_needs()
    return Demand(
        minimum=_reservation(host).cache_bytes,
        maximum=model.kv_budget,
        granted=model.kv_bytes_granted,
        occupied=model.report.stats.kv_bytes_in_use + model.report.kv_bytes_cached,
        longest=min(max(needs, default=0), model.kv_budget),
        live=sum(needs),
        since=min((each.arrived_at for each in model.active_requests), default=model.used_at),
    )


def _set_kv_budget(host: ModelHost, model: Model, kv_bytes: int) -> None:
    tokens = model.ready.footprint.longest_context(kv_bytes, model.ready.max_positions)
    model.kv_budget, model.context_limit = kv_bytes, tokens
    model.end_longer_than(tokens, host.context_shrank(tokens))

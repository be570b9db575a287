"""A loaded model's LoRA adapters: those that its presets name, and those that requests still have.

A source is a preset's `lora`. It leads to an adapter, which is known by its content, or to the
reason why it has none. A reload moves a source to a new adapter only once that is loaded.
"""

from collections import Counter
from collections.abc import Awaitable, Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple, NoReturn

import structlog
import trio
from trio.lowlevel import ParkingLot

from ...models.config import CheckpointError
from ...models.plan import MAX_LIVE_ADAPTERS
from ...scheduler.protocol import AdapterLoaded, LoadAdapter, UnloadAdapter
from ..config.settings import Settings
from ..errors import RequestError
from ..generation.context import RequestContext
from ..hub import adapters as files
from ..threads import in_thread
from ..units import format_size
from .base_client import CRASHES_OF_A_SUSPECT, ModelClient

_LOAD_SECONDS = 600.0
_READERS = trio.CapacityLimiter(4)
# A joined matrix's adapter holds zeros too, so it takes up to about this much more than its file.
_GROWTH = 2
_log = structlog.get_logger()


class AdapterMemory(NamedTuple):
    reserve: Callable[[int], Awaitable[None]]  # Adds to `adapter_bytes` once there is room.
    rebalance: Callable[[], None]


class _Problem(NamedTuple):
    reason: str
    is_temporary: bool = False  # The next request tries again.

    def refusal(self, name: str) -> RequestError:
        message = f"cannot serve {name}, since its adapter is refused: {self.reason}"
        status = 503 if self.is_temporary else 400  # Clients retry the first.
        return RequestError(message, param="model", status=status, code="adapter_refused")


@dataclass(eq=False)
class _Adapter:
    copy: files.AdapterCopy
    weight_bytes: int = 0  # That are reserved for it.
    users: int = 0
    is_loaded: bool = False  # By the present worker.
    problem: _Problem | None = None  # Why a new worker could not load it.


class _Source(NamedTuple):
    stamp: object = None
    adapter: _Adapter | None = None
    refused: _Problem | None = None  # Why it has no adapter.

    @property
    def problem(self) -> _Problem | None:
        return self.adapter.problem if self.adapter else self.refused


class Adapters:
    def __init__(
        self,
        model: ModelClient[Any],
        settings: Settings,
        memory: AdapterMemory,
        on_restored: Callable[[str], None],
    ) -> None:
        """`on_restored` is told each key that a new worker has loaded or refused."""
        self._model, self._settings, self._memory = model, settings, memory
        self._on_restored = on_restored
        self._adapters: dict[str, _Adapter] = {}  # By key.
        self._sources: dict[str, _Source] = {}
        self._due, self._updating = set(self._named.values()), set[str]()
        self._awaited = Counter[str]()
        self._loading = trio.StrictFIFOLock()
        self._unanswered = Counter[str]()  # For each key, the workers that were sent it.
        self._answer: AdapterLoaded | None = None
        self._changes = ParkingLot()
        self._failure: RequestError | None = None
        self.warning: str | None = None  # Why they run slower than they could.

    async def acquire(self, name: str, source: str, context: RequestContext) -> str:
        """The key of the preset's adapter, which stays loaded for as long as `context` lasts."""
        known = self._sources.get(source)
        if not known or (known.problem and known.problem.is_temporary):
            await self._await_source(source)
        found = self._sources[source]
        if problem := found.problem:
            self._drop_unused()
            raise problem.refusal(name)
        adapter = found.adapter
        assert adapter
        adapter.users += 1
        context.callback(self._release, adapter)
        return adapter.copy.key

    def check(self, name: str, key: str) -> None:
        """A new worker may have refused it since it was acquired."""
        if problem := self._adapters[key].problem:
            raise problem.refusal(name)

    def is_loaded(self, key: str) -> bool:
        return self._adapters[key].is_loaded

    def reload(self) -> None:
        """Follow the settings, and any change in the files."""
        self._due.update(self._named.values())
        self._unanswered.clear()
        self._drop_unused()
        self._changes.unpark_all()

    async def settled(self) -> None:
        """Waits until each is loaded or refused."""
        while (self._due or self._updating) and not self._failure:
            await self._changes.park()

    def served_keys(self) -> Iterator[tuple[str, str]]:
        """Each preset that can be served, with its adapter's key."""
        for name, source in self._named.items():
            if (found := self._sources.get(source)) and found.adapter and not found.problem:
                yield name, found.adapter.copy.key

    def status(self) -> list[dict[str, Any]]:
        def row(name: str, source: str, found: _Source) -> dict[str, Any]:
            adapter, problem = found.adapter, found.problem
            is_ready = adapter and adapter.is_loaded
            return {
                "name": name,
                "source": source,
                "state": "refused" if problem else "ready" if is_ready else "loading",
                "rank": adapter and max(each.sizes[1] for each in adapter.copy.modules),
                "weight_bytes": adapter.weight_bytes if adapter else 0,
                "problem": problem and problem.reason,
            }

        return [row(n, each, self._sources.get(each, _Source())) for n, each in self._named.items()]

    def receive(self, answer: AdapterLoaded) -> None:
        self._answer = answer
        self._changes.unpark_all()

    def release_worker(self) -> None:
        for adapter in self._adapters.values():
            adapter.is_loaded = False

    def close(self, error: RequestError) -> None:
        self._failure = error
        for adapter in self._adapters.values():
            adapter.copy.file.close()
        self._changes.unpark_all()

    async def run(self) -> NoReturn:
        """For as long as one worker lives."""
        for adapter in sorted(self._adapters.values(), key=lambda each: -each.users):
            if adapter.copy.key in self._adapters and not adapter.problem:
                await self._restore(adapter)
        async with trio.open_nursery() as nursery:
            while True:
                for source in self._due - self._updating:
                    self._due.remove(source)
                    self._updating.add(source)
                    nursery.start_soon(self._update, source)
                await self._changes.park()

    @property
    def _named(self) -> dict[str, str]:
        return self._settings.adapters_of(self._model.name)

    async def _await_source(self, source: str) -> None:
        """A reload may have dropped it while the request waited for the model."""
        self._sources.pop(source, None)
        self._due |= {source} - self._updating
        self._awaited[source] += 1
        self._changes.unpark_all()
        try:
            while source not in self._sources:
                if self._failure:
                    raise self._failure
                await self._changes.park()
        finally:
            self._awaited -= Counter([source])

    async def _restore(self, adapter: _Adapter) -> None:
        adapter.users += 1
        try:
            await self._load(adapter)
        except (CheckpointError, RequestError) as error:
            adapter.problem = _Problem(str(error), is_temporary=isinstance(error, RequestError))
            _log.error("adapter refused", model=self._model.name, reason=str(error))
        finally:
            self._release(adapter)
        self._on_restored(adapter.copy.key)

    async def _update(self, source: str) -> None:
        try:
            found = await self._follow(source, self._sources.get(source, _Source()))
        except (CheckpointError, FileNotFoundError, PermissionError) as error:
            found = _Source(refused=_Problem(str(CheckpointError(error))))
        except OSError as error:  # Such as a disk that is too full for the copy.
            found = _Source(refused=_Problem(str(CheckpointError(error)), is_temporary=True))
        except RequestError as error:  # For want of memory or disk.
            found = _Source(refused=_Problem(str(error), is_temporary=error.status == 503))
        except Exception as error:  # No adapter's fault may end its model.
            _log.error("reading an adapter failed", lora=source, exc_info=error)
            found = _Source(refused=_Problem("an internal error, which is in the log"))
        except trio.Cancelled:  # The worker has died.
            self._due.add(source)
            raise
        finally:
            self._updating.remove(source)
        if problem := found.problem:
            reason = problem.reason
            _log.error("adapter refused", model=self._model.name, lora=source, reason=reason)
        self._sources[source] = found
        self._drop_unused()
        self._changes.unpark_all()

    async def _follow(self, source: str, before: _Source) -> _Source:
        def read() -> tuple[object, files.AdapterCopy | None]:
            stamp = files.stamp(file := files.locate(source))
            is_same = stamp == before.stamp and not before.problem
            return stamp, None if is_same else files.take_copy(file, self._model.name)

        stamp, copy = await in_thread(read, limiter=_READERS)
        if not copy:
            return before
        async with self._loading:
            if adapter := self._adapters.get(copy.key):
                copy.file.close()
            adapter = adapter or _Adapter(copy)
            if not adapter.is_loaded:
                await self._add(adapter)
                size = format_size(adapter.weight_bytes)
                _log.info("adapter ready", model=self._model.name, lora=source, weights=size)
            return _Source(stamp, adapter)

    async def _add(self, adapter: _Adapter) -> None:
        if len(self._adapters) >= MAX_LIVE_ADAPTERS:
            message = f"requests still have its model's {MAX_LIVE_ADAPTERS} earlier ones; try again"
            raise RequestError(message, status=503)
        values = sum(rank * (a + b) for a, rank, b in (m.sizes for m in adapter.copy.modules))
        estimate = _GROWTH * values * (4 if self._model.ready.backend == "cpu" else 2)
        self._adapters[adapter.copy.key] = adapter
        adapter.users += 1
        try:
            await self._memory.reserve(estimate)
            adapter.weight_bytes += estimate
            await self._load(adapter)
        finally:
            adapter.users -= 1

    async def _load(self, adapter: _Adapter) -> None:
        copy, worker = adapter.copy, self._model.worker
        if self._unanswered[copy.key] >= CRASHES_OF_A_SUSPECT:
            raise CheckpointError("the model's worker died twice while loading it")
        assert worker
        self._answer = None
        self._unanswered[copy.key] += 1
        worker.send(LoadAdapter(key=copy.key, file=copy.file.name, modules=copy.modules))
        answer = await self._answered(lambda: worker.kill("did not load an adapter in time"))
        del self._unanswered[copy.key]
        if answer.is_temporary:
            raise RequestError(f"{answer.problem}; try again", status=503)
        if answer.problem:
            raise CheckpointError(answer.problem)
        self.warning = answer.warning
        if answer.warning:
            _log.warning(
                "running slower than possible", model=self._model.name, reason=answer.warning
            )
        adapter.is_loaded, adapter.problem = True, None
        self._model.adapter_bytes += answer.weight_bytes - adapter.weight_bytes
        adapter.weight_bytes = answer.weight_bytes
        self._memory.rebalance()

    async def _answered(self, give_up: Callable[[], None]) -> AdapterLoaded:
        deadline = trio.current_time() + _LOAD_SECONDS
        while not self._answer:
            with trio.move_on_at(deadline) as waiting:
                await self._changes.park()
            if waiting.cancelled_caught:
                give_up()
                await trio.sleep_forever()
        return self._answer

    def _release(self, adapter: _Adapter) -> None:
        adapter.users -= 1
        if not adapter.users:
            self._drop_unused()

    def _drop_unused(self) -> None:
        wanted = {*self._named.values(), *self._awaited, *self._updating}
        self._sources = {key: each for key, each in self._sources.items() if key in wanted}
        current = {each.adapter for each in self._sources.values()}
        unused = [each for each in self._adapters.values() if not (each.users or each in current)]
        if self._failure or not unused:
            return
        if loaded := {each.copy.key: each.weight_bytes for each in unused if each.is_loaded}:
            self._model.call(UnloadAdapter(tuple(loaded)), freed_bytes=sum(loaded.values()))
        for adapter in unused:
            del self._adapters[adapter.copy.key]
            adapter.copy.file.close()
            self._model.adapter_bytes -= adapter.weight_bytes
        self._memory.rebalance()

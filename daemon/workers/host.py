"""One model's lifetime, from the first request for it until its worker is gone."""

import math
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import structlog
import trio
from trio.lowlevel import ParkingLot

from ...cache.heap import trim_heap
from ...models.checkpoint.identity import stamp
from ...models.config import CheckpointError
from ...scheduler.probe_messages import MemoryEstimate
from ...scheduler.protocol import Load, Ready, Span
from ..config.paths import find_paths
from ..config.settings import ModelSettings, Settings
from ..errors import RequestError
from ..generation.context import RequestContext
from ..hub import local
from ..pooling.processor import PoolingProcessor
from ..text.processor import Processor
from ..threads import in_thread
from ..units import format_size
from . import drafter
from .adapters import AdapterMemory
from .budget import context_shrank
from .client import LoadedModel
from .device_share import DeviceShare
from .kinds import Model, read_processor
from .pixels import ReserveTower
from .pooling_client import PoolingModel
from .supervisor import Supervisor

# macOS's privacy controls can make a service hang on a folder that a terminal may read.
READ_SECONDS = 60.0
NO_WORKER = {"worker_pid": None, "running": 0, "waiting": 0, "pages_in_use": 0}
_log = structlog.get_logger()
_T = TypeVar("_T")


@dataclass(frozen=True)
class Checkpoint:
    folder: Path
    stamp: str
    processor: Processor | PoolingProcessor
    estimate: MemoryEstimate  # Includes the drafter.
    draft: str


class ModelHost:
    def __init__(
        self, name: str, settings: Settings, changes: ParkingLot, read_seconds: float = READ_SECONDS
    ) -> None:
        self._read_seconds = read_seconds
        self.name, self._settings, self._changes = name, settings, changes
        self.model: Model | None = None
        self.error: RequestError | None = None
        self.estimate: MemoryEstimate | None = None  # Set once its memory is reserved.
        self.max_cache_bytes: int | None = None  # A limit that other machines set.
        self.unload_reason: str | None = None
        self.is_evicted = False  # Another model waits for it to go.
        self.asked_as = name  # How the last request named it.
        self._keep_alive: float | None = None  # The last that a request asked for.
        self._claims: set[RequestContext] = set()

    @property
    def settings(self) -> ModelSettings:
        return self._settings.of_model(self.name)

    @property
    def kv_cache(self) -> int | None:
        return self.settings.kv_cache

    @property
    def is_pinned(self) -> bool:
        return self.settings.pinned and not self.unload_reason

    @property
    def is_busy(self) -> bool:
        if self.model is None or self.model.active_requests:
            return True
        return any(not context.is_submitted for context in self._claims)

    @property
    def has_readers(self) -> bool:
        """Whether any response is still being sent, which can be long after its last token."""
        return bool(self.model and (self.model.active_requests or self._claims))

    @property
    def used_at(self) -> float:
        return self.model.used_at if self.model else math.inf

    @property
    def idle_seconds(self) -> float:
        """How long it stays loaded unused.

        Some apps send a `keep_alive` with every request. So where the settings keep a model for
        good, only a `keep_alive` of 0 counts, and for a pinned model none does.
        """
        settings, asked = self.settings, self._keep_alive
        if settings.pinned:
            return math.inf
        if asked == 0 or (asked and settings.idle_seconds):
            return asked
        return settings.idle_seconds or math.inf

    @property
    def seconds_until_unload(self) -> float:
        """If no more requests come."""
        idle = 0.0 if self.is_busy else trio.current_time() - self.used_at
        return 0.0 if self.unload_reason else max(0.0, self.idle_seconds - idle)

    @property
    def tower_bytes(self) -> int:
        return self.model.tower_bytes if self.model else 0

    @property
    def adapter_bytes(self) -> int:
        return self.model.adapter_bytes if self.model else 0

    def claim(self, context: RequestContext) -> None:
        """Stay loaded until this request is submitted, or ends without that."""
        self.asked_as = context.model or self.asked_as
        if context.keep_alive is not None:
            self._keep_alive = context.keep_alive
        self._claims.add(context)
        context.callback(self._release, context)

    def unload(self, reason: str) -> None:
        """Take no more requests, and unload when those under way have ended."""
        if not self.unload_reason:
            self.unload_reason = reason
            self._changes.unpark_all()

    def evict_for(self, name: str) -> None:
        self.is_evicted = True
        self.unload(f"evicted for {name}")

    def status(self) -> dict[str, Any]:
        model = self.model
        state = "loading" if not model else "ready" if model.worker else "restarting"
        left = self.seconds_until_unload
        weights = self.estimate.weight_bytes if self.estimate else 0
        return {
            "id": self.name,
            "state": "unloading" if self.unload_reason else state,
            "pinned": self.settings.pinned,
            "unloads_in_seconds": None if math.isinf(left) else round(left),
            "reserved_bytes": weights + self.tower_bytes + self.adapter_bytes,
            "ranks": [],
            **(model.status() if model else NO_WORKER),
        }

    def outage_status(self) -> dict[str, Any] | None:
        """What stands for its status once it has failed, if its error does not say it all."""
        return None

    def context_shrank(self, tokens: int) -> RequestError:
        """For open requests that are longer."""
        return context_shrank(self.name, tokens)

    async def fetch(self) -> None:
        """Download the model and a drafter that is named, unless they are on this machine."""
        if not await self._in_time(lambda: local.find(self.name)):
            await in_thread(local.locate, self.name)
        draft = drafter.setting_of(self.name, self._settings)
        if drafter.is_named(draft) and not await self._in_time(lambda: drafter.find_drafter(draft)):
            await in_thread(drafter.download_drafter, draft)

    async def inspect(self) -> Checkpoint:
        """Read all that can be read of the model without loading it."""
        folder, its_stamp, processor = await self._in_time(self._read)
        search = await self._in_time(
            lambda: drafter.DrafterSearch(self.name, folder, self._settings)
        )
        choice = await in_thread(search.choose)
        if choice.estimate.reason:
            raise CheckpointError(choice.estimate.reason)
        for reason in choice.skip_reasons:
            _log.warning("drafter passed over", model=self.name, reason=reason)
        await trio.to_thread.run_sync(trim_heap)  # Reading a tokenizer frees as much as it keeps.
        return Checkpoint(folder, its_stamp, processor, choice.estimate, choice.draft)

    async def run(
        self,
        checkpoint: Checkpoint,
        kv_budget: int,
        grant_memory: Callable[[], None],
        reserve_tower: ReserveTower,
        reserve_adapter: Callable[[int], Awaitable[None]],
        share: DeviceShare,
        on_busy: Callable[[Span], None],
    ) -> None:
        """Serve until it is unloaded, or until no worker can be kept running."""
        command = Load(
            folder=str(checkpoint.folder),
            stamp=checkpoint.stamp,
            kv_budget=kv_budget,
            kv_bits=self.settings.kv_bits or 16,
            draft=checkpoint.draft,
            draft_depth=self.settings.draft_depth,
            use_kernels=bool(self.settings.kernels),
            verdicts=str(find_paths().verdicts) if self._settings.race else None,
            may_race=not share.is_generating(),  # Its steps would spoil the times, for good.
            wire_memory=self._settings.wire_memory,
            pooling=self.settings.pooling,
        )

        def first_ready(ready: Ready) -> Model:
            processor, rest = checkpoint.processor, (ready, self._settings, self._changes)
            if isinstance(processor, PoolingProcessor):
                self.model = PoolingModel(self.name, processor, *rest, share)
            else:
                memory = AdapterMemory(reserve_adapter, grant_memory)
                self.model = LoadedModel(self.name, processor, *rest, reserve_tower, memory)
            self.model.on_busy = on_busy
            grant_memory()
            _log_ready(self.model)
            return self.model

        async with trio.open_nursery() as nursery:
            nursery.start_soon(self._cancel_when_unloaded, nursery.cancel_scope)
            failure = await self._supervisor(command).run(first_ready)
            nursery.cancel_scope.cancel()
            self.fail(cannot_serve(self.name, failure))
        if not self.error:
            _log.info("model unloaded", model=self.name, reason=self.unload_reason)
            self.fail(RequestError(f"{self.name} has been unloaded", status=503), is_fault=False)

    def fail(self, error: RequestError, *, is_fault: bool = True) -> None:
        if is_fault:
            self.error = self.error or error
        if self.model:
            self.model.fail(error)
        self._changes.unpark_all()

    def _supervisor(self, command: Load) -> Supervisor:
        return Supervisor(self.name, command, self._settings)

    def _release(self, context: RequestContext) -> None:
        self._claims.discard(context)
        if self.model and not context.is_submitted:
            self.model.used_at = trio.current_time()
        self._changes.unpark_all()

    async def _in_time(self, read: Callable[[], _T]) -> _T:
        with trio.move_on_after(self._read_seconds):
            return await in_thread(read)
        raise CheckpointError(
            f"its folder did not answer in {self._read_seconds:g} s; "
            "macOS keeps services out of Desktop, Documents, Downloads and external disks"
        )

    def _read(self) -> tuple[Path, str, Processor | PoolingProcessor]:
        folder = local.require(self.name)
        return folder, stamp([folder]), read_processor(folder, self.settings)

    async def _cancel_when_unloaded(self, scope: trio.CancelScope) -> None:
        while self.is_busy or not self.unload_reason:
            deadline = math.inf if self.is_busy else self.used_at + self.idle_seconds
            if deadline <= trio.current_time():
                self.unload(f"idle for {self.idle_seconds:g} s")
                continue
            with trio.move_on_at(deadline):
                await self._changes.park()
        scope.cancel()


def cannot_serve(name: str, reason: object) -> RequestError:
    message = f"cannot serve {name}: {reason}"
    return RequestError(message, param="model", status=503, code="model_unavailable")


def _log_ready(model: Model) -> None:
    ready = model.ready
    _log.info(
        "model ready",
        model=model.name,
        task=model.task,
        backend=ready.backend,
        operations=ready.operations,
        dropped=ready.dropped,
        weights=format_size(ready.weight_bytes),
        kv_cache=format_size(model.kv_budget),
        kv_bits=ready.kv_bits,
        drafter=ready.drafter,
        context_limit=model.context_limit,
    )

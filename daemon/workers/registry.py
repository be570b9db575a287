"""The models in memory: loading each once, however many ask, and making room for it."""

import shutil
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import structlog
import trio
from trio.lowlevel import ParkingLot

from ...models.config import CheckpointError
from ...models.pooler import PoolingTask
from ..config.paths import find_paths
from ..config.settings import Settings
from ..errors import RequestError, UserError
from ..generation.context import RequestContext
from ..generation.request import GenerationRequest
from ..hub.names import Catalog
from ..threads import in_thread
from .base_client import ActiveRequest, cancelled_by_owner
from .client import LoadedModel
from .context_limits import context_limits, estimate_models
from .device_share import DeviceShare
from .estimates import inspect_device
from .gpu_share import GpuShare
from .host import READ_SECONDS, Checkpoint, ModelHost, cannot_serve
from .kinds import Model
from .memory import MemoryManager
from .pooling_client import PoolingModel
from .resolver import Resolver
from .served import ServedModel, serve_as
from .supervisor import disk_config
from .tasks import wrong_task
from .upgrade import is_upgraded

_RETRY_SECONDS = 30.0
_LISTING_SECONDS = 20.0  # Reading a folder can hang.
_SHUTTING_DOWN = "the server is shutting down"
_log = structlog.get_logger()
NewHost = Callable[[str, Settings, ParkingLot, MemoryManager], ModelHost]


def _shutting_down() -> RequestError:
    return RequestError(_SHUTTING_DOWN, status=503, code="shutting_down")


class Registry:
    def __init__(
        self,
        settings: Settings,
        nursery: trio.Nursery,
        read_seconds: float = READ_SECONDS,
        cluster_host: NewHost | None = None,
    ) -> None:
        """Models stay loaded for as long as `nursery` is open."""
        self._read_seconds, self._cluster_host = read_seconds, cluster_host
        self._settings, self._nursery = settings, nursery
        self.changes = ParkingLot()  # Whoever changes the models' state wakes all who wait here.
        self.hosts: dict[str, ModelHost] = {}
        self.awaiting_model: dict[RequestContext, tuple[str, trio.CancelScope]] = {}
        self.catalog = Catalog(settings, self.hosts)
        self.resolver = Resolver(settings, self.catalog, self.hosts)
        self.created = int(time.time())
        self.upgraded = trio.Event()  # No worker can be started until the daemon is restarted.
        self._memory = MemoryManager(settings, self.hosts, self.changes)
        self._device_share = DeviceShare(self._is_generating)
        self._gpu_share = GpuShare(settings, self._pause_until)
        self._faults: dict[str, str] = {}  # Why a model was last unloaded, if it failed.
        self._outages: dict[str, dict[str, Any] | None] = {}  # Its status since then.
        self._residents = set[str]()  # Resident models whose load has been started.
        self._retrying = set[str]()  # Those that `_load_if_resident` is about to try.
        self._has_started = self._is_closing = False

    @property
    def budget(self) -> int | None:
        """None until a model has been inspected, which is when the machine is measured."""
        return self._memory.budget or None

    @property
    def loaded(self) -> dict[str, Model]:
        return {name: host.model for name, host in self.hosts.items() if host.model}

    @property
    def active_requests(self) -> list[ActiveRequest]:
        return [each for model in self.loaded.values() for each in model.active_requests]

    @property
    def phase(self) -> str:
        return "stopping" if self._is_closing else "serving" if self._has_started else "starting"

    @property
    def trouble(self) -> str | None:
        """Why the daemon is unhealthy. A model that was unloaded on purpose does not count."""
        if self._is_closing:
            return _SHUTTING_DOWN
        loaded, named = self.loaded, self._settings.at_start
        if not self._has_started:
            return f"loading {', '.join(name for name in named if name not in loaded)}"
        troubles = [f"{name}: {model.trouble}" for name, model in loaded.items() if model.trouble]
        troubles += [self._faults[name] for name in named if name in self._faults.keys() - loaded]
        return "; ".join(troubles) or None

    def statuses(self) -> list[dict[str, Any]]:
        return [host.status() for host in self.hosts.values()]

    def outages(self) -> list[dict[str, Any]]:
        """The statuses of models that have failed, and will be tried again."""
        absent = (name for name in self._settings.resident if name not in self.hosts)
        return [*filter(None, map(self._outages.get, absent))]

    async def start(self) -> None:
        """Load the models named at start, which alone may be downloaded without being pulled."""
        self._nursery.start_soon(self._memory.run)
        shutil.rmtree(find_paths().adapters, ignore_errors=True)  # A killed daemon's copies.
        hosts = [self._new_host(name) for name in self._settings.at_start]
        checkpoints: list[Checkpoint] = []
        for host in hosts:
            try:
                await host.fetch()
                checkpoints.append(checkpoint := await host.inspect())
                await self._memory.reserve(host, checkpoint.estimate, at_start=True)
            except CheckpointError as error:
                raise UserError(str(cannot_serve(host.name, error))) from None
            except RequestError as error:
                raise UserError(str(error)) from None
        for host, checkpoint in zip(hosts, checkpoints, strict=True):
            self._nursery.start_soon(self._run, host, checkpoint)
            try:
                await self._wait_until_ready(host)
            except RequestError as error:
                raise UserError(str(error)) from None
        await self._adapters_settled()
        self._has_started = True
        self._residents.update(self._settings.at_start)
        self.apply_settings()

    def apply_settings(self) -> None:
        """Act on settings that may have changed."""
        if self._has_started:
            for name in self._settings.resident:
                if name not in self._residents:
                    self._nursery.start_soon(self._load_if_resident, name, 0.0)
            self._residents = set(self._settings.resident)
        self._gpu_share.apply_settings()
        self._memory.evict_to_fit()
        self._memory.rebalance()
        for name, model in self.loaded.items():
            model.set_disk(disk_config(name, self._settings))
        self.changes.unpark_all()

    async def settings_applied(self) -> None:
        """Returns when every worker has acted on `apply_settings`."""
        for model in self.loaded.values():
            await model.calls_answered()

    async def reload_adapters(self) -> dict[str, str]:
        """Of the loaded models. Returns why any are refused, by their presets' names."""
        for model in self._generators:
            model.adapters.reload()
        await self._adapters_settled()
        return self.refused_adapters()

    def refused_adapters(self) -> dict[str, str]:
        rows = (row for model in self._generators for row in model.adapters.status())
        return {row["name"]: row["problem"] for row in rows if row["problem"]}

    def adapter_keys(self) -> dict[str, str]:
        return {name: key for each in self._generators for name, key in each.adapters.served_keys()}

    async def context_limits(self, names: Sequence[str]) -> dict[str, int]:
        """Of those models and presets whose weights are loaded or could be."""
        settings = self._settings
        models = {name: settings.weights_of(name) for name in names}
        limits = await self._limits_of_weights([*dict.fromkeys(models.values())])
        presets = {name: settings.preset_of(name) for name in names if models[name] in limits}
        tasks = await self.resolver.tasks(
            [models[name] for name, own in presets.items() if own.context]
        )
        return {
            name: own.limit_context(limits[models[name]])
            if tasks.get(models[name]) == "generate"
            else limits[models[name]]
            for name, own in presets.items()
        }

    async def _limits_of_weights(self, names: Sequence[str]) -> dict[str, int]:
        limits = {name: model.context_limit for name, model in self.loaded.items()}
        others, settings = [name for name in names if name not in limits], self._settings
        with trio.move_on_after(_LISTING_SECONDS):
            if estimates := await in_thread(estimate_models, others, settings):
                self._memory.measure(next(iter(estimates.values())))
                limits |= await in_thread(context_limits, estimates, settings, self._memory.budget)
        return limits

    async def measured_device(self) -> tuple[str, int]:
        """Its back end and the budget. Measures the machine, if no model has led to that yet."""
        if not self._memory.backend:
            self._memory.measure(await trio.to_thread.run_sync(inspect_device))
        return self._memory.backend, self._memory.budget

    async def acquire(self, name: str, context: RequestContext | None = None) -> Model:
        """Loads it if need be. It then stays loaded for the request that `context` belongs to."""
        while not (self._is_closing or self._can_take_requests(name)):
            await self.changes.park()
        if self._is_closing:
            raise _shutting_down()
        if not (host := self.hosts.get(name)):
            host = self._new_host(name)
            self._nursery.start_soon(self._run, host)
        if context:
            host.claim(context)
        return await self._wait_until_ready(host)

    async def acquire_served(
        self, name: str, context: RequestContext
    ) -> ServedModel | PoolingModel:
        """`name` is from `Resolver.served_name`."""
        # Read together, since a reload may change both while the weights load.
        weights, preset = self._settings.weights_of(name), self._settings.preset_of(name)
        model = await self._await_model(weights, context)
        if isinstance(model, PoolingModel):
            return model
        return await serve_as(name, preset, model, self._settings, context)

    async def acquire_generator(self, name: str, context: RequestContext) -> ServedModel:
        """`name` is from `Resolver.served_name`, which cannot always tell a model's task."""
        if not isinstance(model := await self.acquire_served(name, context), ServedModel):
            raise wrong_task(
                name, model.task, "generate", await self.resolver.names_for("generate")
            )
        return model

    def check_new_images(self, model: LoadedModel, request: GenerationRequest) -> None:
        self._memory.check_new_images(model, request)

    async def acquire_pooler(
        self, name: str, task: PoolingTask, context: RequestContext
    ) -> PoolingModel:
        model = await self._await_model(name, context)
        if not isinstance(model, PoolingModel) or model.task != task:
            raise wrong_task(name, model.task, task, await self.resolver.names_for(task))
        return model

    async def unload(self, name: str, reason: str) -> None:
        """Returns when the model's requests have finished and its memory is free."""
        if host := self.hosts.get(name):
            host.unload(reason)
            while self.hosts.get(name) is host:
                await self.changes.park()

    async def drain(self) -> None:
        """Refuse new requests, and wait for those under way to be read to their end."""
        self._is_closing = True
        self.changes.unpark_all()
        while any(host.has_readers for host in self.hosts.values()):
            await self.changes.park()

    def close(self) -> None:
        self._is_closing = True
        for host in self.hosts.values():
            host.fail(_shutting_down())
        self.changes.unpark_all()

    @property
    def _generators(self) -> list[LoadedModel]:
        return [each for each in self.loaded.values() if isinstance(each, LoadedModel)]

    async def _adapters_settled(self) -> None:
        for model in self._generators:
            await model.adapters.settled()

    async def _await_model(self, name: str, context: RequestContext) -> Model:
        with trio.CancelScope() as scope:
            self.awaiting_model[context] = name, scope
            try:
                model = await self.acquire(name, context)
            finally:
                del self.awaiting_model[context]
            if not scope.cancel_called:  # It may have been, just as the model became ready.
                return model
        raise cancelled_by_owner()

    def _pause_until(self, resumes_at: float) -> None:
        for model in self.loaded.values():
            model.pause_until(resumes_at)

    def _is_generating(self) -> bool:
        models = self.loaded.values()
        return any(each.task == "generate" and each.active_requests for each in models)

    def _can_take_requests(self, name: str) -> bool:
        host = self.hosts.get(name)
        return self._has_started and not (host and (host.unload_reason or host.error))

    def _new_host(self, name: str) -> ModelHost:
        if self._cluster_host and self._settings.of_model(name).nodes:
            self.hosts[name] = self._cluster_host(name, self._settings, self.changes, self._memory)
        else:
            self.hosts[name] = ModelHost(name, self._settings, self.changes, self._read_seconds)
        return self.hosts[name]

    async def _wait_until_ready(self, host: ModelHost) -> Model:
        while not (host.model or host.error):
            await self.changes.park()
        if host.error:
            raise host.error
        assert host.model
        return host.model

    async def _run(self, host: ModelHost, checkpoint: Checkpoint | None = None) -> None:
        """Whatever goes wrong with one model, the daemon and the other models go on.

        Given a checkpoint, the model's memory has been reserved.
        """
        try:
            if not checkpoint:
                checkpoint = await host.inspect()
                await self._memory.reserve(host, checkpoint.estimate, at_start=False)
            memory, reserve_tower = self._memory, partial(self._memory.reserve_tower, host)
            await host.run(
                checkpoint,
                memory.kv_budget(host),
                memory.rebalance,
                reserve_tower,
                partial(memory.reserve_adapter, host),
                self._device_share,
                self._gpu_share.charge,
            )
        except CheckpointError as error:
            host.fail(cannot_serve(host.name, error))
        except RequestError as error:
            host.fail(error)
        except Exception as error:
            _log.error("hosting a model failed", model=host.name, exc_info=error)
            host.fail(cannot_serve(host.name, "an internal error, which is in the log"))
        del self.hosts[host.name]
        self._memory.rebalance()
        self._faults.pop(host.name, None)
        self._outages.pop(host.name, None)
        if host.error and self._has_started and not self._is_closing:
            _log.error("model unavailable", model=host.name, reason=str(host.error))
            self._faults[host.name] = str(host.error)
            self._outages[host.name] = host.outage_status()
            # One that was serving may only need its files read again.
            pause = 0.0 if host.model else _RETRY_SECONDS
            self._nursery.start_soon(self._load_if_resident, host.name, pause)
        self.changes.unpark_all()
        if host.error and await trio.to_thread.run_sync(is_upgraded):
            self.upgraded.set()

    async def _load_if_resident(self, name: str, pause: float) -> None:
        """Load a model if the settings want it in memory. A failure leads back here."""
        if name in self._retrying:
            return
        self._retrying.add(name)
        await trio.sleep(pause)
        self._retrying.remove(name)
        if name in self._settings.resident:
            with suppress(RequestError):
                await self.acquire(name)

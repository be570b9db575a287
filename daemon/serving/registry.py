"""The models that the daemon serves, from their names to their workers."""

import time

import structlog
import trio

from ...models.checkpoint.folder import CheckpointError
from ...scheduler.messages import Load, Ready, Refused, Report
from ..errors import RequestError, UserError
from ..settings import Settings
from ..sizes import format_size
from .hub import locate
from .model import LoadedModel
from .process import start_worker
from .profile import read_profile

_log = structlog.get_logger()


class Registry:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self.names = list(dict.fromkeys(settings.models))
        self.loaded: dict[str, LoadedModel] = {}
        self.created = int(time.time())
        self._all_loaded = trio.Event()

    @property
    def trouble(self) -> str | None:
        """Why not every model can serve."""
        loading = [name for name in self.names if name not in self.loaded]
        return f"loading {', '.join(loading)}" if loading else None

    def resolve(self, name: str | None) -> str:
        if name is None and len(self.names) == 1:
            return self.names[0]
        known = ", ".join(self.names)
        if name is None:
            raise RequestError(f"model is required; choose one of: {known}", param="model")
        if name not in self.names:
            raise RequestError(
                f"the model {name!r} is not served here; choose one of: {known}",
                param="model",
                status=404,
                code="model_not_found",
            )
        return name

    async def get(self, name: str | None) -> LoadedModel:
        name = self.resolve(name)
        await self._all_loaded.wait()
        return self.loaded[name]

    async def run(self, task_status: trio.TaskStatus[None] = trio.TASK_STATUS_IGNORED) -> None:
        async with trio.open_nursery() as nursery:
            for name in self.names:  # In turn, so that each sees the memory that is left.
                await nursery.start(self._host, name)
            self._all_loaded.set()
            task_status.started()

    def close(self) -> None:
        for model in self.loaded.values():
            model.fail(RequestError("the server is shutting down", status=503))

    async def _host(self, name: str, task_status: trio.TaskStatus[None]) -> None:
        try:
            folder = await trio.to_thread.run_sync(locate, name, abandon_on_cancel=True)
            profile = await trio.to_thread.run_sync(read_profile, folder, abandon_on_cancel=True)
        except CheckpointError as error:
            raise UserError(f"cannot serve {name}: {error}") from None
        settings = self._settings
        async with start_worker() as worker:
            worker.send(
                Load(folder=str(folder), kv_budget=settings.kv_cache, use_kernels=settings.kernels)
            )
            while event := await worker.receive():
                match event:
                    case Report():
                        self.loaded[name].dispatch(event)
                    case Ready():
                        self.loaded[name] = LoadedModel(name, profile, event, worker)
                        _log_ready(name, event)
                        task_status.started()
                    case Refused():
                        raise UserError(f"cannot serve {name}: {event.reason}")
            raise UserError(f"the worker for {name} {await worker.cause_of_death()}")


def _log_ready(name: str, ready: Ready) -> None:
    if ready.warning:
        _log.warning("running slower than possible", model=name, reason=ready.warning)
    _log.info(
        "model ready",
        model=name,
        backend=ready.backend,
        operations=ready.operations,
        weights=format_size(ready.weight_bytes),
        kv_cache=format_size(ready.kv_budget),
        context_limit=ready.context_limit,
    )

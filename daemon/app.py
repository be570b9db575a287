"""Starts and stops the daemon."""

import json
import os
import resource
import shlex
import signal
import socket
import threading
from functools import partial
from typing import NoReturn

import structlog
import trio
from quart_trio import QuartTrio
from trio.lowlevel import ParkingLot

from ..models.config import Json
from .api.ollama.routes import add_ollama
from .api.responses.routes import trim_stored_responses
from .api.routes import api_app
from .clock import AwakeClock
from .config.load import Config, Table
from .config.paths import Paths, find_paths
from .config.settings import Settings
from .control.listener import ControlSocket
from .control.routes import control_app, control_handlers
from .errors import UserError
from .http.server import listen_on_port, serve_on
from .logs import failures_logged, start_logging
from .manager import Manager
from .pulls import Pulls
from .ui.routes import add_page
from .workers.client import LoadedModel
from .workers.host import ModelHost
from .workers.keep_awake import keep_awake_while_busy
from .workers.kinds import Model
from .workers.memory import MemoryManager
from .workers.registry import Registry
from .workers.upgrade import inherited_port, restart, wait_until_installed

_OPEN_FILES = 10240  # macOS may refuse more.
# Hypercorn cannot cancel a write to a reader that has stalled.
_EXIT_DEADLINE_SECONDS = 4.0
_IS_UNDER_NOHUP = signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, *([] if _IS_UNDER_NOHUP else [signal.SIGHUP]))
_log = structlog.get_logger()


def run_daemon(flags: Table, *, as_service: bool) -> None:
    """A service writes only to the log, since nothing rotates its standard error."""
    paths = find_paths()
    raise_file_limit()
    with failures_logged(paths.log, as_service=as_service):
        config = Config(paths.config, flags)
        address = config.settings.host, config.settings.port
        with (
            ControlSocket(paths.socket) as control,  # First, as it can tell who has the port.
            inherited_port(*address) or listen_on_port(*address) as port,
        ):
            start_logging(paths.log, config.settings, echo=not as_service)
            daemon = _Daemon(config, paths, not as_service)
            failure = trio.run(daemon.run, port, control, clock=AwakeClock())
            if daemon.is_upgraded:
                daemon.exit(port)
            for number in _STOP_SIGNALS:  # Python drops its handlers as it exits.
                signal.signal(number, signal.SIG_IGN)
            if failure:
                raise failure


class _Daemon:
    def __init__(self, config: Config, paths: Paths, prints_greeting: bool) -> None:
        self._config, self._settings, self._paths = config, config.settings, paths
        self._prints_greeting = prints_greeting
        self._failure: UserError | None = None
        self.is_upgraded = False

    async def run(self, port: socket.socket, control: ControlSocket) -> UserError | None:
        stopped, url = trio.Event(), _url(port)
        async with trio.open_nursery() as servers:
            async with trio.open_nursery() as work:
                registry = Registry(self._settings, work, cluster_host=_cluster_host)
                work.start_soon(self._stop_when_due, registry, work.cancel_scope)
                port_routes, control_routes = self._apps(registry, Pulls(work), url)
                servers.start_soon(serve_on, port, port_routes, stopped.wait)
                servers.start_soon(
                    serve_on, control.listener, control_routes, stopped.wait, control.next_listener
                )
                work.start_soon(keep_awake_while_busy, registry, self._settings)
                work.start_soon(trim_stored_responses, self._settings)
                await self._start(registry, url)
                if self._failure:
                    registry.close()
                    work.cancel_scope.cancel()
            stopped.set()
            deadline = threading.Timer(_EXIT_DEADLINE_SECONDS, partial(self.exit, port))
            deadline.daemon = True
            deadline.start()
        return self._failure

    def exit(self, port: socket.socket) -> NoReturn:
        if self.is_upgraded:
            restart(port, self._settings.host, self._settings.port)
        os._exit(bool(self._failure))

    def _apps(self, registry: Registry, pulls: Pulls, url: str) -> tuple[QuartTrio, QuartTrio]:
        """The port's, and the control socket's."""
        manager = Manager(registry, self._config, self._paths, url)
        handlers = control_handlers(manager, pulls, self._paths)
        port = api_app(registry, self._settings)
        control = control_app(registry, self._settings, handlers)
        add_ollama(port, registry, self._settings, manager)
        add_page(port, control, handlers, manager, self._settings, url)
        return port, control

    async def _start(self, registry: Registry, url: str) -> None:
        try:
            await registry.start()
        except UserError as error:
            self._failure = error
            return
        _log.info("serving", url=url, pid=os.getpid())
        if self._prints_greeting:
            page = "\n`treadle ui` opens its web page.\n" if self._settings.ui else ""
            print(_greeting(url, registry, self._settings) + page, flush=True)

    async def _stop_when_due(self, registry: Registry, work: trio.CancelScope) -> None:
        """An upgrade or the first signal drains, until the deadline or the next signal."""

        async def await_upgrade(scope: trio.CancelScope) -> None:
            await registry.upgraded.wait()
            _log.warning("treadle has been upgraded", next="restarting once the new one can start")
            await wait_until_installed()
            self.is_upgraded = True
            scope.cancel()

        async def drain(scope: trio.CancelScope) -> None:
            await registry.drain()
            scope.cancel()

        def stop_for_good(*_: object) -> None:
            self.is_upgraded = False

        # The receiver puts this back, so that a late signal cannot break into the shutdown.
        for number in _STOP_SIGNALS:
            signal.signal(number, stop_for_good)
        with trio.open_signal_receiver(*_STOP_SIGNALS) as signals:
            async with trio.open_nursery() as waiting:
                waiting.start_soon(await_upgrade, waiting.cancel_scope)
                name = signal.Signals(await anext(signals)).name
                _log.info("stopping", signal=name, open_requests=len(registry.active_requests))
                waiting.cancel_scope.cancel()
            with trio.move_on_after(self._settings.drain_seconds) as draining:
                async with trio.open_nursery() as nursery:
                    nursery.start_soon(drain, draining)
                    stop_for_good(await anext(signals))
                    draining.cancel()
            work.cancel()  # First, so that a start that is cut short does not count as failed.
            registry.close()


def _cluster_host(
    name: str, settings: Settings, changes: ParkingLot, memory: MemoryManager
) -> ModelHost:
    from .cluster.host import ClusterHost  # One machine does without it and its libraries.

    return ClusterHost(name, settings, changes, memory)


def raise_file_limit() -> None:
    """macOS starts a process with 256 descriptors, in a terminal too."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if soft != resource.RLIM_INFINITY and soft < _OPEN_FILES:
        wanted = _OPEN_FILES if hard == resource.RLIM_INFINITY else min(hard, _OPEN_FILES)
        resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))


def _url(listener: socket.socket) -> str:
    address: tuple[str, int] = listener.getsockname()[:2]
    host, port = address
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def _greeting(url: str, registry: Registry, settings: Settings) -> str:
    if not (model := next(iter(registry.loaded.values()), None)):
        return f"treadle is serving at {url}. Models load on demand; see `treadle models list`.\n"
    route, body = _example(model)
    names = (name for name in settings.models if settings.weights_of(name) == model.name)
    data = json.dumps({"model": next(names, model.name), **body}, ensure_ascii=False)
    command = ["curl", f"{url}/v1/{route}", "-H", "Content-Type: application/json", "-d", data]
    key = ' -H "Authorization: Bearer $TREADLE_API_KEY"' if settings.api_key else ""
    return f"treadle is serving at {url}. Try:\n\n  {shlex.join(command)}{key}\n"


def _example(model: Model) -> tuple[str, Json]:
    question = "What is the capital of France?"
    if model.task == "embed":
        return "embeddings", {"input": question}
    if not isinstance(model, LoadedModel):
        return "rerank", {"query": question, "documents": ["Otters eat fish.", "It is Paris."]}
    if not model.processor.template:
        return "completions", {"prompt": "A treadle is", "max_tokens": 64}
    messages = [{"role": "user", "content": question}]
    return "chat/completions", {"messages": messages, "max_tokens": 64}

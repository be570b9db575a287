"""The daemon from start to stop."""

import json
import os
import resource
import shlex
import signal
import socket
import threading

import trio

from .api.routes import api_app
from .control import control_app
from .errors import UserError
from .logs import start_logging
from .serving.registry import Registry
from .settings import Settings, control_socket_path
from .web.listeners import listen_on_path, listen_on_port, serve_on

# macOS starts a process with 256, and refuses a limit above this.
_OPEN_FILES = 10240
# Hypercorn cannot cancel a write to a reader that has stalled.
_EXIT_DEADLINE_SECONDS = 4.0


def run_daemon(settings: Settings) -> None:
    start_logging()
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if soft != resource.RLIM_INFINITY and soft < _OPEN_FILES:
        wanted = _OPEN_FILES if hard == resource.RLIM_INFINITY else min(hard, _OPEN_FILES)
        resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
    with (
        listen_on_port(settings.host, settings.port) as port,
        listen_on_path(control_socket_path()) as control,
    ):
        if failure := trio.run(_run, settings, port, control):
            raise failure


async def _run(settings: Settings, port: socket.socket, control: socket.socket) -> UserError | None:
    registry, stopped, url = Registry(settings), trio.Event(), _url(port)
    failure: BaseException | None = None
    async with trio.open_nursery() as servers:
        servers.start_soon(serve_on, port, api_app(registry, settings), stopped.wait)
        servers.start_soon(serve_on, control, control_app(registry, url), stopped.wait)
        try:
            async with trio.open_nursery() as work:
                await work.start(_cancel_on_signal, work.cancel_scope)
                await work.start(registry.run)
                print(_greeting(url, registry), flush=True)
        except* UserError as errors:
            failure = errors
        registry.close()
        stopped.set()
        deadline = threading.Timer(_EXIT_DEADLINE_SECONDS, os._exit, [int(failure is not None)])
        deadline.daemon = True
        deadline.start()
    while isinstance(failure, BaseExceptionGroup):
        failure = failure.exceptions[0]
    return failure


async def _cancel_on_signal(scope: trio.CancelScope, task_status: trio.TaskStatus[None]) -> None:
    with trio.open_signal_receiver(signal.SIGINT, signal.SIGTERM) as signals:
        task_status.started()
        await anext(signals)
        scope.cancel()


def _url(listener: socket.socket) -> str:
    address: tuple[str, int] = listener.getsockname()[:2]
    host, port = address
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def _greeting(url: str, registry: Registry) -> str:
    model = registry.loaded[registry.names[0]]
    route, body = "completions", {"prompt": "A treadle is"}
    if model.profile.template:
        question = {"role": "user", "content": "What is the capital of France?"}
        route, body = "chat/completions", {"messages": [question]}
    data = json.dumps({"model": model.name, **body, "max_tokens": 64}, ensure_ascii=False)
    command = ["curl", f"{url}/v1/{route}", "-H", "Content-Type: application/json", "-d", data]
    return f"treadle is serving at {url}. Try:\n\n  {shlex.join(command)}\n"

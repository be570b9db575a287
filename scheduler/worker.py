"""The worker process: `python -m treadle.scheduler.worker FD`, FD being a socket to the daemon.

The main thread owns MLX. Another reads commands, and ends the process when the socket closes, even
in the middle of a load or a step.
"""

import faulthandler
import os
import signal
import socket
import sys
import threading
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import NoReturn

import mlx.core as mx

from ..models.checkpoint.folder import CheckpointError
from .engine import Engine
from .jobs import Output, Submit
from .messages import (
    CacheCleared,
    Cancel,
    ClearCache,
    Command,
    Event,
    Load,
    Ready,
    Refused,
    Report,
    command_reader,
    frame,
)
from .startup import start_engine

_IDLE_SECONDS = 60.0
_ABANDONED_SECONDS = 3600.0


class _Link:
    def __init__(self, connection: socket.socket) -> None:
        self._connection = connection
        self.commands: SimpleQueue[Command] = SimpleQueue()
        threading.Thread(target=self._read, daemon=True).start()

    def send(self, event: Event) -> None:
        try:
            self._connection.sendall(frame(event))
        except ConnectionError:
            os._exit(0)

    def _read(self) -> NoReturn:
        reader = command_reader()
        try:
            while data := self._connection.recv(1 << 20):
                for command in reader.feed(data):
                    self.commands.put(command)
        except ConnectionError:
            pass
        except Exception as error:
            sys.excepthook(type(error), error, error.__traceback__)
            os._exit(1)
        os._exit(0)


def _serve(engine: Engine, link: _Link) -> NoReturn:
    while True:
        if engine.is_idle:
            _obey(engine, link, _wait_for_command(engine, link))
        while not link.commands.empty():
            _obey(engine, link, link.commands.get())
        link.send(_report(engine, engine.advance()))


def _report(engine: Engine, outputs: list[Output]) -> Report:
    occupancy, shelves = engine.scheduler.occupancy, engine.scheduler.cache.pages.shelves
    occupied = sum(shelf.occupied * shelf.group.page_bytes for shelf in shelves)
    return Report(outputs, occupancy, occupied - occupancy.kv_bytes_in_use)


def _wait_for_command(engine: Engine, link: _Link) -> Command:
    """The longer the wait, the more memory goes back: first free pages, then cached ones too."""
    for patience, forgets in ((_IDLE_SECONDS, False), (_ABANDONED_SECONDS, True)):
        with suppress(Empty):
            return link.commands.get(timeout=patience)
        if forgets:
            engine.scheduler.cache.pages.forget_cold()
        engine.give_back_memory()
        link.send(_report(engine, []))
    return link.commands.get()


def _obey(engine: Engine, link: _Link, command: Command) -> None:
    match command:
        case Submit():
            engine.scheduler.add(command)
        case Cancel():
            engine.scheduler.cancel(command.id)
        case ClearCache():
            engine.scheduler.cache.pages.forget_cold()
            if engine.is_idle:
                engine.give_back_memory()
            link.send(_report(engine, []))
            link.send(CacheCleared())
        case Load():
            raise ValueError("a worker loads one model")


def _wire_memory(ready: Ready) -> None:
    """Keep macOS from paging the model out. MLX refuses more than the recommended working set."""
    if mx.metal.is_available():
        most = int(mx.device_info()["max_recommended_working_set_size"])
        mx.set_wired_limit(min(most, ready.weight_bytes + ready.kv_budget))


def main() -> None:
    faulthandler.enable()  # The daemon logs whatever a worker prints.
    # Signals meant for the whole process group are the daemon's to act on: it drains first.
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.SIG_IGN)
    connection = socket.socket(fileno=int(sys.argv[1]))
    connection.setblocking(True)
    link = _Link(connection)
    order = link.commands.get()
    assert isinstance(order, Load)
    try:
        engine, ready = start_engine(order)
    except CheckpointError as error:
        link.send(Refused(str(error)))
        return
    if order.wire_memory:
        _wire_memory(ready)
    link.send(ready)
    _serve(engine, link)


if __name__ == "__main__":
    main()

"""The worker process: `python -m treadle.scheduler.worker FD`, FD being a socket to the daemon.

The main thread owns MLX. Another reads commands, and ends the process when the socket closes, even
in the middle of a load or a step. The disk tier's threads only move bytes to and from files.
"""

import faulthandler
import gc
import os
import signal
import socket
import sys
import threading
import time
from contextlib import suppress
from functools import partial
from pathlib import Path
from queue import Empty, SimpleQueue
from typing import NoReturn

import mlx.core as mx
from msgspec.structs import replace

from ..cache.disk.news import Notice
from ..models.checkpoint.folder import CheckpointError
from ..models.checkpoint.identity import stamp
from .disk import open_gate
from .engine import Engine
from .gate import Gate
from .jobs import Output, Submit
from .messages import (
    CacheCleared,
    Cancel,
    ClearCache,
    Command,
    Event,
    Flush,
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
        self.commands: SimpleQueue[Command | None] = SimpleQueue()
        threading.Thread(target=self._read, daemon=True).start()

    def send(self, event: Event) -> None:
        try:
            self._connection.sendall(frame(event))
        except ConnectionError:
            os._exit(0)

    def wake(self) -> None:
        """End the main thread's wait for a command."""
        self.commands.put(None)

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


class _Worker:
    def __init__(self, engine: Engine, gate: Gate, link: _Link) -> None:
        self._engine, self._gate, self._link = engine, gate, link
        self._step_seconds, self._is_streaming = 0.0, False
        self._ceiling = engine.scheduler.cache.pages.ceiling

    def serve(self) -> NoReturn:
        self._report([])
        while True:
            self.take_turn()

    def take_turn(self) -> None:
        if self._engine.is_idle:
            self._obey(self.wait_for_command())
            self._step_seconds = 0.0  # Or a page copy would come before a newcomer's first token.
        while not self._link.commands.empty():
            self._obey(self._link.commands.get())
        copying = partial(self._gate.advance, self._step_seconds, is_streaming=self._is_streaming)
        if not self._engine.between_steps(copying):
            self._gate.stand_back()
        began = time.monotonic()
        outputs = self._engine.advance()
        self._step_seconds, self._is_streaming = time.monotonic() - began, bool(outputs)
        self._gate.observe(outputs)
        self._report(outputs)

    def wait_for_command(self) -> Command | None:
        """The longer the wait, the more memory goes back: free pages, then cached ones too."""
        commands = self._link.commands
        if (patience := self._gate.patience) is not None:
            with suppress(Empty):
                return commands.get(timeout=patience)
            return None
        for patience, forgets in ((_IDLE_SECONDS, False), (_ABANDONED_SECONDS, True)):
            with suppress(Empty):
                return commands.get(timeout=patience)
            if forgets:
                self._engine.scheduler.cache.pages.forget_cold()
            self._engine.give_back_memory()
            self._report([])
        return commands.get()

    def _obey(self, command: Command | None) -> None:
        match command:
            case Submit():
                self._gate.add(command)
            case Cancel():
                self._gate.cancel(command.id)
            case ClearCache():
                self._gate.clear()
                self._engine.scheduler.cache.pages.forget_cold()
                if self._engine.is_idle:
                    self._engine.give_back_memory()
                self._report([])
                self._link.send(CacheCleared())
            case Flush():
                self._gate.flush(command.seconds)
                self._report([])
                os._exit(0)
            case Load():
                raise ValueError("a worker loads one model")
            case None:
                pass

    def _report(self, outputs: list[Output]) -> None:
        scheduler, gate = self._engine.scheduler, self._gate
        occupancy, shelves = scheduler.occupancy, scheduler.cache.pages.shelves
        if gate.waiting:
            occupancy = replace(occupancy, waiting=occupancy.waiting + gate.waiting)
        occupied = sum(shelf.occupied * shelf.group.page_bytes for shelf in shelves)
        cached = occupied - occupancy.kv_bytes_in_use
        self._link.send(Report(outputs, occupancy, cached, gate.totals, self._take_notices()))

    def _take_notices(self) -> list[Notice]:
        notices, before = self._gate.take_notices(), self._ceiling
        self._ceiling = self._engine.scheduler.cache.pages.ceiling
        if self._ceiling < before:
            notices.append(Notice("warning", "kv cache lacks memory", {"bytes": self._ceiling}))
        return notices


def _load(order: Load, link: _Link) -> tuple[Engine, Gate, Ready]:
    if order.stamp and order.stamp != stamp([Path(order.folder)]):
        raise CheckpointError("its files have changed; the next request loads it afresh")
    before = stamp(order.checkpoints)
    engine, ready = start_engine(order)
    if order.disk and stamp(order.checkpoints) == before:
        numerics = f"{ready.backend} {ready.operations}"
        return engine, open_gate(order.disk, engine, numerics, link.wake), ready
    if order.disk:  # Old weights in memory would leave their pages under the new ones' name.
        print("the model's files changed while it loaded, so its disk cache is off", flush=True)
    return engine, Gate(engine.scheduler), ready


def _wire_memory(ready: Ready) -> None:
    """Keep macOS from paging the model out. MLX refuses more than the recommended working set."""
    if mx.metal.is_available():
        most = int(mx.device_info()["max_recommended_working_set_size"])
        mx.set_wired_limit(min(most, ready.weight_bytes + ready.kv_budget))


def main() -> None:
    faulthandler.enable()  # The daemon logs whatever a worker prints.
    gc.freeze()  # Or every full collection would walk the imports, and hold up a step.
    # Signals meant for the whole process group are the daemon's to act on: it drains first.
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.SIG_IGN)
    connection = socket.socket(fileno=int(sys.argv[1]))
    connection.setblocking(True)
    link = _Link(connection)
    order = link.commands.get()
    assert isinstance(order, Load)
    try:
        engine, gate, ready = _load(order, link)
    except CheckpointError as error:
        link.send(Refused(str(error)))
        return
    if order.wire_memory:
        _wire_memory(ready)
    gc.collect()
    gc.freeze()  # The model stays for good too.
    link.send(ready)
    _Worker(engine, gate, link).serve()


if __name__ == "__main__":
    main()

"""A worker process and the socket to it."""

import math
import socket
import subprocess
import sys
from collections import deque
from collections.abc import AsyncGenerator
from contextlib import asynccontextmanager, suppress

import trio

from ...scheduler.messages import Command, Event, event_reader, frame

_WORKER_MODULE = "treadle.scheduler.worker"
_EXIT_SECONDS = 2.0


class WorkerProcess:
    def __init__(self, process: trio.Process, stream: trio.SocketStream) -> None:
        self.pid = process.pid
        self._process, self._stream = process, stream
        self._reader = event_reader()
        self._events: deque[Event] = deque()
        self._outbox, self._unsent = trio.open_memory_channel[bytes](math.inf)

    def send(self, command: Command) -> None:
        """Never waits, so that a task that is being cancelled can still call it."""
        self._outbox.send_nowait(frame(command))

    async def receive(self) -> Event | None:
        """The next event, or None once the worker is gone."""
        while not self._events:
            try:
                data = await self._stream.receive_some()
            except trio.BrokenResourceError:
                return None
            if not data:
                return None
            self._events.extend(self._reader.feed(data))
        return self._events.popleft()

    async def cause_of_death(self) -> str:
        with trio.move_on_after(_EXIT_SECONDS):
            code = await self._process.wait()
            return f"was killed by signal {-code}" if code < 0 else f"exited with status {code}"
        return "closed its socket"

    async def write_forever(self) -> None:
        with suppress(trio.BrokenResourceError):  # `receive` reports the death.
            async for data in self._unsent:
                await self._stream.send_all(data)


@asynccontextmanager
async def start_worker() -> AsyncGenerator[WorkerProcess]:
    """The process is dead, and its memory given back, when the block ends."""
    ours, theirs = socket.socketpair()
    with ours:
        with theirs:
            # -P keeps the working directory, which may hold anything, off the import path.
            process = await trio.lowlevel.open_process(
                [sys.executable, "-P", "-m", _WORKER_MODULE, str(theirs.fileno())],
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
            )
        try:
            with trio.socket.from_stdlib_socket(ours) as connection:
                worker = WorkerProcess(process, trio.SocketStream(connection))
                async with trio.open_nursery() as nursery:
                    nursery.start_soon(worker.write_forever)
                    yield worker
                    nursery.cancel_scope.cancel()
        finally:
            process.kill()
            with trio.CancelScope(shield=True):
                await process.wait()

"""CPU time and peak memory, which a busy machine changes little."""

import gc
import threading
import time
import tracemalloc
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import pairwise

import psutil
import trio
from clients import Server, Stream

from treadle.daemon.bench.stream import receive

_SAMPLE_SECONDS = 0.01
_SAMPLES_A_SEARCH = 10  # Finding the processes takes longer than reading their memory.
_LEAST_CPU_SECONDS = 0.5  # A process's time comes in ticks of 10 ms.


@dataclass
class Row:
    work: str
    size: int
    cpu_seconds: float = 0.0
    peak_bytes: int = 0
    longest_pause: float | None = None
    resolution: float = 0.01  # Of `cpu_seconds`: a tick of the clock.


def descendants() -> list[psutil.Process]:
    """The daemon, its workers and children, and any command."""
    return psutil.Process().children(recursive=True)


def _cpu_seconds(processes: list[psutil.Process]) -> float:
    """With the time of those that have ended, which passes to their parents."""
    total = sum(psutil.Process().cpu_times()[2:4])
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            total += sum(process.cpu_times()[:4])
    return total


def _resident_bytes(processes: list[psutil.Process]) -> int:
    total = 0
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            total += process.memory_info().rss
    return total


@contextmanager
def measured(row: Row, find: Callable[[], list[psutil.Process]] = descendants) -> Iterator[Row]:
    """The CPU time that the block costs these processes, and the most that their memory grows."""
    resident, over = [_resident_bytes(find())], threading.Event()

    def sample() -> None:
        while not over.is_set():
            processes = find()
            for _ in range(_SAMPLES_A_SEARCH):
                over.wait(_SAMPLE_SECONDS)
                resident.append(_resident_bytes(processes))

    (sampler := threading.Thread(target=sample)).start()
    before = _cpu_seconds(find())
    try:
        yield row
        row.cpu_seconds = _cpu_seconds(find()) - before
    finally:
        over.set()
        sampler.join()
    row.peak_bytes = max(resident) - resident[0]


def once(work: str, size: int, action: Callable[[], object]) -> Row:
    with measured(Row(work, size)) as row:
        action()
    return row


def repeated(work: str, size: int, action: Callable[[], object]) -> Row:
    """The mean time of an action that costs the same each time."""
    processes, repeats = descendants(), 0
    with measured(Row(work, size)) as row:
        enough = _cpu_seconds(processes) + _LEAST_CPU_SECONDS
        while _cpu_seconds(processes) < enough:
            action()
            repeats += 1
    row.cpu_seconds /= repeats
    row.resolution /= repeats
    return row


@contextmanager
def watching(server: Server, row: Row) -> Iterator[None]:
    """Measures the daemon alone, beside one stream whose own cost is part of its CPU time."""
    daemon, stream, over = psutil.Process(server.process.pid), Stream(), threading.Event()
    body = {"prompt": [5], "max_tokens": 60_000, "ignore_eos": True, "return_token_ids": True}

    async def watch() -> None:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(receive, server.endpoint, "/v1/completions", body, stream)
            await trio.to_thread.run_sync(over.wait)
            nursery.cancel_scope.cancel()

    watcher = threading.Thread(target=trio.run, args=[watch], daemon=True)
    watcher.start()
    while stream.completion_tokens < 20 and watcher.is_alive():
        time.sleep(0.01)
    try:
        with measured(row, lambda: [daemon]):
            first = stream.completion_tokens - 1
            yield
            assert not stream.is_over, "the other stream ended too soon"
            arrivals = [*stream.arrivals[first:], time.perf_counter()]
    finally:
        over.set()
        watcher.join()
    row.longest_pause = max(later - earlier for earlier, later in pairwise(arrivals))


def in_process(row: Row, work: Callable[[], Iterator[None]]) -> Row:
    """Run twice, since tracing memory slows it."""
    gc.freeze()  # As a worker does. The prompts that are still to come are no part of it either.
    times = [time.thread_time(), *(time.thread_time() for _ in work())]
    row.cpu_seconds = times[-1] - times[0]
    row.longest_pause = max(later - earlier for earlier, later in pairwise(times))
    tracemalloc.start()
    for _ in work():
        pass
    row.peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return row

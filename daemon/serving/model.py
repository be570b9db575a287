"""A model that is loaded: requests go to its worker, and the worker's news to their readers.

The model outlives its workers. While it has none, requests wait for the next.
"""

from collections import Counter
from collections.abc import Generator
from contextlib import contextmanager
from typing import Any

import msgspec
import structlog
import trio

from ...scheduler.messages import ClearCache, Occupancy, Ready, Report
from ..errors import RequestError
from ..exchange import current_exchange
from ..settings import Settings
from .changes import Changes
from .dispatch import Dispatcher
from .flight import Flight
from .generation import Generation, Request
from .process import WorkerProcess
from .profile import Profile

_TOTALS = ("requests", "prompt_tokens", "cached_tokens", "restarts")
_NO_REPORT = Report([], Occupancy())
_log = structlog.get_logger()


class LoadedModel:
    def __init__(
        self, name: str, profile: Profile, ready: Ready, settings: Settings, changes: Changes
    ) -> None:
        self.name, self.profile, self.ready = name, profile, ready
        self._settings, self._changes = settings, changes
        self.worker: WorkerProcess | None = None
        self.trouble: str | None = None  # Why requests are not getting on.
        self.used_at = trio.current_time()
        # When the worker last got on with its work; None if it has none. Only a report ends this,
        # so clients that give up and try again cannot hide a hang.
        self.silent_since: float | None = None
        self._dispatcher = Dispatcher()
        self._report = _NO_REPORT
        self._totals = Counter(dict.fromkeys(_TOTALS, 0))
        self._clearings = 0  # Asked of this worker, and not yet answered.
        self._failure: RequestError | None = None

    @property
    def flights(self) -> list[Flight]:
        return self._dispatcher.flights

    def status(self) -> dict[str, Any]:
        occupancy = self._report.occupancy
        return {
            "worker_pid": self.worker and self.worker.pid,
            **msgspec.structs.asdict(self.ready),
            **msgspec.structs.asdict(occupancy),
            "waiting": occupancy.waiting + self._dispatcher.held_back,
            "kv_bytes_cached": self._report.kv_bytes_cached,
            **{f"disk_{key}": n for key, n in msgspec.structs.asdict(self._report.disk).items()},
            **self._totals,
            "completion_tokens": self._dispatcher.delivered_tokens,
        }

    def check(self, request: Request, prompt_field: str) -> None:
        """Refuse what could never run, while a status code can still say so."""
        limit, vocabulary = self.ready.context_limit, self.ready.vocab_size
        for prompt in request.prompts:
            if not prompt:
                raise RequestError(f"{prompt_field} has no tokens", param=prompt_field)
            if len(prompt) + (request.max_tokens != 0) > limit:
                raise RequestError(
                    f"This model's maximum context length is {limit} tokens, reply included. "
                    f"However, your {prompt_field} resulted in {len(prompt)} tokens.",
                    param=prompt_field,
                    code="context_length_exceeded",
                )
        named_tokens = [(prompt_field, prompt) for prompt in request.prompts]
        for field, tokens in [*named_tokens, ("logit_bias", request.sampling.logit_bias)]:
            if tokens and not 0 <= min(tokens) <= max(tokens) < vocabulary:
                stray = next(token for token in tokens if not 0 <= token < vocabulary)
                raise RequestError(
                    f"{field} has token {stray}; this model's run from 0 to {vocabulary - 1}",
                    param=field,
                )

    @contextmanager
    def generate(self, request: Request) -> Generator[Generation]:
        """Run a request that has passed `check`. Leaving the block stops what is left of it."""
        if self._failure:
            raise self._failure
        exchange = current_exchange.get()
        generation = Generation(request, self.profile, self.ready.context_limit)
        flight = Flight(self.name, generation, exchange.started_at)
        try:
            self._dispatcher.add(flight)
            exchange.has_generated = True
            self._expect_news()
            yield generation
        finally:
            self._end(flight)

    def cancel(self, flight: Flight) -> None:
        flight.was_cancelled = True
        # Not a status that clients retry.
        self._end(flight, RequestError("the server's owner cancelled this", code="cancelled"))

    def fail(self, error: RequestError) -> None:
        """End every request, now and from now on."""
        self._failure = self._failure or error
        for flight in self.flights:
            self._end(flight, self._failure)

    async def clear_cache(self) -> None:
        if worker := self.worker:
            self._clearings += 1
            worker.send(ClearCache())
            self._expect_news()
            await self._changes.until(lambda: self.worker is not worker or not self._clearings)

    def note_cache_cleared(self) -> None:
        self._clearings -= 1
        self._changes.announce()

    def absorb(self, report: Report) -> None:
        if _progress(report) != _progress(self._report):
            self.silent_since, self.trouble = trio.current_time(), None
        self._report = report
        for notice in report.notices:
            getattr(_log, notice.level)(notice.event, model=self.name, **notice.fields)
        for output in report.outputs:
            if ended := self._dispatcher.deliver(output):
                self._end(ended)
        if not (report.occupancy.running or report.occupancy.waiting or self.flights):
            self.silent_since = self.trouble = None

    def attach(self, worker: WorkerProcess, ready: Ready) -> None:
        self.worker, self.ready, self.trouble = worker, ready, None
        self.silent_since = trio.current_time() if self.flights else None
        self._dispatcher.attach(worker.send)
        self._changes.announce()

    def release_worker(self) -> None:
        """The worker is being ended on purpose, and will answer nothing more."""
        self.worker = None
        self._changes.announce()

    def detach(self) -> None:
        """The worker has died."""
        self.worker, self._report, self._clearings = None, _NO_REPORT, 0
        self.trouble = "its worker has died and is being restarted"
        self._totals["restarts"] += 1
        if culprit := self._dispatcher.detach():
            message = "this request killed the model's worker repeatedly, last when running alone"
            # Not a status that clients retry.
            self._end(culprit, RequestError(message, status=422, code="worker_killed"))
        self._changes.announce()

    def _expect_news(self) -> None:
        self.silent_since = self.silent_since or trio.current_time()
        self._changes.announce()

    def _end(self, flight: Flight, error: RequestError | None = None) -> None:
        if not self._dispatcher.remove(flight):
            return
        if error:
            flight.generation.fail(error)
        usage = flight.generation.usage
        self._totals.update(
            requests=1, prompt_tokens=usage.prompt_tokens, cached_tokens=usage.cached_tokens
        )
        self.used_at = trio.current_time()
        flight.summarize(self.profile.tokenizer if self._settings.log_text else None)
        self._changes.announce()


def _progress(report: Report) -> tuple[int, int]:
    return report.occupancy.computed_tokens, report.disk.read_bytes

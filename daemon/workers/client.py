"""The daemon's side of a worker that generates: it submits sequences and delivers their outputs.

- The model outlives its workers. While it has none, requests wait, and then go on where they were.
- A sequence that was at a worker when it died counts a crash, until it has made some more tokens.
  One with two crashes is a suspect. Suspects run one at a time while all else waits, so that the
  next death has a single cause.
- A sequence that is too long for the cache's present size waits here.
- Only a few choices of a request have its priority. The rest go one lower, so they use an idle
  worker but yield to other requests. Each that ends passes its priority on.
"""

from itertools import count
from typing import Any, NamedTuple

import structlog
import trio
from trio.lowlevel import ParkingLot

from ...scheduler.protocol import (
    AdapterLoaded,
    Cancel,
    DiskConfig,
    Event,
    Output,
    Pause,
    Ready,
    Report,
)
from ..config.settings import Settings
from ..errors import RequestError, internal_error
from ..generation.context import RequestContext
from ..generation.output import Choice, Generation
from ..generation.request import GenerationRequest
from ..text.processor import Processor
from .adapters import AdapterMemory, Adapters
from .base_client import CRASHES_OF_A_SUSPECT, ModelClient, killed_its_worker
from .budget import context_shrank
from .pixels import PixelSender, ReserveTower
from .process import WorkerProcess
from .tower import NO_ROOM_FOR_TOWER, Tower

# More than one, since a resumed sequence's first token comes from prefill, not from decoding.
_TOKENS_TO_CLEAR = 16
TOKENS_AHEAD = 512  # A sequence asks for this many more, so that it seldom has to wait.
_log = structlog.get_logger()


class _Sequence(NamedTuple):
    generation: Generation
    choice: Choice


class LoadedModel(ModelClient[Generation]):
    def __init__(
        self,
        name: str,
        processor: Processor,
        ready: Ready,
        settings: Settings,
        changes: ParkingLot,
        reserve_tower: ReserveTower,
        adapter_memory: AdapterMemory,
    ) -> None:
        super().__init__(name, "generate", ready, settings, changes)
        self.processor = processor
        self.processors: dict[tuple[str | None, str | None], Processor] = {}  # By `chat_format`.
        self.pixels = PixelSender(self.active_requests, reserve_tower, self.end, self._resend)
        self.tower = Tower(self, changes, self._may_be_encoding)
        self.adapters = Adapters(self, settings, adapter_memory, self._adapter_restored)
        self._submitted: dict[int, _Sequence] = {}
        # Never reused, so a late output of a cancelled sequence cannot be taken for a new one's.
        self._sequence_ids = count()
        self._suspect: _Sequence | None = None
        self._pause_sent = 0.0  # The `_resumes_at` that the worker knows.

    def submit(self, context: RequestContext, request: GenerationRequest) -> Generation:
        """What is left of it is aborted when `context` ends."""
        if self._failure:
            raise self._failure
        if request.images and not self.ready.tower:
            message = f"{self.name} cannot take images: {self.ready.tower_problem}"
            raise RequestError(message, param="model")
        # The limit can fall while a thread builds the prompt, which would then wait for ever.
        longest = max(len(prompt.tokens) for prompt in request.prompts)
        if longest + (request.params.max_tokens != 0) > self.context_limit:
            raise context_shrank(self.name, self.context_limit)
        generation = Generation(
            context,
            request,
            model=self.name,
            tokenizer=self.processor.tokenizer,
            context_limit=self.context_limit,
        )
        context.is_submitted = True
        context.callback(self.end, generation)
        self.active_requests[generation] = None
        if not self._suspect:
            self._send([_Sequence(generation, choice) for choice in generation.choices])
        self._changes.unpark_all()
        return generation

    def start_tasks(self, nursery: trio.Nursery, worker: WorkerProcess) -> None:
        nursery.start_soon(self.pixels.send_forever, worker)
        nursery.start_soon(self.adapters.run)
        if self.ready.tower:
            nursery.start_soon(self.tower.unload_when_idle)

    def apply(self, report: Report) -> None:
        super().apply(report)
        if report.wants_pixels:
            self.pixels.ask(report.wants_pixels)
            for generation, choice in self._submitted.values():
                if not generation.request.images.keys().isdisjoint(report.wants_pixels):
                    choice.tokens_at_prefill = len(choice.tokens)  # It may have been preempted.
        for output in report.outputs:
            if sequence := self._submitted.get(output.id):
                self._deliver(sequence, output)

    def end(self, generation: Generation, error: RequestError | None = None, /) -> None:
        if generation not in self.active_requests:
            return
        del self.active_requests[generation]
        self.pixels.forget(generation)
        for choice in generation.choices:
            self._withdraw(choice)
        if self._suspect and self._suspect.generation is generation:
            self._resubmit()
        if error:
            generation.fail(error)
        usage = generation.usage
        self._totals.update(
            requests=1, prompt_tokens=usage.prompt_tokens, cached_tokens=usage.cached_tokens
        )
        self.used_at = trio.current_time()
        if generation.request.images:
            self.tower.used_at = self.used_at
        generation.log_summary(with_text=self._settings.log_text)
        self._changes.unpark_all()

    def attach(self, worker: WorkerProcess, ready: Ready, disk: DiskConfig | None) -> None:
        super().attach(worker, ready, disk)
        self._pause_sent = 0.0
        self._resubmit()

    def pause_until(self, resumes_at: float) -> None:
        """An idle worker is told only with its next sequence, so that it stays asleep."""
        super().pause_until(resumes_at)
        if self._submitted:
            self._send_pause()

    def release_worker(self) -> None:
        super().release_worker()
        self.pixels.clear()
        self.adapters.release_worker()

    def fail(self, error: RequestError) -> None:
        super().fail(error)
        self.adapters.close(error)

    def detach(self, *, is_blameless: bool = False) -> None:
        super().detach()
        lost, suspect = list(self._submitted.values()), self._suspect
        self._submitted, self._suspect = {}, None
        for generation in {each.generation for each in lost}:
            generation.resumptions += 1
        for _, choice in lost:
            choice.sequence_id, choice.tokens_at_crash = None, len(choice.tokens)
            choice.crashes += not is_blameless
        if suspect and suspect in lost and not is_blameless:  # It may have been waiting for memory.
            self.end(suspect.generation, killed_its_worker())

    def grant(self, kv_bytes: int) -> None:
        """Also takes back the sequences that have outgrown it."""
        tokens = self.ready.footprint.longest_context(kv_bytes, self.ready.max_positions)
        for _, choice in list(self._submitted.values()):
            if not self._fits(choice, tokens, kv_bytes):
                self._withdraw(choice)  # First, so that the worker saves its pages.
        self._set_grant(kv_bytes)
        self._send_held_back()

    def cache_needs(self, of: Generation | None = None) -> list[int]:
        return [
            self.ready.footprint.peak_bytes(
                len(choice.prompt.tokens)
                + min(len(choice.tokens) + TOKENS_AHEAD, generation.max_tokens(choice)),
                choice.prompt.longest_span,
            )
            for generation, choice in self._unfinished()
            if of in (None, generation)
        ]

    @property
    def image_problem(self) -> str | None:
        """Why it does not see. Only the worker finds a tower's tensors to be wrong."""
        room = None if self.tower.has_room else NO_ROOM_FOR_TOWER
        return self.processor.image_problem or self.ready.tower_problem or room

    @property
    def sees(self) -> bool:
        return self.image_problem is None

    @property
    def may_outgrow_limit(self) -> bool:
        return any(each.context_limit > self.context_limit for each in self.active_requests)

    def end_longer_than(self, tokens: int, error: RequestError) -> None:
        for generation, choice in self._unfinished():
            if choice.length > tokens:
                self.end(generation, error)

    def status(self) -> dict[str, Any]:
        held_back = sum(each.unfinished for each in self.active_requests) - len(self._submitted)
        return super().status() | {
            "waiting": self.report.stats.waiting + held_back,
            "tool_format": self.processor.tool_format,
            "tool_problem": self.processor.tool_problem,
            "image_problem": self.image_problem,
            "adapters": self.adapters.status(),
            "adapter_warning": self.adapters.warning,
        }

    @property
    def _awaits_output(self) -> bool:
        return bool(self._submitted)

    def _handle(self, event: Event) -> None:
        if isinstance(event, AdapterLoaded):
            self.adapters.receive(event)
        else:
            super()._handle(event)

    def _may_be_encoding(self) -> bool:
        submitted = (choice for _, choice in self._submitted.values())
        prefilling = (each for each in submitted if len(each.tokens) == each.tokens_at_prefill)
        return self.pixels.is_busy or any(each.prompt.media for each in prefilling)

    def _adapter_restored(self, key: str) -> None:
        for generation in list(self.active_requests):
            if generation.request.prompts[0].adapter == key:
                try:
                    self.adapters.check(generation.request.preset or self.name, key)
                except RequestError as error:
                    self.end(generation, error)
        self._send_held_back()

    def _deliver(self, sequence: _Sequence, output: Output) -> None:
        generation, choice = sequence
        self._totals["completion_tokens"] += output.token is not None
        if output.finish:  # Otherwise, as after a stop string, the worker has to be told.
            del self._submitted[output.id]
            choice.sequence_id = None
        try:
            generation.apply(choice, output)
        except RequestError as error:
            self.end(generation, error)
            return
        except Exception as error:  # This task carries every other stream of the model too.
            _log.error("reading a reply failed", request=generation.id, exc_info=error)
            self.end(generation, internal_error(generation.id))
            return
        if choice.finish:
            self._withdraw(choice)
            if not choice.is_deprioritized:
                self._promote_one(generation)
        if choice.crashes and (
            choice.finish or len(choice.tokens) >= choice.tokens_at_crash + _TOKENS_TO_CLEAR
        ):
            choice.crashes = 0
            if sequence == self._suspect:
                self._resubmit()
        if not generation.unfinished:
            self.end(generation)

    def _resubmit(self) -> None:
        """Give the worker the next suspect alone or, with none left, everything."""
        suspects = (e for e in self._unfinished() if e.choice.crashes >= CRASHES_OF_A_SUSPECT)
        self._suspect = next(suspects, None)
        if self._suspect:
            for _, choice in list(self._submitted.values()):
                self._withdraw(choice)
        self._send_held_back()

    def _resend(self, generation: Generation) -> None:
        for choice in generation.choices:
            self._withdraw(choice)
        self._send_held_back()

    def _unfinished(self) -> list[_Sequence]:
        return [
            _Sequence(generation, choice)
            for generation in self.active_requests
            for choice in generation.choices
            if not choice.finish
        ]

    def _send_held_back(self) -> None:
        self._send([self._suspect] if self._suspect else self._unfinished())

    def _send(self, sequences: list[_Sequence]) -> None:
        for sequence in sequences:
            generation, choice = sequence
            fits = self._fits(choice, self.tokens_granted, self.kv_bytes_granted)
            if (key := choice.prompt.adapter) and not self.adapters.is_loaded(key):
                continue  # A new worker is still loading it.
            if generation in self.pixels.waiting:
                continue
            if self.worker and choice.sequence_id is None and fits:
                if choice.prompt.media:
                    self.pixels.offer(generation, self.worker)
                choice.sequence_id = sequence_id = next(self._sequence_ids)
                choice.tokens_at_prefill = len(choice.tokens)
                self._submitted[sequence_id] = sequence
                self._send_pause()
                self.worker.send(generation.worker_request(choice, sequence_id))
                self._expect_progress()

    def _send_pause(self) -> None:
        if self.worker and self._pause_sent != self._resumes_at:
            self._pause_sent = self._resumes_at
            self.worker.send(Pause(max(0.0, self._resumes_at - trio.current_time())))

    def _fits(self, choice: Choice, tokens: int, kv_bytes: int) -> bool:
        """A span that no grant would hold goes to the worker, which says so."""
        span = choice.prompt.longest_span
        need = self.ready.footprint.peak_bytes(choice.length, span) if span else 0
        return choice.length <= tokens and min(need, self.kv_budget) <= kv_bytes

    def _withdraw(self, choice: Choice) -> None:
        if choice.sequence_id is not None:
            del self._submitted[choice.sequence_id]
            if self.worker:
                self.worker.send(Cancel(choice.sequence_id))
            choice.sequence_id = None

    def _promote_one(self, generation: Generation) -> None:
        """Give one more choice full priority. Otherwise a busy worker would starve the rest."""
        waiting = (each for each in generation.choices if each.is_deprioritized and not each.finish)
        if choice := next(waiting, None):
            choice.is_deprioritized = False
            if choice.sequence_id is not None:
                self._withdraw(choice)
                self._send([_Sequence(generation, choice)])

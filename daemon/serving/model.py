"""A model that is loaded: requests go to its worker, and the worker's news to their readers."""

import time
from collections.abc import Generator
from contextlib import contextmanager
from itertools import count

import structlog

from ...scheduler.messages import Cancel, Occupancy, Ready, Report
from ..errors import RequestError
from .generation import Choice, Generation, Request
from .process import WorkerProcess
from .profile import Profile

_log = structlog.get_logger()


class LoadedModel:
    def __init__(self, name: str, profile: Profile, ready: Ready, worker: WorkerProcess) -> None:
        self.name, self.profile, self.ready, self.worker = name, profile, ready, worker
        self.occupancy = Occupancy()
        self._numbers = count()
        self._live: dict[int, tuple[Generation, Choice]] = {}
        self._failure: RequestError | None = None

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
        generation = Generation(request, self.profile, self.ready.context_limit)
        numbers = [next(self._numbers) for _ in generation.choices]
        try:
            for number, choice in zip(numbers, generation.choices, strict=True):
                self._live[number] = generation, choice
                self.worker.send(generation.submission(number, choice))
            yield generation
        finally:
            for number in numbers:
                if self._live.pop(number, None):
                    self.worker.send(Cancel(number))
            self._log_summary(generation)

    def dispatch(self, report: Report) -> None:
        self.occupancy = report.occupancy
        for output in report.outputs:
            if output.id not in self._live:
                continue
            generation, choice = self._live[output.id]
            generation.deliver(choice, output)
            if choice.finish:
                del self._live[output.id]
                if not output.finish:  # A stop string, which the worker knows nothing of.
                    self.worker.send(Cancel(output.id))

    def fail(self, error: RequestError) -> None:
        """End every request, now and from now on."""
        self._failure = error
        for generation, _ in self._live.values():
            generation.fail(error)
        self._live.clear()

    def _log_summary(self, generation: Generation) -> None:
        usage, finishes = generation.usage, {choice.finish for choice in generation.choices}
        _log.info(
            "request",
            request=generation.request.id,
            model=self.name,
            outcome="failed" if generation.error else "cancelled" if None in finishes else "done",
            seconds=round(time.monotonic() - generation.started_at, 3),
            prompt_tokens=usage.prompt_tokens,
            cached_tokens=usage.cached_tokens,
            completion_tokens=usage.completion_tokens,
        )

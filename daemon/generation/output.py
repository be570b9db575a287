"""A running request: its worker's outputs become deltas, and its end becomes a log line."""

import time
from collections.abc import Iterator, Mapping
from hashlib import sha256
from typing import Any

import structlog
import trio
from msgspec.structs import asdict, replace

from ...models.plan import Prompt, Score
from ...scheduler.protocol import AddRequest, Fault, FinishReason, Output, SamplingParams
from .. import metrics
from ..config import limits
from ..errors import RequestError
from ..text.detokenizer import Detokenizer, StopScanner
from ..text.tokenizer import Tokenizer
from ..text.tools.parsing.parser import ReplyParser
from ..text.tools.parsing.reply import Fragment
from .context import RequestContext
from .loops import CHECK_INTERVAL, Loop, find_loop
from .request import Delta, GenerationRequest, Progress, Usage

# Clients retry a 503, and of these only a lack of memory is temporary.
_FAULT_STATUSES: dict[Fault | None, int] = {
    "grammar_failed": 400,
    "image_failed": 422,
    "not_finite": 422,
    "out_of_memory": 503,
}
_log = structlog.get_logger()


def values_per_token(params: SamplingParams) -> int:
    """What a token counts for in the limits on replies: itself and its log-probabilities."""
    return 1 if params.top_logprobs is None else 2 + params.top_logprobs


class Choice:
    """One sequence of a request, and the reply that it has made so far."""

    def __init__(
        self, index: int, prompt: Prompt, request: GenerationRequest, tokenizer: Tokenizer
    ) -> None:
        self.index, self.prompt = index, prompt
        self.tokens: list[int] = []
        self.prompt_scores: list[Score] = []
        self.cached_tokens = self.reasoning_tokens = self.calls = 0
        self.drafted_tokens = self.accepted_tokens = 0
        self.miss: str | None = None
        self.queued_seconds = 0.0
        self.finish: FinishReason | None = None
        self.loop: Loop | None = None  # What ended it with `length`, if it was no limit.
        self.scanner = StopScanner(request.stop)
        # `LoadedModel` maintains these five.
        self.sequence_id: int | None = None  # While a worker has it.
        self.is_deprioritized = index >= limits.CHOICES_AT_FULL_PRIORITY
        self.crashes = 0
        self.tokens_at_crash = self.tokens_at_prefill = 0

        config = request.parser_config
        markers = config.markers if config else ()
        self._detokenizer = Detokenizer(tokenizer, starts_text=request.starts_text, markers=markers)
        self._parser: ReplyParser | None = None
        if config and not config.is_plain:
            self._parser = ReplyParser(config, is_constrained=request.params.grammar is not None)
        self._stop, self._skips_special = request.stop, request.skip_special_tokens
        self._stops_loops, self._token_bytes = request.stops_loops, tokenizer.token_bytes
        self._allows_one_call = config is not None and not config.parallel_calls

    @property
    def length(self) -> int:
        return len(self.prompt.tokens) + len(self.tokens)

    def apply(self, output: Output) -> Delta | None:
        if not self.tokens:
            self.cached_tokens = output.cached_tokens
            self.queued_seconds = output.queued_seconds
            self.miss = self.miss or output.miss
        self.prompt_scores += output.prompt_scores
        self.drafted_tokens += output.drafted
        self.accepted_tokens += output.was_drafted
        if output.token is None and not output.finish:
            return None
        text = stop = ""
        if output.token is not None:
            self.tokens.append(output.token)
            if output.finish != "stop":
                text, stop = self._detokenize(output.token)
        self.finish = "stop" if stop else output.finish
        loop = None
        if self._stops_loops and not self.finish and len(self.tokens) % CHECK_INTERVAL == 0:
            loop = find_loop(self.tokens, self.prompt.tokens, self._token_bytes)
            self.finish = "length" if loop else None
        if self.finish:
            text += self._detokenizer.flush()
        fragments = [each for each in self._until_stop(self._parse(text)) if each.text]
        self.scanner.found = self.scanner.found or stop or None
        self.loop = loop if self.finish == "length" else None  # A stop string may have come first.
        return Delta(self.index, fragments, output.token, output.score, self.finish)

    def _detokenize(self, token: int) -> tuple[str, str]:
        """Returns (text, stop). `stop` is set if the token is special and is a stop string.

        Arguments and stop strings need a special token's text even where others are skipped.
        """
        keep = not self._skips_special
        if special := self._detokenizer.skips(token):
            is_argument = self._parser is not None and self._parser.may_be_in_call
            if special in self._stop and not is_argument:
                return "", special
            keep = keep or is_argument or any(special in stop for stop in self._stop)
        return self._detokenizer.add(token, keep=keep), ""

    def _parse(self, text: str) -> list[Fragment]:
        if not self._parser:
            return [Fragment("text", text)]
        fragments = self._parser.feed(text, is_last=self.finish is not None)
        self.reasoning_tokens += self._parser.is_reasoning
        return fragments

    def _until_stop(self, fragments: list[Fragment]) -> Iterator[Fragment]:
        """A stop string counts only in the answer's text. A second call may stop the reply too."""
        for fragment in fragments:
            kind, text = fragment
            if kind == "text":
                yield fragment if (safe := self.scanner.add(text)) == text else Fragment(kind, safe)
            else:
                yield Fragment("text", self.scanner.flush())
            if self.scanner.found or (kind == "call" and self.calls and self._allows_one_call):
                self.finish = "stop"
                return
            if kind != "text":
                self.calls += kind == "call"
                yield fragment
        if self.finish:
            yield Fragment("text", self.scanner.flush())


class Generation:
    """All the state of a running request. Deltas queue here, so a slow reader delays nobody."""

    def __init__(
        self,
        context: RequestContext,
        request: GenerationRequest,
        *,
        model: str,
        tokenizer: Tokenizer,
        context_limit: int,
    ) -> None:
        """Takes the request's quotas, so it may raise a 429."""
        self.id, self.request, self.model = context.id, request, model
        self.tokenizer = tokenizer
        self.context_limit = min(context_limit, request.context or context_limit)
        prompts = [prompt for prompt in request.prompts for _ in range(request.n)]
        capacity = context.capacity
        context.take(capacity.choices, len(prompts))
        context.take(capacity.tokens, sum(len(prompt.tokens) for prompt in prompts))
        self._unread = context.take(capacity.reply_values, free=limits.FREE_REPLY_VALUES)
        self._values_per_token = values_per_token(request.params)
        self.choices = [Choice(*each, request, tokenizer) for each in enumerate(prompts)]
        self.unfinished = len(self.choices)
        self.error: RequestError | None = None
        self.resumptions = 0  # After a worker's death.
        self.is_offered = False  # Whether a worker has been offered its new images.
        self.arrived_at = context.started_at  # Before the model was loaded and the prompt built.
        self._submitted_at = time.monotonic()
        self._first_token_at: float | None = None
        self._deltas: list[Delta] = []
        self._reader = trio.lowlevel.ParkingLot()

    @property
    def served_name(self) -> str:
        return self.request.preset or self.model

    @property
    def is_drained(self) -> bool:
        return not self.unfinished and not self._deltas

    @property
    def usage(self) -> Usage:
        """A prompt counts once, and as cached only as far as none of its choices computed it."""
        n, choices = self.request.n, self.choices
        by_prompt = [choices[at : at + n] for at in range(0, len(choices), n)]
        return Usage(
            prompt_tokens=sum(len(prompt.tokens) for prompt in self.request.prompts),
            cached_tokens=sum(min(each.cached_tokens for each in group) for group in by_prompt),
            completion_tokens=sum(len(choice.tokens) for choice in choices),
            reasoning_tokens=sum(choice.reasoning_tokens for choice in choices),
            image_tokens=sum(each.length for own in self.request.prompts for each in own.media),
        )

    def max_tokens(self, choice: Choice) -> int:
        return min(self.request.params.max_tokens, self.context_limit - len(choice.prompt.tokens))

    def worker_request(self, choice: Choice, sequence_id: int) -> AddRequest:
        """What any worker needs in order to go on with `choice` from where it stands."""
        params = self.request.params
        seed = _seed_of_choice(params.sampling.seed, choice.index % self.request.n)
        return AddRequest(
            id=sequence_id,
            prompt=choice.prompt,
            params=replace(
                params,
                max_tokens=self.max_tokens(choice),
                sampling=replace(params.sampling, seed=seed),
                priority=params.priority + choice.is_deprioritized,
            ),
            generated=list(choice.tokens),
            prompt_scores=len(choice.prompt_scores),
        )

    def apply(self, choice: Choice, output: Output) -> None:
        """Raises the `RequestError` that ends the request, if there is one."""
        if output.error:
            status = _FAULT_STATUSES[output.fault]
            raise RequestError(output.error, status=status, code=output.fault)
        tokens = len(output.prompt_scores) + (output.token is not None)
        self._unread.change(tokens * self._values_per_token)
        if delta := choice.apply(output):
            if not self._first_token_at:
                self._note_first_token(choice)
            self.unfinished -= delta.finish is not None
            self._deltas.append(delta)
            if choice.loop:
                fields = {"request": self.id, "model": self.model, "choice": choice.index}
                _log.warning("reply ended as a loop", **fields, **asdict(choice.loop))
            self._reader.unpark_all()

    def fail(self, error: RequestError) -> None:
        if self.unfinished:
            self.error = error
            self._reader.unpark_all()

    async def take(self) -> list[Delta]:
        """Wait for deltas and return all that there are. An error comes after the last of them."""
        while not self._deltas:
            if self.error:
                raise self.error
            await self._reader.park()
        deltas, self._deltas = self._deltas, []
        return deltas

    def release(self, deltas: list[Delta]) -> None:
        """These are being sent, so they no longer count against the quota."""
        tokens = sum(delta.token is not None for delta in deltas)
        self._unread.change(-tokens * self._values_per_token)

    def stats(self) -> dict[str, Any]:
        usage, choices = self.usage, self.choices
        first, now = self._first_token_at, time.monotonic()
        started = [choice for choice in choices if choice.tokens or choice.finish]
        queued = min((choice.queued_seconds for choice in started), default=None)
        decoded = usage.completion_tokens - len(started)
        before_worker = self._submitted_at - self.arrived_at
        return {
            "model": self.model,
            "preset": self.request.preset,
            "seconds": round(now - self.arrived_at, 4),
            "queue_seconds": None if queued is None else round(before_worker + queued, 4),
            "first_token_seconds": first and round(first - self.arrived_at, 4),
            "tokens_per_second": (
                round(decoded / (now - first), 1) if first and decoded > 0 and now > first else None
            ),
            "prompt_tokens": usage.prompt_tokens,
            "cached_tokens": usage.cached_tokens,
            "image_tokens": usage.image_tokens,
            "completion_tokens": usage.completion_tokens,
            "drafted_tokens": sum(choice.drafted_tokens for choice in choices),
            "accepted_tokens": sum(choice.accepted_tokens for choice in choices),
            "cache_miss": next((choice.miss for choice in choices if choice.miss), None),
            "resumptions": self.resumptions,
        }

    def progress(self, computed: Mapping[int, int]) -> Progress:
        """`computed` is from the worker's report. A prompt is as far as its furthest choice."""
        running = {
            choice: computed[choice.sequence_id]
            for choice in self.choices
            if choice.sequence_id is not None and choice.sequence_id in computed
        }
        done = [
            min(len(each.prompt.tokens), each.length if each.finish else running.get(each, 0))
            for each in self.choices
        ]
        n = self.request.n
        prefilled = sum(max(done[at : at + n]) for at in range(0, len(done), n))
        if any(tokens >= len(choice.prompt.tokens) for choice, tokens in running.items()):
            return Progress("decode", prefilled)
        return Progress("prefill" if running else "waiting", prefilled)

    def log_summary(self, *, with_text: bool) -> None:
        fields = self.stats()
        if with_text:
            fields["prompts"] = [self._text(prompt.tokens) for prompt in self.request.prompts]
            fields["replies"] = [self._text(choice.tokens) for choice in self.choices]
        log_request(self.id, fields, self.error, is_finished=not self.unfinished)

    def _note_first_token(self, choice: Choice) -> None:
        self._first_token_at, tokens = time.monotonic(), len(choice.prompt.tokens)
        metrics.recent.add_prompt(
            metrics.Lookup(self.id, self.model, tokens, choice.cached_tokens, choice.miss),
            first_token_seconds=self._first_token_at - self.arrived_at,
        )

    def _text(self, tokens: list[int]) -> str:
        return b"".join(map(self.tokenizer.token_bytes, tokens)).decode(errors="replace")


def log_request(
    request: str, fields: dict[str, Any], error: RequestError | None, *, is_finished: bool
) -> None:
    """Logs and counts one that reached a model and has ended."""
    summary = {"request": request, "outcome": "done"} | fields
    if error and error.code != "cancelled":
        summary |= {"outcome": "failed", "status": error.status, "code": error.code}
    elif not is_finished:
        summary["outcome"] = "cancelled"
    metrics.record_request(summary)
    (_log.warning if summary["outcome"] == "failed" else _log.info)("request", **summary)


def _seed_of_choice(seed: int, choice: int) -> int:
    """Hashed, so that one seed's second choice is not the next seed's first."""
    return int.from_bytes(sha256(f"{seed} {choice}".encode()).digest()[:8])

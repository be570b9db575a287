"""One sequence's progress: the tokens that are known, and how many of them are computed."""

from itertools import zip_longest

from ..cache.chain import TokenChain
from ..cache.index import Lease
from ..models.grammar import Guide
from ..models.plan import Draw, Outcome, Piece, Score
from .jobs import Fault, Finish, Output, Submit


class Sequence:
    def __init__(self, request: Submit, arrival: int, root: bytes, arrived_at: float) -> None:
        self.request = request
        self.rank = (request.priority, arrival)  # The lower may preempt the higher.
        self.chain = TokenChain(root, request.prompt + request.generated)
        self.guide: Guide | None = None  # It has seen every generated token of the chain.
        self.checkpoints: set[int] = set()
        self.lease: Lease | None = None  # None while it waits.
        # For each step under way that picks a token for it: which of that step's picks.
        self._awaited_picks: list[int] = []
        self.expected_hit = 0  # While it waits: what the cache held when last asked.
        self.arrived_at = arrived_at
        self.queued_seconds: float | None = None  # Known from its first admission.
        self.miss: str | None = None
        self.may_draft = True
        self._scored = request.prompt_scores if request.score_prompt else len(request.prompt) - 1
        self._cached_tokens = len(request.prompt)
        self._last = len(request.prompt) + request.max_tokens  # Its greatest length.

    @property
    def awaited(self) -> int:
        """Tokens that are being picked."""
        return len(self._awaited_picks)

    @property
    def length(self) -> int:
        """Known tokens, counting those that are being picked."""
        return len(self.chain) + len(self._awaited_picks)

    @property
    def gap(self) -> int:
        """Tokens that no step has been asked to compute yet."""
        return self.length - (self.lease.reserved if self.lease else self.expected_hit)

    @property
    def generated(self) -> int:
        return self.length - len(self.request.prompt)

    @property
    def room_for_drafts(self) -> int:
        return max(0, self.request.max_tokens - self.generated - 1) if self.may_draft else 0

    @property
    def is_decoding(self) -> bool:
        return self.lease is not None and self.generated > 0 and self.gap == 1

    @property
    def is_scoring(self) -> bool:
        return self._scored < len(self.request.prompt) - 1

    @property
    def reusable(self) -> int:
        """How many tokens the cache may supply. Rows whose logits are wanted must be computed."""
        return self._scored if self.is_scoring else len(self.chain) - 1

    def piece(self, lease: Lease, count: int, drafts: list[int]) -> Piece:
        """The work for the last `count` tokens that `lease` has reserved, and drafts after them."""
        request, tokens = self.request, self.chain.tokens
        end = lease.reserved - len(drafts)
        start = end - count
        follows = self._awaited_picks[-1] if self._awaited_picks else None
        draw = None
        if end == self.length and self.generated < request.max_tokens:
            history = tokens[: end - 1].tobytes() if request.sampling.has_penalty else b""
            draw = Draw(request.sampling, len(request.prompt), history, self.guide is not None)
        return Piece(
            start=start,
            tokens=(tokens[start:end].tolist() if follows is None else [0]) + drafts,
            follows=follows,
            tables=tuple(table.tobytes() for table in lease.tables),
            draw=draw,
            targets=request.prompt[start + 1 : end + 1] if self.is_scoring else [],
            top_logprobs=request.top_logprobs,
            drafts=len(drafts),
            trails=lease.trails(start),
        )

    def await_pick(self, number: int) -> None:
        self._awaited_picks.append(number)

    def suspend(self) -> None:
        """Forget the lease and the steps under way. The same tokens will be picked again."""
        self.expected_hit = self.lease.committed if self.lease else 0
        self.lease = None
        self._awaited_picks.clear()

    def absorb(self, piece: Piece, outcome: Outcome) -> list[Output]:
        """Take in what a step found, up to the sequence's end, and return the news."""
        if len(self.chain) == len(self.request.prompt):
            self._cached_tokens = max(0, self._cached_tokens - len(piece.tokens))
        # After a preemption, rows that were scored before may be computed again.
        prompt_scores = outcome.target_scores[max(0, self._scored - piece.start) :]
        self._scored += len(prompt_scores)
        outputs: list[Output] = []
        if outcome.tokens:
            del self._awaited_picks[0]
        elif prompt_scores or piece.end == self._last:
            outputs.append(self._output(finish="length" if piece.end == self._last else None))
        for token, score in zip_longest(outcome.tokens, outcome.scores):
            outputs.append(output := self._append(token, score))
            output.was_drafted = len(outputs) < len(outcome.tokens)
            if output.finish:
                break
        if outputs:
            first = outputs[0]
            first.prompt_scores, first.drafted = prompt_scores, piece.drafts
            first.miss, self.miss = self.miss, None
        return outputs

    def failure(self, fault: Fault, reason: str) -> Output:
        return Output(
            self.request.id, self._cached_tokens, finish="stop", error=reason, fault=fault
        )

    def _append(self, token: int, score: Score | None) -> Output:
        if self.guide:
            self.guide.advance(token)
            if error := self.guide.error:
                return self.failure(
                    "grammar_failed", f"the reply's format could not be enforced: {error}"
                )
        self.chain.tokens.append(token)
        if token in self.request.stop_tokens:
            return self._output(token, score, "stop")
        return self._output(token, score, "length" if len(self.chain) == self._last else None)

    def _output(
        self,
        token: int | None = None,
        score: Score | None = None,
        finish: Finish | None = None,
    ) -> Output:
        return Output(
            self.request.id,
            self._cached_tokens,
            token,
            score,
            finish=finish,
            queued_seconds=self.queued_seconds or 0.0,
        )

"""What a worker is asked to generate, and what it gives back."""

from typing import Literal

from msgspec import Struct

from ..models.plan import Sampling, Score

Finish = Literal["stop", "length"]
Fault = Literal["grammar_failed", "not_finite", "out_of_memory"]


class Submit(Struct, tag=True, frozen=True, kw_only=True):
    """A sequence to generate. Its prompt and `max_tokens` must fit the context limit."""

    id: int
    prompt: list[int]
    max_tokens: int
    sampling: Sampling = Sampling()
    stop_tokens: frozenset[int] = frozenset()
    top_logprobs: int | None = None
    score_prompt: bool = False
    priority: int = 0  # Lower goes first.
    cache_salt: str = ""
    grammar: str | None = None  # In llguidance's Lark. It governs the reply from its first token.
    # What an earlier worker has delivered already. The sequence goes on from there.
    generated: list[int] = []
    prompt_scores: int = 0


class Output(Struct, array_like=True):
    """One sequence's news from one step. A step that keeps drafts gives one for each token."""

    id: int
    cached_tokens: int
    token: int | None = None
    score: Score | None = None
    prompt_scores: list[Score] = []  # They continue from the prompt's second token.
    finish: Finish | None = None
    miss: str | None = None  # Why more was not cached. Only a sequence's first output says.
    queued_seconds: float = 0.0  # From its arrival at this worker to its first admission.
    error: str | None = None  # Why it has ended early.
    fault: Fault | None = None  # The kind of that error.
    drafted: int = 0  # A step's first output says how many drafts it checked.
    was_drafted: bool = False

"""How much prefill a step may take, from what recent steps cost."""

import math

from ..models.plan import Plan

# Prefill's share of a step, while others stream: this long, or this many decode steps' worth.
_STREAMING_SECONDS = 0.05
_STREAMING_DECODES = 3
# With nobody streaming, steps are still kept short enough to notice arrivals and hang-ups.
_QUIET_SECONDS = 1.0
_FIRST_WORK = 64.0
_LEAST_WORK = 16.0
# The context at which a token's attention costs as much as the rest of it, near enough.
_ATTENTION_HORIZON = 8192
_MEMORY = 0.7
_CLOCK_TICK = 1e-6
# A step that compiles something takes far longer than its like will again.
_LARGEST_SURPRISE = 3.0


def work(start: int, count: int) -> float:
    """The cost of `count` tokens from `start`, in tokens that have no context."""
    return count * (1 + (start + count / 2) / _ATTENTION_HORIZON)


def tokens_within(budget: float, start: int) -> int:
    """The inverse of `work`."""
    reach = _ATTENTION_HORIZON + start
    return int(math.sqrt(reach**2 + 2 * _ATTENTION_HORIZON * max(budget, 0)) - reach)


class Pacer:
    def __init__(self) -> None:
        self._decode_seconds = 0.0
        # Decaying sums, so that large steps, which say most about the rate, count most.
        self._prefill_work = 0.0
        self._prefill_seconds = 0.0

    def prefill_budget(self, *, streaming: bool) -> float:
        if not self._prefill_work:
            return _FIRST_WORK
        seconds = _QUIET_SECONDS
        if streaming:
            seconds = max(_STREAMING_SECONDS, _STREAMING_DECODES * self._decode_seconds)
        return max(_LEAST_WORK, seconds * self._prefill_work / self._prefill_seconds)

    def observe(self, plan: Plan, seconds: float) -> None:
        if plan.only_decodes:
            known = self._decode_seconds or seconds
            seconds = min(seconds, _LARGEST_SURPRISE * known)
            self._decode_seconds = _MEMORY * known + (1 - _MEMORY) * seconds
            return
        done = sum(work(p.start, len(p.tokens)) for p in plan.pieces if len(p.tokens) > 1)
        if done < _LEAST_WORK / 2:
            return
        # Any step pays about one decode step for reading the weights.
        seconds = max(seconds - self._decode_seconds, seconds / 4, _CLOCK_TICK)
        if self._prefill_work:
            expected = done * self._prefill_seconds / self._prefill_work
            seconds = min(seconds, _LARGEST_SURPRISE * expected)
        self._prefill_work = _MEMORY * self._prefill_work + done
        self._prefill_seconds = _MEMORY * self._prefill_seconds + seconds

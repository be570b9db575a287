"""What a step costs with so many drafts, from steps that have run under the same load."""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

_MOST_DRAFTS = 7
_REMEMBERED_STEPS = 5
_LEAST_SAMPLES = 3
_AGREEMENT = 1.5  # Samples within this factor of each other bear each other out.
# A cost this many steps old is measured again, if it then looks promising.
_LIFETIME = 1000
# Guesses err low, so that a depth is tried before it is ruled out.
_FIRST_GUESS = 0.1  # A draft's cost, in plain steps.
_OPTIMISM = 0.5  # Beyond the deepest measured, each draft adds this share of what one did.
_BOLDEST_TRY = 4  # Rows beyond the deepest measured. One more draft each may always be tried.
_CONTEXT_UNIT = 4096


class Load(NamedTuple):
    """Steps whose loads are equal cost about the same."""

    sequences: int
    context: int

    @classmethod
    def of(cls, positions: Sequence[int]) -> "Load":
        return cls(_rounded(len(positions)), (sum(positions) // _CONTEXT_UNIT).bit_length())


@dataclass
class _Samples:
    seconds: deque[float] = field(default_factory=lambda: deque(maxlen=_REMEMBERED_STEPS))
    step: int = 0  # Of the latest.

    @property
    def cost(self) -> float | None:
        """The second least, once the least bears it out or no more are kept.

        Any step may compile something, and one that overlapped it can seem to take no time.
        """
        if len(self.seconds) < _LEAST_SAMPLES:
            return None
        least, second, *_ = sorted(self.seconds)
        is_known = second <= least * _AGREEMENT or len(self.seconds) == _REMEMBERED_STEPS
        return second if is_known else None


class StepCosts:
    def __init__(self) -> None:
        # By load, how many sequences draft, and depth.
        self._samples: dict[tuple[Load, int, int], _Samples] = {}
        self._steps = 0

    def record(self, load: Load, drafting: int, depth: int, seconds: float) -> None:
        self._steps += 1
        samples = self._samples.setdefault((load, _rounded(drafting), depth), _Samples())
        if self._steps - samples.step > _LIFETIME:
            samples.seconds.clear()
        samples.seconds.append(seconds)
        samples.step = self._steps

    def in_plain_steps(self, load: Load, drafting: int) -> list[float]:
        """The cost of each depth that may be tried, from 0. Empty until a plain step's is known."""
        if not (plain := self._measured(load, 0, 0)):
            return []
        costs, shallowest = [1.0], 0
        for depth in range(1, _MOST_DRAFTS + 1):
            if seconds := self._measured(load, _rounded(drafting), depth):
                last, gap = costs[-1], depth - len(costs) + 1
                costs += [last + (seconds / plain - last) * (n + 1) / gap for n in range(gap)]
                shallowest = shallowest or depth
        deepest, slope = len(costs) - 1, _FIRST_GUESS
        # Not from depth 0: a round also gives up overlapping, and that is paid only once.
        if deepest > shallowest:
            slope = max(0, _OPTIMISM * (costs[-1] - costs[shallowest]) / (deepest - shallowest))
        untried = min(_MOST_DRAFTS - deepest, max(1, _BOLDEST_TRY // drafting))
        return costs + [costs[-1] + slope * (n + 1) for n in range(untried)]

    def _measured(self, load: Load, drafting: int, depth: int) -> float | None:
        samples = self._samples.get((load, drafting, depth))
        return samples.cost if samples and self._steps - samples.step <= _LIFETIME else None


def _rounded(sequences: int) -> int:
    return sequences if sequences <= 8 else -(-sequences // 8) * 8

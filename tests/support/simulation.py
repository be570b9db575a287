"""A model made of integers, whose picks are wrong unless every page that it reads is right.

Each stored row holds a hash of all the tokens up to it, built from the rows before as read through
the page table. So stale, shared, moved or missing pages show up, for every kind of state.
"""

from array import array
from itertools import pairwise

from treadle.cache.index import PrefixCache
from treadle.cache.layout import Alias, FixedState, Layout, PagedRows
from treadle.models.plan import Outcome, Score
from treadle.scheduler.engine import Engine
from treadle.scheduler.policy import Limits, Scheduler

VOCABULARY = 50
FULL = PagedRows((4,), "float32")
WINDOW = PagedRows((2,), "float32", window=24)
FIXED = FixedState((40,), "float32")
COMPRESSED = PagedRows((8,), "float32", tokens_per_row=32)
LAYOUTS = {
    "full": [FULL, FULL],
    "window": [WINDOW],
    "window-and-full": [WINDOW, FULL, Alias(0)],
    "recurrent": [FIXED, FULL],
    "everything": [WINDOW, COMPRESSED, FIXED, FULL],
}


def extend(state, token):
    return hash((state, token))


def true_reply(prompt, length):
    state, reply = 0, []
    for token in prompt:
        state = extend(state, token)
    while len(reply) < length:
        reply.append(state % VOCABULARY)
        state = extend(state, reply[-1])
    return reply


class SimulatedStep:
    def __init__(self, device, outcomes, finishes_at):
        self._device, self._outcomes, self._finishes_at = device, outcomes, finishes_at

    def outcomes(self):
        self._device.now = max(self._device.now, self._finishes_at)
        return self._outcomes


class SimulatedDevice:
    """A step takes `step_seconds`, and `token_seconds` for each token, on a clock of its own."""

    def __init__(self, layout, overlaps, step_seconds, token_seconds):
        self.layout, self.overlaps = layout, overlaps
        self.step_seconds, self.token_seconds = step_seconds, token_seconds
        self.pools = [[] for _ in layout.groups]
        self.plans = []
        self.now = self._free_at = 0.0
        self._picks = []

    def launch(self, plan):
        self.plans.append(plan)
        for order in plan.resizes:
            pool = self.pools[order.group]
            for old, new in order.moves.items():
                pool[new] = pool[old]
            pool[:] = pool[: order.capacity] + [{} for _ in range(order.capacity - len(pool))]
        outcomes = [self._compute(piece) for piece in plan.pieces]
        self._picks = [each.token for each in outcomes if each.token is not None] or self._picks
        tokens = sum(len(piece.tokens) for piece in plan.pieces)
        cost = self.step_seconds + tokens * self.token_seconds
        self._free_at = max(self.now, self._free_at) + cost
        return SimulatedStep(self, outcomes, self._free_at)

    def _compute(self, piece):
        tokens = piece.tokens if piece.follows is None else [self._picks[piece.follows]]
        ends = {
            self._advance(group, pool, array("i", table), piece.start, tokens)
            for group, pool, table in zip(self.layout.groups, self.pools, piece.tables, strict=True)
        }
        assert len(ends) == 1, "the groups hold different histories"
        return Outcome(
            token=ends.pop() % VOCABULARY if piece.draw else None,
            target_scores=[Score(target, []) for target in piece.targets],
        )

    def _advance(self, group, pool, table, start, tokens):
        def page(position):
            number = table[position // group.page_tokens]
            assert number >= 0, "a page that is needed is not held"
            return pool[number]

        is_fixed = isinstance(group.state, FixedState)
        state = 0
        if is_fixed and start:
            state, covers = page(start - 1)["state"]
            assert covers == start, "fixed state is from another position"
        elif start:
            first = min(group.first_visible(start), start - 1)
            rows = [page(at)[at % group.page_tokens] for at in range(first, start)]
            for (_, earlier), (parent, _) in pairwise(rows):
                assert earlier == parent, "rows are from different sequences"
            state = rows[-1][1]
        for position, token in enumerate(tokens, start):
            parent, state = state, extend(state, token)
            if not is_fixed:
                page(position)[position % group.page_tokens] = parent, state
        if is_fixed:
            page(start + len(tokens) - 1)["state"] = state, start + len(tokens)
        return state


def simulated_engine(
    layout="full", *, budget=10**7, overlaps=True, step_seconds=0.01, token_seconds=1e-4, **limits
):
    layout = Layout(LAYOUTS[layout])
    device = SimulatedDevice(layout, overlaps, step_seconds, token_seconds)
    cache = PrefixCache(layout, budget)
    scheduler = Scheduler(cache, "simulated", Limits(**limits), clock=lambda: device.now)
    return Engine(scheduler, device, clock=lambda: device.now), device

"""Decides what each step computes. It deals in integers alone.

- Decodes go first. Prefill fills a budget set in time, shortest remainder first; every few steps
  the oldest goes first instead, so that long prompts are not starved.
- Pages are taken as tokens are computed. When none is left, a sequence preempts those that rank
  below it, so the first in rank always gets on.
- What does not fit waits while smaller work goes by. Once overtaken often enough it is overdue,
  and preempts later arrivals as soon as that makes it fit.
- One step may be planned while another runs, if that one only decodes, without drafts. A sequence
  that ends or is preempted meanwhile has lost its lease, and its results are dropped.
- Drafts get their pages last, and never at the cost of a preemption.
- A sequence with a grammar waits apart until that is compiled.
"""

import math
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from itertools import accumulate, count

from ..cache.chain import root_digest
from ..cache.history import History
from ..cache.index import NO_PAGE, Lease, PrefixCache
from ..models.grammar import Grammars, Guide
from ..models.plan import Masks, Outcome, Plan
from .drafting import Drafting
from .jobs import Output, Submit
from .messages import Occupancy
from .pacing import Pacer, tokens_within, work
from .sequence import Sequence

# Templates rewrite about this much of a prompt's end when the next turn is added.
_REWRITTEN_TAIL = 8
_OLDEST_FIRST_EVERY = 4
_MOST_OVERTAKES = 16
# In one step. Every scored row has logits over the whole vocabulary.
_MOST_SCORED_ROWS = 256


@dataclass(frozen=True)
class Limits:
    running: int = 64
    prefill_tokens: int = 2048


@dataclass(frozen=True)
class Batch:
    """A plan, and whose pieces it holds."""

    plan: Plan
    owners: list[tuple[Sequence, Lease]]

    @property
    def first_picks(self) -> list[int]:
        """For each piece, the number of its first pick among the step's."""
        return list(accumulate((piece.picks for piece in self.plan.pieces), initial=0))[:-1]


class Scheduler:
    def __init__(
        self,
        cache: PrefixCache,
        model_identity: str,
        limits: Limits,
        clock: Callable[[], float] = time.perf_counter,
        grammars: Grammars | None = None,
        drafting: Drafting | None = None,
    ) -> None:
        self.cache = cache
        self._identity, self._limits, self._clock = model_identity, limits, clock
        self._grammars, self._drafting = grammars, drafting
        self._pacer = Pacer()
        self._history = History(cache)
        self._compiling: dict[int, Sequence] = {}
        self._sequences: dict[int, Sequence] = {}
        self._running: dict[Sequence, Lease] = {}
        self._chosen: dict[Sequence, int] = {}  # Token counts in the step being planned.
        self._overtakes: dict[Sequence, int] = {}  # For those that wait for room.
        self._arrivals = count()
        self._prefill_steps = 0
        # False once the waiting have been turned away, until something happens that may help.
        self._may_admit = True
        self._computed_tokens = 0
        self._preemptions = 0
        self._drafted_tokens = self._accepted_tokens = 0

    @property
    def is_idle(self) -> bool:
        return not self._sequences and not self._compiling

    @property
    def occupancy(self) -> Occupancy:
        pages = self.cache.pages
        return Occupancy(
            running=len(self._running),
            waiting=len(self._compiling) + len(self._sequences) - len(self._running),
            pages_in_use=pages.held_count,
            kv_bytes_in_use=pages.held_bytes,
            kv_bytes_allocated=pages.pool_bytes,
            computed_tokens=self._computed_tokens,
            preemptions=self._preemptions,
            drafted_tokens=self._drafted_tokens,
            accepted_tokens=self._accepted_tokens,
        )

    def add(self, request: Submit) -> None:
        root = root_digest(self._identity, request.cache_salt)
        sequence = Sequence(request, next(self._arrivals), root, self._clock())
        if request.grammar is None:
            self._enqueue(sequence)
            return
        assert self._grammars, "this scheduler was made without grammars"
        sequence.guide = self._grammars.guide(
            request.grammar, request.generated, request.stop_tokens
        )
        self._compiling[request.id] = sequence

    def cancel(self, sequence_id: int) -> None:
        """Does nothing for a sequence that has ended already."""
        if sequence := self._sequences.pop(sequence_id, None):
            self._release(sequence)
        elif (sequence := self._compiling.pop(sequence_id, None)) and sequence.guide:
            sequence.guide.abandon()

    def wait_for_grammar(self, seconds: float) -> None:
        """For a caller with no step to run."""
        if (oldest := next(iter(self._compiling.values()), None)) and oldest.guide:
            oldest.guide.wait(seconds)

    def plan(self) -> Batch | None:
        for number, sequence in list(self._compiling.items()):
            if sequence.guide and sequence.guide.is_compiled:
                self._enqueue(self._compiling.pop(number))
        for sequence in sorted(self._running, key=lambda each: each.rank):
            if sequence.is_decoding and sequence.generated < sequence.request.max_tokens:
                self._reserve(sequence, 1)
        decoding = list(self._chosen)
        self._choose_prefills()
        chosen, self._chosen = self._chosen, {}
        if not chosen:
            return None
        drafts = self._reserve_drafts([each for each in decoding if each in chosen])
        # Pieces are made last, since reserving for one sequence may move another's pages.
        owners = [(sequence, self._running[sequence]) for sequence in chosen]
        pieces = [each.piece(lease, chosen[each], drafts.get(each, [])) for each, lease in owners]
        batch = Batch(Plan(pieces, self.cache.take_resizes()), owners)
        for sequence, piece, number in zip(chosen, pieces, batch.first_picks, strict=True):
            if piece.draw:
                sequence.await_pick(number)
        return batch

    def masks(self, batch: Batch, drafts: list[list[int]]) -> Masks:
        """What the grammars allow a step to pick. Every step before it must have settled."""
        guides: dict[int, Guide] = {}
        for (sequence, lease), piece, first, own in zip(
            batch.owners, batch.plan.pieces, batch.first_picks, drafts, strict=True
        ):
            if piece.draw and sequence.lease is lease and sequence.guide:
                guides.update(enumerate(sequence.guide.along(own), first))
        if not (guides and self._grammars):
            return {}
        return dict(zip(guides, self._grammars.masks(list(guides.values())), strict=True))

    def settle(self, batch: Batch, outcomes: list[Outcome], seconds: float | None) -> list[Output]:
        """Take in a finished step and what it cost, if known. Steps settle in the order planned."""
        if seconds is not None:
            self._pacer.observe(batch.plan, seconds)
        if self._drafting:
            self._drafting.note_step(batch.plan, seconds)
        outputs: list[Output] = []
        for (sequence, lease), piece, outcome in zip(
            batch.owners, batch.plan.pieces, outcomes, strict=True
        ):
            self._computed_tokens += len(piece.tokens)
            if sequence.lease is not lease:
                continue
            self.cache.commit(lease, len(piece.tokens) - piece.drafts)
            outputs += (news := sequence.absorb(piece, outcome))
            if piece.drafts and self._drafting:
                self.cache.commit_drafts(lease, len(news) - 1)
                self._drafting.note_round(sequence, piece.drafts, len(outcome.tokens) - 1)
                self._drafted_tokens += piece.drafts
                self._accepted_tokens += sum(output.was_drafted for output in news)
            if news and news[-1].finish:
                self.cancel(sequence.request.id)
        self._may_admit |= not batch.plan.only_decodes
        return outputs

    def _reserve_drafts(self, decoding: list[Sequence]) -> dict[Sequence, list[int]]:
        proposed = self._drafting.propose(decoding) if self._drafting else {}
        return {
            sequence: drafts
            for sequence, drafts in proposed.items()
            if self.cache.reserve(self._running[sequence], len(drafts), drafts=True)
        }

    def _enqueue(self, sequence: Sequence) -> None:
        sequence.expected_hit = self.cache.deepest_hit(sequence.chain, sequence.reusable)
        if self.cache.layout.needs_checkpoints:
            self._place_checkpoints(sequence)
        self._sequences[sequence.request.id] = sequence
        self._may_admit = True

    def _place_checkpoints(self, sequence: Sequence) -> None:
        boundary_before = self.cache.layout.boundary_before
        sequence.checkpoints.add(boundary_before(len(sequence.chain) - _REWRITTEN_TAIL))
        for other in self._sequences.values():
            shared = min(sequence.chain.shared_length(other.chain), sequence.reusable)
            if other.generated == 0 and shared > sequence.expected_hit:
                sequence.checkpoints.add(boundary_before(shared))
                other.checkpoints.add(boundary_before(shared))

    def _choose_prefills(self) -> None:
        budget = self._pacer.prefill_budget(streaming=bool(self._chosen))
        tokens_left, scored_left = self._limits.prefill_tokens, _MOST_SCORED_ROWS
        may_admit, self._may_admit = self._may_admit or not self._running, False
        prefilling: list[Sequence] = []
        for sequence in self._prefill_order(
            self._sequences.values() if may_admit else self._running
        ):
            if prefilling and (budget < 1 or tokens_left < 1):
                self._may_admit |= may_admit
                break
            must_wait = sequence.is_scoring and scored_left < 1
            if must_wait or self._follows_any(sequence, prefilling):
                self._may_admit |= may_admit
                continue
            lease = sequence.lease or (self._admit(sequence) if may_admit else None)
            if lease is None:
                continue
            self.cache.skip_ahead(lease, sequence.reusable)
            start = lease.reserved
            affordable = min(tokens_left, max(1, tokens_within(budget, start)))
            if sequence.is_scoring:
                affordable = min(affordable, scored_left)
            if taken := self._reserve(sequence, self._chunk(sequence, lease, affordable)):
                prefilling.append(sequence)
                budget -= work(start, taken)
                tokens_left -= taken
                scored_left -= taken * sequence.is_scoring
        self._prefill_steps += bool(prefilling)

    def _prefill_order(self, sequences: Iterable[Sequence]) -> list[Sequence]:
        oldest_first = self._prefill_steps % _OLDEST_FIRST_EVERY == _OLDEST_FIRST_EVERY - 1
        return sorted(
            (each for each in sequences if not each.is_decoding and each not in self._chosen),
            key=lambda each: (
                each.request.priority,
                0 if oldest_first or self._is_overdue(each) else each.gap,
                each.rank,
            ),
        )

    def _follows_any(self, sequence: Sequence, leaders: list[Sequence]) -> bool:
        """Whether this step already computes what `sequence` could then take from the cache."""
        done = sequence.lease.committed if sequence.lease else 0
        for leader in leaders:
            if leader.lease is None:
                continue
            goal = self.cache.next_shareable(leader.lease)
            if (
                done < goal <= min(sequence.reusable, len(leader.chain))
                and leader.chain.digest(goal) == sequence.chain.digest(goal)
                and self.cache.deepest_hit(sequence.chain, sequence.reusable, done) < goal
            ):
                return True
        return False

    def _chunk(self, sequence: Sequence, lease: Lease, affordable: int) -> int:
        """How many tokens to take. A chunk ends on a boundary if it can, for others to reuse."""
        layout, start = self.cache.layout, lease.reserved
        if layout.needs_checkpoints:
            affordable = min(affordable, self.cache.next_shareable(lease) - start)
        if affordable >= sequence.gap:
            return sequence.gap
        aligned = layout.boundary_before(start + affordable) - start
        return aligned if aligned > 0 else affordable

    def _admit(self, sequence: Sequence) -> Lease | None:
        """Open a lease if all that the sequence knows will fit beside those running."""
        if not self._make_room_for(sequence):
            self._overtakes.setdefault(sequence, 0)
            return None
        self._overtakes.pop(sequence, None)
        for each in self._overtakes:
            self._overtakes[each] += each.rank < sequence.rank
        self._may_admit = True  # Somebody may be overdue now.
        if sequence.queued_seconds is None:
            sequence.queued_seconds = self._clock() - sequence.arrived_at
            sequence.miss = self._history.explain_miss(sequence.chain, sequence.reusable)
        lease = self.cache.open(sequence.chain, sequence.checkpoints)
        sequence.lease = self._running[sequence] = lease
        return lease

    def _is_overdue(self, sequence: Sequence) -> bool:
        return self._overtakes.get(sequence, 0) >= _MOST_OVERTAKES

    def _make_room_for(self, sequence: Sequence) -> bool:
        """Preempt lower priorities, and later arrivals for one overdue, but only if that helps."""
        if self._fits_beside(sequence, self._running):
            return True
        bar = sequence.rank if self._is_overdue(sequence) else (sequence.request.priority, math.inf)
        staying = {each: lease for each, lease in self._running.items() if each.rank < bar}
        if len(staying) == len(self._running) or not self._fits_beside(sequence, staying):
            return False
        while len(self._running) > len(staying) and not self._fits_beside(sequence, self._running):
            self._preempt(max(self._running, key=lambda each: each.rank))
        return True

    def _fits_beside(self, sequence: Sequence, others: dict[Sequence, Lease]) -> bool:
        if not others:
            return True
        if len(others) >= self._limits.running:
            return False
        cache = self.cache
        sequence.expected_hit = cache.deepest_hit(sequence.chain, sequence.reusable)
        # A page of headroom each, or the newcomer would be preempted almost at once.
        headroom = cache.layout.alignment
        promised = sum(
            cache.bytes_to_reach(lease, each.length + headroom) for each, lease in others.items()
        )
        wanted = cache.bytes_to_open(
            sequence.chain, sequence.expected_hit, sequence.length + headroom
        )
        held = cache.pages.held_bytes
        if others is not self._running:
            held = sum(
                len({page for lease in others.values() for page in lease.tables[n]} - {NO_PAGE})
                * group.page_bytes
                for n, group in enumerate(cache.layout.groups)
            )
        return held + promised + wanted <= cache.pages.budget

    def _reserve(self, sequence: Sequence, wanted: int) -> int:
        """Put up to `wanted` tokens of a running sequence into the step; return how many."""
        lease = self._running[sequence]
        while not self.cache.reserve(lease, wanted):
            if wanted > 1:
                wanted //= 2
                continue
            victim = max(self._running, key=lambda each: each.rank)
            if victim is sequence:
                return 0
            self._preempt(victim)
        self._chosen[sequence] = wanted
        return wanted

    def _preempt(self, sequence: Sequence) -> None:
        self._preemptions += 1
        self._release(sequence)

    def _release(self, sequence: Sequence) -> None:
        if lease := self._running.pop(sequence, None):
            self._history.remember(sequence.chain, lease.committed)
            self.cache.close(lease)
            sequence.suspend()
        self._chosen.pop(sequence, None)
        self._overtakes.pop(sequence, None)
        self._may_admit = True

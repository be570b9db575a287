"""Where a new sequence leaves state behind, for models that cannot resume at just any page."""

from collections.abc import Iterable

from ..cache.layout import Layout
from .sequence import Sequence

# Templates rewrite about this much of a prompt's end when the next turn is added.
_REWRITTEN_TAIL = 8


def place_checkpoints(layout: Layout, sequence: Sequence, others: Iterable[Sequence]) -> None:
    """Near its end, and where it parts from prompts that are still to be computed."""
    reusable = sequence.reusable
    sequence.checkpoints.add(layout.boundary_before(len(sequence.chain) - _REWRITTEN_TAIL))
    for other in others:
        if other.generated:
            continue
        shared = min(sequence.chain.shared_length(other.chain), reusable)
        if shared > sequence.expected_hit:
            sequence.checkpoints.add(parting := layout.boundary_before(shared))
            other.checkpoints.add(parting)

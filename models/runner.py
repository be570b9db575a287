"""Carries plans out on the device."""

from collections.abc import Sequence
from itertools import accumulate

import mlx.core as mx

from ..cache.arrays import evaluate, numpy_view, start_evaluating
from .forward import Forward
from .model import Model
from .ops.tables import is_long
from .plan import Masks, Outcome, Piece, Plan
from .sampling import Row, Scores, pick, restrict


class Step:
    """A step that the device has been given."""

    def __init__(self, pieces: Sequence[Piece]) -> None:
        self.pieces = pieces
        self.picks: mx.array | None = None  # One for each piece that draws, in order.
        self.pick_scores: Scores | None = None
        self.target_scores: dict[int, Scores] = {}  # By the piece's number.
        self.unread: mx.array | None = None  # Evaluated only for the pool writes behind it.
        # What the picks are made from: a row each of logits, and of the token that gave them.
        self.inputs: tuple[mx.array, mx.array] | None = None

    @property
    def arrays(self) -> list[object]:
        scores = [self.pick_scores, *self.target_scores.values()]
        return [self.picks, self.inputs, self.unread, [each.arrays for each in scores if each]]

    def outcomes(self) -> list[Outcome]:
        """Wait for the device, and give an outcome for each piece."""
        evaluate(self.arrays)
        outcomes = [Outcome() for _ in self.pieces]
        drawn = [(p, o) for p, o in zip(self.pieces, outcomes, strict=True) if p.draw]
        if self.picks is not None:
            for (_, outcome), token in zip(drawn, numpy_view(self.picks).tolist(), strict=True):
                outcome.token = token
        if self.pick_scores:
            scores = self.pick_scores.read([piece.top_logprobs or 0 for piece, _ in drawn])
            for (piece, outcome), score in zip(drawn, scores, strict=True):
                outcome.score = None if piece.top_logprobs is None else score
        for number, scores in self.target_scores.items():
            piece = self.pieces[number]
            counts = [piece.top_logprobs or 0] * len(piece.targets)
            outcomes[number].target_scores = scores.read(counts)
        return outcomes


class Runner:
    def __init__(self, model: Model, forward: Forward) -> None:
        self._model, self._forward = model, forward
        self._last_picks = mx.zeros(1, mx.int32)

    @property
    def overlaps(self) -> bool:
        return self._forward.overlaps

    def launch(self, plan: Plan) -> Step:
        """Start a step and return. Only a step that picks may be running still.

        If the plan needs masks, `draw` must follow before the next launch.
        """
        for order in plan.resizes:
            self._forward.resize(order)
        step = Step(plan.pieces)
        if not plan.pieces:
            return step
        if plan.only_decodes:
            count = len(plan.pieces)
            tokens = self._tokens(plan.pieces, self._forward.decode_rows(count))
            logits = self._forward.decode(tokens, plan.pieces)
            step.inputs = logits[:count], tokens[:count]
        else:
            self._launch_mixed(step, plan.pieces)
        if plan.needs_masks:
            start_evaluating(step.arrays)
        else:
            self.draw(step, {})
        return step

    def draw(self, step: Step, masks: Masks) -> None:
        """Queue a step's picks behind its forward pass."""
        if step.inputs:
            (logits, last_tokens), step.inputs = step.inputs, None
            rows = [Row(piece.draw, piece.end) for piece in step.pieces if piece.draw]
            step.picks = self._last_picks = pick(restrict(logits, masks), rows, last_tokens)
            counts = [p.top_logprobs for p in step.pieces if p.draw and p.top_logprobs is not None]
            if counts:
                step.pick_scores = Scores(logits, step.picks, max(counts))
        start_evaluating(step.arrays)

    def _launch_mixed(self, step: Step, pieces: Sequence[Piece]) -> None:
        order = sorted(range(len(pieces)), key=lambda number: is_long(pieces[number]))
        packed = [pieces[number] for number in order]
        ends = dict(zip(order, accumulate(len(piece.tokens) for piece in packed), strict=True))
        tokens = self._tokens(packed, ends[order[-1]])
        hidden = self._forward.hidden(tokens, packed)
        if drawing := [number for number, piece in enumerate(pieces) if piece.draw]:
            rows = mx.array([ends[number] - 1 for number in drawing])
            step.inputs = self._model.logits(hidden[rows]), tokens[rows]
        else:
            step.unread = hidden
        for number, piece in enumerate(pieces):
            if piece.targets:
                first = ends[number] - len(piece.tokens)
                logits = self._model.logits(hidden[first : first + len(piece.targets)])
                targets = mx.array(piece.targets)
                step.target_scores[number] = Scores(logits, targets, piece.top_logprobs or 0)

    def _tokens(self, pieces: Sequence[Piece], rows: int) -> mx.array:
        """Always taken through the last picks, which orders this step after that one."""
        known = [token for piece in pieces for token in piece.tokens]
        known += [0] * (rows - len(known))
        sources = list(range(rows))
        row = 0
        for piece in pieces:
            if piece.follows is not None:
                sources[row] = rows + piece.follows
            row += len(piece.tokens)
        return mx.concatenate([mx.array(known), self._last_picks])[mx.array(sources)]

"""Picks a token for every row of a batch, on the device.

A pick is the argmax of the processed logits plus Gumbel noise keyed by (seed, position). That is an
exact draw from their softmax, and it depends on nothing but the request.
The order is a grammar's mask, bias, penalties, temperature, top-k, top-p, min-p.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import mlx.core as mx
import numpy as np

from ..cache.arrays import from_numpy, numpy_view, scatter_add
from .cutoffs import keep_top_k, keep_top_p
from .plan import Draw, Masks, Sampling, Score

# Dividing by less could overflow, and would not change the pick.
_COLDEST = 1e-5
_ODD_MULTIPLIER = 0x9E3779B97F4A7C15


class Row(NamedTuple):
    draw: Draw
    position: int  # Of the token to be picked.
    ahead: int = (
        0  # How many drafts it follows. Their rows, and the known token's, come just before.
    )


def restrict(logits: mx.array, masks: Masks) -> mx.array:
    """Rule out what each row's mask does not allow. A row without one keeps every token."""
    if not masks:
        return logits
    size = -(-logits.shape[1] // 8)
    free = b"\xff" * size
    packed = b"".join(masks.get(row, free)[:size].ljust(size, b"\0") for row in range(len(logits)))
    table = from_numpy(np.frombuffer(packed, np.uint8).reshape(-1, size, 1))
    # Compiled, it is one kernel. On a CPU that would need a C++ compiler, and save nothing.
    is_on_gpu = mx.default_device().type == mx.gpu
    return (_compiled_mask if is_on_gpu else _mask)(logits, table)


def _mask(logits: mx.array, table: mx.array) -> mx.array:
    width = logits.shape[1]
    if width % 8:
        logits = mx.pad(logits, [(0, 0), (0, -width % 8)])
    bits = table & mx.array([1 << bit for bit in range(8)], mx.uint8)
    return mx.where(bits, mx.unflatten(logits, 1, (-1, 8)), -mx.inf).flatten(1)[:, :width]


_compiled_mask = mx.compile(_mask)


def pick(logits: mx.array, rows: Sequence[Row], last_tokens: mx.array) -> mx.array:
    """One int32 token a row. `last_tokens` are the rows' inputs, which the host may not know."""

    def penalise(logits: mx.array, penalised: list[Row]) -> mx.array:
        own = [number for number, row in enumerate(rows) if row.draw.sampling.has_penalty]
        return _penalise(logits, penalised, last_tokens, own)

    logits = _apply(_add_bias, lambda sampling: sampling.logit_bias, logits, rows)
    logits = _apply(penalise, lambda sampling: sampling.has_penalty, logits, rows)
    logits = _apply(_apply_temperature, _is_random, logits, rows)
    logits = _apply(_keep_top_k, _has_top_k, logits, rows)
    logits = _apply(_keep_top_p, _has_top_p_alone, logits, rows)
    return mx.argmax(_apply(_add_noise, _is_random, logits, rows), axis=-1).astype(mx.int32)


def pick_draft(logits: mx.array, rows: Sequence[Row]) -> mx.array:
    """With the noise that the target's pick will have, but without the costly rules."""
    logits = _apply(_add_bias, lambda sampling: sampling.logit_bias, logits, rows)
    logits = _apply(_apply_temperature, _is_random, logits, rows)
    return mx.argmax(_apply(_add_noise, _is_random, logits, rows), axis=-1).astype(mx.int32)


class Scores:
    """Log-probabilities of one chosen token a row, and of the `count` likeliest."""

    def __init__(self, logits: mx.array, chosen: mx.array, count: int) -> None:
        logits = logits.astype(mx.float32)
        logprobs = logits - mx.logsumexp(logits, axis=-1, keepdims=True)
        tokens = chosen[:, None].astype(mx.uint32)
        count = min(count, logits.shape[-1])
        if count:
            likeliest = mx.argpartition(-logprobs, count - 1, axis=-1)[:, :count]
            tokens = mx.concatenate([tokens, likeliest], axis=-1)
        self.arrays = tokens, mx.take_along_axis(logprobs, tokens, axis=-1)

    def read(self, counts: Sequence[int]) -> list[Score]:
        tokens, logprobs = (numpy_view(array).tolist() for array in self.arrays)
        scores: list[Score] = []
        for ids, values, count in zip(tokens, logprobs, counts, strict=True):
            top = sorted(zip(ids[1:], values[1:], strict=True), key=lambda e: (-e[1], e[0]))
            scores.append(Score(values[0], top[:count]))
        return scores


def _apply(
    rule: Callable[[mx.array, list[Row]], mx.array],
    is_wanted: Callable[[Sampling], object],
    logits: mx.array,
    rows: Sequence[Row],
) -> mx.array:
    chosen = [index for index, row in enumerate(rows) if is_wanted(row.draw.sampling)]
    if not chosen:
        return logits
    logits = logits.astype(mx.float32)
    if len(chosen) == len(rows):
        return rule(logits, list(rows))
    indexes = mx.array(chosen)
    changed = rule(logits[indexes], [rows[index] for index in chosen])
    return mx.put_along_axis(logits, indexes[:, None], changed, axis=0)


def _is_random(sampling: Sampling) -> bool:
    return sampling.temperature >= _COLDEST


def _has_top_k(sampling: Sampling) -> bool:
    return _is_random(sampling) and sampling.top_k > 0


def _has_top_p_alone(sampling: Sampling) -> bool:
    return _is_random(sampling) and sampling.top_k <= 0 and sampling.top_p < 1


def _column(rows: Sequence[Row], value: Callable[[Sampling], float]) -> mx.array:
    return mx.array([[value(row.draw.sampling)] for row in rows], mx.float32)


def _add_bias(logits: mx.array, rows: list[Row]) -> mx.array:
    biases = [row.draw.sampling.logit_bias for row in rows]
    row_numbers = mx.array([number for number, bias in enumerate(biases) for _ in bias])
    tokens = mx.array([token for bias in biases for token in bias])
    amounts = mx.array([amount for bias in biases for amount in bias.values()], mx.float32)
    return scatter_add(logits, (row_numbers, tokens), amounts)


def _penalise(logits: mx.array, rows: list[Row], inputs: mx.array, own: list[int]) -> mx.array:
    """Repetition counts the prompt, as in transformers; the other two do not, as at OpenAI.

    `own` says which of the step's `inputs` is each row's.
    """
    histories = [np.frombuffer(row.draw.history, np.int32) for row in rows]
    recent = [(n, back) for n, row in enumerate(rows) for back in range(row.ahead + 1)]
    numbers = np.repeat(np.arange(len(rows)), [len(each) for each in histories])
    row_numbers = np.concatenate([numbers, [n for n, _ in recent]], dtype=np.int32)
    unknown = inputs[mx.array([own[n] - back for n, back in recent])]
    tokens = mx.concatenate([mx.array(np.concatenate(histories)), unknown])
    is_output = np.concatenate(
        [
            *(np.arange(row.position - 1 - row.ahead) >= row.draw.prompt_length for row in rows),
            [rows[n].position - back > rows[n].draw.prompt_length for n, back in recent],
        ]
    )
    places = mx.array(row_numbers), tokens
    seen = scatter_add(mx.zeros_like(logits), places, 1.0) > 0
    counts = scatter_add(mx.zeros_like(logits), places, mx.array(is_output, mx.float32))

    repetition = _column(rows, lambda sampling: sampling.repetition_penalty)
    logits = mx.where(seen, mx.where(logits > 0, logits / repetition, logits * repetition), logits)
    logits = logits - counts * _column(rows, lambda sampling: sampling.frequency_penalty)
    return logits - (counts > 0) * _column(rows, lambda sampling: sampling.presence_penalty)


def _apply_temperature(logits: mx.array, rows: list[Row]) -> mx.array:
    """Also shifts each row so that its best is 0."""
    shifted = logits - logits.max(axis=-1, keepdims=True)
    return shifted / _column(rows, lambda sampling: sampling.temperature)


def _keep_top_k(logits: mx.array, rows: list[Row]) -> mx.array:
    samplings = [row.draw.sampling for row in rows]
    return keep_top_k(
        logits, [each.top_k for each in samplings], [each.top_p for each in samplings]
    )


def _keep_top_p(logits: mx.array, rows: list[Row]) -> mx.array:
    return keep_top_p(logits, [row.draw.sampling.top_p for row in rows])


def _add_noise(logits: mx.array, rows: list[Row]) -> mx.array:
    """Also applies min-p, which needs only the best logit's being 0."""
    keys = [(row.draw.sampling.seed * _ODD_MULTIPLIER + row.position) % 2**64 for row in rows]
    halves = mx.array(np.array(keys, np.uint64).view(np.uint32).reshape(-1, 2))

    def noise(key: mx.array) -> mx.array:
        return mx.random.gumbel(logits.shape[1:], key=key)

    floor = _column(
        rows, lambda sampling: math.log(sampling.min_p) if sampling.min_p else -math.inf
    )
    return mx.where(logits >= floor, logits + mx.vmap(noise)(halves), -mx.inf)

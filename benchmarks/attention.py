"""Paged decode attention alone: 32 sequences of 4,096 tokens. It is a workload of compare.py."""

import json
import random
from array import array
from collections.abc import Callable
from pathlib import Path

import mlx.core as mx
from machine import seconds_for

from treadle.cache.layout import Layout, PagedRows
from treadle.cache.pools import Pools
from treadle.daemon.bench.figures import spreads
from treadle.daemon.bench.measure import Plan, Result
from treadle.models.device import open_device
from treadle.models.kernels.library import Kernels
from treadle.models.ops.fused import FusedOps
from treadle.models.ops.interface import Heads
from treadle.models.ops.plain import PlainOps
from treadle.models.ops.tables import build_tables
from treadle.models.plan import Piece

_LAYERS = 4  # Together far larger than any GPU's cache.
_PASSES = 16  # So that the wait for the device counts for little.


def measure_attention(folder: Path, plan: Plan) -> tuple[Result, str]:
    """With the heads of the model in `folder`. Also gives the kind of operations that ran."""
    device, config = open_device(), json.loads((folder / "config.json").read_text())
    kernels = device.dialect and Kernels(device.dialect)
    sequences, context = plan.size.streams(32), plan.size.prompt(4096)
    attend, read = attention_chain(config.get("text_config", config), sequences, context, kernels)
    passes = _PASSES if kernels else 1
    times = seconds_for(lambda: mx.eval(attend(passes)), plan.repeats)
    runs = [
        {
            "gigabytes_per_second": passes * read / seconds / 1e9,
            "layer_ms": 1000 * seconds / (passes * _LAYERS),
        }
        for seconds in times
    ]
    result = Result(workload="attention", repeats=len(runs), figures=spreads(runs))
    return result, "fused" if kernels else "plain"


def attention_chain(
    config: dict, sequences: int, context: int, kernels: Kernels | None
) -> tuple[Callable[[int], mx.array], int]:
    """A function that makes so many passes over the layers, and the bytes that one pass reads.

    Each layer's output is the next one's queries, so no two overlap. Pages lie in random order.
    """
    queries = config["num_attention_heads"]
    kv = config.get("num_key_value_heads", queries)
    size = config.get("head_dim") or config["hidden_size"] // queries
    layout = Layout([PagedRows((2, kv, size), "bfloat16")] * _LAYERS)
    [group], pools = layout.groups, Pools(layout)
    each = -(-context // group.page_tokens)
    pages = random.Random(0).sample(range(sequences * each), sequences * each)
    pieces = [
        Piece(start=context - 1, tokens=[0], tables=(array("i", pages[n::sequences]).tobytes(),))
        for n in range(sequences)
    ]
    mx.random.seed(0)
    for state in pools.arrays:
        pools.arrays[state] = mx.random.normal((len(pages), *group.page_shape), mx.bfloat16)
        mx.eval(pools.arrays[state])
    first = mx.random.normal((sequences, queries * size), mx.bfloat16)
    tables = build_tables(pieces, layout, sequences)
    common = {"queries": queries, "kv": kv, "size": size, "scale": size**-0.5}
    layers = [Heads(state=n, rope=None, projections=0, **common) for n in range(_LAYERS)]

    def attend(passes: int) -> mx.array:
        ops = (
            FusedOps(kernels, layout, pools.arrays, tables) if kernels else PlainOps(pieces, pools)
        )
        x = first
        for heads in layers * passes:
            x = ops.attend(x, heads)
        return x

    return attend, sequences * context * group.page_bytes // group.page_tokens

"""The paged attention kernels alone, on a GPU: 16 and 8 bits, one row a sequence and several.

    python benchmarks/paged_attention.py [--sequences 1 16] [--context 4096] [--rows 1 4 8]

The heads are Qwen3-8B's. Each layer has its own pool, so that none is found in a cache. A figure is
the median time for a layer, which includes rotating and storing its rows.
"""

import argparse
import json
import statistics
import time
from array import array
from itertools import product

import mlx.core as mx

from treadle.cache.arrays import evaluate
from treadle.cache.layout import BLOCK_TOKENS, Layout, PagedRows
from treadle.models.device import open_device
from treadle.models.kernels.library import Kernels
from treadle.models.ops.fused import FusedOps
from treadle.models.ops.interface import Heads
from treadle.models.ops.tables import build_tables
from treadle.models.plan import Piece

QUERIES, KV, SIZE = 32, 8, 128
LAYERS, RUNS = 16, 21


def pieces_for(sequences: int, context: int, rows: int) -> list[Piece]:
    pages = -(-context // BLOCK_TOKENS)
    tables = (array("i", range(n * pages, (n + 1) * pages)).tobytes() for n in range(sequences))
    return [Piece(start=context - rows, tokens=[0] * rows, tables=(table,)) for table in tables]


def microseconds(kernels: Kernels, pieces: list[Piece], kv_bits: int, shares_keys: bool) -> float:
    layout = Layout([PagedRows((2, KV, SIZE), "bfloat16")] * LAYERS, kv_bits)
    (group,) = layout.groups
    shape = (sum(len(group.pages_to_resume(piece.end)) for piece in pieces), *group.page_shape)
    pools = {layer: mx.zeros(shape, getattr(mx, group.state.dtype)) for layer in range(LAYERS)}
    rows = sum(len(piece.tokens) for piece in pieces)
    tables = build_tables(pieces, layout, rows, shares_keys=shares_keys)
    qkv = mx.random.normal((rows, (QUERIES + 2 * KV) * SIZE), mx.bfloat16)
    evaluate(pools, qkv)
    ops, seconds = FusedOps(kernels, layout, pools, tables), list[float]()
    for _ in range(RUNS):
        given = qkv
        for layer in pools:
            heads = Heads(state=layer, queries=QUERIES, kv=KV, size=SIZE, scale=0.1, rope=None)
            given = qkv + ops.attend(given, heads)[:, :1]  # As in a model, one after another.
        started = time.perf_counter()
        evaluate(given)
        seconds.append(time.perf_counter() - started)
    return statistics.median(seconds) / LAYERS * 1e6


def main() -> None:
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("--sequences", type=int, nargs="+", default=[1, 16])
    parser.add_argument("--context", type=int, default=4096)
    parser.add_argument("--rows", type=int, nargs="+", default=[1, 4, 8], choices=range(1, 9))
    options = parser.parse_args()
    if not (dialect := open_device().dialect):
        parser.error("the kernels need a GPU")
    kernels = Kernels(dialect)
    for sequences, rows, kv_bits in product(options.sequences, options.rows, (16, 8)):
        pieces = pieces_for(sequences, options.context, rows)
        line = {"sequences": sequences, "rows": rows, "kv_bits": kv_bits}
        for name, shares_keys in (("microseconds", False), ("sharing_keys", True)):
            line[name] = round(microseconds(kernels, pieces, kv_bits, shares_keys))
        print(json.dumps(line), flush=True)


if __name__ == "__main__":
    main()

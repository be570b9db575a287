"""Attention for a few rows of each sequence, as a step that checks drafts has them."""

import random

import numpy as np
import pytest

from support.checkpoints import folder_of
from support.engines import kernels
from support.kernels import check_attention, sabotage, scattered_pieces
from treadle.cache.layout import Layout, PagedRows
from treadle.models.kernel_check import KernelMismatchError, check_kernels
from treadle.models.kernels.library import WARPS, Kernels
from treadle.models.load import load_model
from treadle.models.ops.tables import build_tables


def tables_for(extents, rows, window=None):
    layout = Layout([PagedRows((2, 1, 32), "float32", window)])
    pieces, _ = scattered_pieces(extents, window)
    tables = build_tables(pieces, layout, rows, shares_keys=True)["attention"]["0"]
    return {key: np.array(table) for key, table in tables.items()}


@pytest.mark.parametrize(
    ("dtype", "style"),
    [("float32", {}), ("bfloat16", {"window": 40, "sinks": True, "kv_bits": 8})],
)
def test_rows_that_share_keys_stay_causal(dtype, style):
    # From the start, across a cut, with a window that leaves a cut, alone, and over many spans.
    extents = [(0, 3), (60, 8), (100, 8), (16, 1), (700, 2)]
    check_attention(extents, 9, 3, 64, dtype, kernels(), padding=2, shares_keys=True, **style)


def test_a_thread_groups_warps_read_the_same_tokens():
    tables = tables_for([(5000, 8), (900, 4)], 12)
    groups = tables["spans"].reshape(-1, 4)[tables["order"]].reshape(-1, WARPS, 4)
    busy = groups[groups[:, 0, 3] > 0]
    assert len(busy) > 64
    assert (busy[:, :, 1:3] == busy[:, :1, 1:3]).all()


@pytest.mark.parametrize("window", [None, 2, 130])
def test_shapes_depend_on_the_row_count_alone(window):
    chance, shapes = random.Random(0), set()
    for _ in range(20):
        most = chance.choice([70, 700, 7000])
        extents = [(chance.randrange(most), chance.randint(1, 8)) for _ in range(8)]
        tables = tables_for(extents, 64, window)
        assert sorted(tables["order"]) == list(range(len(tables["spans"]) // 4))
        shapes.add(tuple(table.shape for table in tables.values()))
    assert len(shapes) == 1


def test_the_load_check_covers_it_on_request(monkeypatch):
    library, model = Kernels(kernels().dialect), load_model(folder_of("qwen3"))
    sabotage(monkeypatch, "SPAN_WARPS = 1;", "SPAN_WARPS = 2;")
    with pytest.raises(KernelMismatchError, match="padded attend"):
        check_kernels(model, library, shares_keys=True, compiled=False)

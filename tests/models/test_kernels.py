"""Each kernel against its plain version: on the GPU, or as Metal text on the stand-in."""

import dataclasses
import random
from array import array

import mlx.core as mx
import numpy as np
import pytest

from support.checkpoints import folder_of
from support.engines import DEVICE, ON_GPU, kernels
from support.metal import STAND_IN, MetalError, metal_kernel
from treadle.cache.layout import Layout, PagedRows
from treadle.cache.pools import Pools
from treadle.models import device
from treadle.models.kernel_check import KernelMismatchError, check_kernels
from treadle.models.kernels import dialect
from treadle.models.kernels.library import Kernels
from treadle.models.layers.rope import Rope
from treadle.models.load import load_model
from treadle.models.ops.fused import FusedOps
from treadle.models.ops.interface import Heads, Norm
from treadle.models.ops.plain import PlainOps
from treadle.models.ops.tables import build_tables, is_long
from treadle.models.plan import Piece

TOLERANCES = {"float32": 2e-5, "float16": 2e-3, "bfloat16": 2e-2}
without_gpu = pytest.mark.skipif(ON_GPU, reason="tests the stand-in for Metal")


def noise(shape, dtype, seed=0):
    return mx.random.normal(shape, key=mx.random.key(seed)).astype(getattr(mx, dtype))


def assert_close(got, expected, dtype):
    assert (got.shape, got.dtype) == (expected.shape, expected.dtype)
    got, expected = (np.array(each.astype(mx.float32)) for each in (got, expected))
    np.testing.assert_allclose(got, expected, atol=TOLERANCES[dtype], rtol=TOLERANCES[dtype])


def plain_ops():
    return PlainOps([], None)


@pytest.mark.parametrize(
    ("width", "dtype"),
    [(64, "float32"), (576, "bfloat16"), (4096, "bfloat16"), (5120, "float16"), (100, "bfloat16")],
)
def test_add_norm_and_swiglu(width, dtype):
    residual, update = noise((3, width), dtype, 1), noise((3, width), dtype, 2)
    norm = Norm(noise((width,), dtype, 3), 1e-2)
    pairs = kernels().add_norm(residual, update, norm), plain_ops().add_norm(residual, update, norm)
    for got, expected in zip(*pairs, strict=True):
        assert_close(got, expected, dtype)
    gate_up = mx.concatenate([residual * 40, update], axis=-1)
    assert_close(kernels().swiglu(gate_up), plain_ops().swiglu(gate_up), dtype)


def scattered_pieces(extents, window):
    """Pieces on shuffled pages, with none for what lies behind the window."""
    counts = [-(-(start + length) // 16) for start, length in extents]
    pages = random.Random(0).sample(range(1, sum(counts) + 1), sum(counts))
    pieces = []
    for (start, length), count in zip(extents, counts, strict=True):
        gone = max(0, start - window + 1) // 16 if window else 0
        table = array("i", [-1] * gone + [pages.pop() for _ in range(count - gone)])
        pieces.append(Piece(start=start, tokens=[0] * length, tables=(table.tobytes(),)))
    return pieces, sum(counts) + 1


def pools_for(pieces, pages, layout, dtype):
    """Noise where tokens have been stored, and NaN wherever nothing may be read."""
    pool = np.full((pages * 16, *layout.groups[0].state.shape), np.nan, np.float32)
    for piece in pieces:
        table, stored = np.frombuffer(piece.tables[0], np.int32), np.arange(piece.start)
        stored = stored[table[stored // 16] >= 0]
        rows = table[stored // 16] * 16 + stored % 16
        pool[rows] = np.random.default_rng(piece.start).normal(size=pool[rows].shape)
    pools = Pools(layout)
    pools.arrays[0] = mx.unflatten(mx.array(pool), 0, (pages, 16)).astype(getattr(mx, dtype))
    mx.eval(pools.arrays)
    return pools


def check_attention(extents, queries, kv, size, dtype, library, padding=0, **style):
    layout = Layout([PagedRows((2, kv, size), dtype, style.get("window"))])
    pieces, pages = scattered_pieces(extents, style.get("window"))
    rotated = {"partial_rotary_factor": style.get("rotated", 1)}
    norms = tuple(Norm(1 + noise((size,), dtype, seed) / 4, 1e-2) for seed in (1, 2))
    heads = Heads(
        state=0,
        queries=queries,
        kv=kv,
        size=size,
        scale=size**-0.5,
        rope=Rope(rotated, size, 32768, 1e4) if style.get("rotated", 1) else None,
        norms=norms if style.get("normed") else None,
    )
    rows = sum(length for _, length in extents)
    qkv = noise((rows + padding, (queries + 2 * kv) * size), dtype)
    ours, theirs = (pools_for(pieces, pages, layout, dtype) for _ in range(2))
    tables = build_tables(pieces, layout, rows + padding)
    fused = FusedOps(library, layout, ours.arrays, tables, [p for p in pieces if is_long(p)])
    got = fused.attend(qkv, heads)
    assert_close(got[:rows], PlainOps(pieces, theirs).attend(qkv[:rows], heads), dtype)
    assert not got[rows:].any()
    assert_close(ours.arrays[0], theirs.arrays[0], dtype)


@pytest.mark.parametrize(
    ("queries", "kv", "size", "dtype", "style"),
    [
        (8, 2, 128, "bfloat16", {"normed": True}),
        (9, 3, 64, "bfloat16", {}),
        (7, 1, 128, "float16", {"window": 40}),
        (2, 2, 96, "bfloat16", {"rotated": 0}),
        (8, 1, 256, "float32", {"normed": True, "rotated": 0.25}),
        (4, 1, 512, "bfloat16", {}),
    ],
)
def test_attention_in_real_head_shapes(queries, kv, size, dtype, style):
    extents = [(0, 1), (15, 1), (16, 1), (200, 1), (62, 4)]
    check_attention(extents, queries, kv, size, dtype, kernels(), padding=3, **style)


def test_one_row_alone():
    check_attention([(5, 1)], 4, 2, 32, "float32", kernels())


def test_a_long_context_beside_short_ones():
    check_attention([(9000, 1), (3, 1), (70, 1)], 4, 2, 32, "float32", kernels())


@pytest.mark.parametrize("rounds_shapes", [False, True])
@pytest.mark.parametrize("window", [None, 50])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_long_pieces_beside_decodes(rounds_shapes, window, dtype):
    library = Kernels(
        dataclasses.replace(kernels().dialect, plans_each_attention_shape=rounds_shapes)
    )
    extents = [(20, 1), (0, 200), (333, 100)]
    check_attention(extents, 4, 2, 64, dtype, library, window=window)


def test_the_load_check_passes_sound_kernels():
    model = load_model(folder_of("qwen3"))
    check_kernels(model, kernels(), compiled=ON_GPU)
    assert device.choose_forward(model, DEVICE).warning is None


def sabotage(monkeypatch, old, new):
    read = dialect._read
    assert sum(old in read(path.stem) for path in dialect.Path(dialect.__file__).parent.glob("*.h"))
    monkeypatch.setattr(dialect, "_read", lambda name: read(name).replace(old, new))


@pytest.mark.parametrize(
    ("old", "new", "complaint"),
    [
        ("float(a.at[i]) + float(b.at[i])", "float(b.at[i])", "add_norm"),
        ("x / (1.0f + growth)", "x / (1.1f + growth)", "swiglu"),
        ("low * cosine - high * sine", "low * cosine + high * sine", "the pool write"),
        ("weight[h] *= fade;", "", "attention"),
        ("value = from[KV * PACKS + pack];", "value = key;", "attention"),
    ],
)
def test_the_load_check_catches_a_wrong_kernel(monkeypatch, old, new, complaint):
    library = Kernels(kernels().dialect)
    sabotage(monkeypatch, old, new)
    with pytest.raises(KernelMismatchError, match=complaint):
        check_kernels(load_model(folder_of("qwen3")), library, compiled=False)


def test_a_kernel_that_does_not_compile_gives_way_to_plain_operations(monkeypatch):
    gpu = dataclasses.replace(DEVICE, dialect=kernels().dialect)
    sabotage(monkeypatch, "float squares = 0.0f;", "float squares = no_such_name;")
    choice = device.choose_forward(load_model(folder_of("qwen3")), gpu)
    assert choice.operations == "plain"
    assert "no_such_name" in choice.warning


@without_gpu
@pytest.mark.parametrize(
    ("source", "complaint"),
    [
        ("double x = 1; out[0] = x;", "poisoned"),
        ("out[0] = small[0] * 0.5;", "double-promotion"),
        ("const device float* p = small; out[0] = *p;", "invalid conversion"),
        ("threadgroup float big[9000]; big[int(small[0])] = 1; out[0] = big[1];", "group memory"),
        ("if (thread_index_in_simdgroup < 5) out[0] = simd_sum(1.0f);", "parted"),
        (
            "if (simdgroup_index_in_threadgroup) threadgroup_barrier(mem_flags::mem_threadgroup);",
            "barrier",
        ),
        ("out[8] = 1;", "outside"),
    ],
)
def test_the_stand_in_holds_metals_rules(source, complaint):
    assert kernels().dialect is STAND_IN
    with pytest.raises(MetalError, match=complaint):
        metal_kernel("faulty", ["small"], ["out"], source)(
            [mx.zeros(2)],
            template=[("T", mx.float32)],
            grid=(64, 1, 1),
            threadgroup=(64, 1, 1),
            output_shapes=[(8,)],
            output_dtypes=[mx.float32],
        )

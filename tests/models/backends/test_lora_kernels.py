"""The kernels that add adapters' updates, their check, and the steps that launch them."""

import dataclasses

import mlx.core as mx
import numpy as np
import pytest

from support.adapters import Loader, adapter_folder, adapter_reference
from support.checkpoints import folder_of
from support.engines import engine_for, forward_for, kernels, model_for, page_tables, run
from support.kernels import assert_close, noise, sabotaged
from support.native import needs_native
from support.requests import add_request
from treadle.models.backends.cpu import library
from treadle.models.backends.cpu.lora import NativeAdaptedOps
from treadle.models.backends.cpu.rowwise import NativeRowOps
from treadle.models.backends.fused.dialect import METAL
from treadle.models.backends.fused.forward import FusedForward
from treadle.models.backends.fused.library import Kernels
from treadle.models.backends.fused.lora import FusedAdaptedOps
from treadle.models.backends.fused.ops import FusedRowOps
from treadle.models.backends.reference.ops import PlainRowOps
from treadle.models.ops.lora import TILE_COLUMNS, AdapterBank
from treadle.models.ops.rowwise import GELU, RELU2, Norm
from treadle.models.plan import Chunk, Prompt
from treadle.models.runtime.adapters import uses_of

RANKS, SLOTS = (33, 1, 16), [3, 0, 1, 2, 1]


def compared(make_ops, inputs, outputs, dtype, activation, mask=lambda _rank: 1):
    """The operations, their result, and that of each row's adapter alone in float32."""
    x, y, bank = noise((5, inputs), dtype), noise((5, outputs), dtype, 1), AdapterBank()
    factors = [
        (
            noise((rank, inputs), dtype, rank) / inputs**0.5,
            noise((rank, outputs), dtype, 50 + rank) / 8 * mask(rank),
        )
        for rank in RANKS
    ]
    for number, pair in enumerate(factors):
        bank.add(str(number), {"key": pair})
    ops = make_ops(bank.weights, mx.array(SLOTS + [0] * 3))
    exact = y.astype(mx.float32)
    for row, slot in enumerate(SLOTS):
        if slot:
            a, b = (each.astype(mx.float32) for each in factors[slot - 1])
            exact[row] += x[row].astype(mx.float32) @ a.T @ b
    got, expected = ops.add_lora(x, y, bank.weights["key"], activation), exact.astype(y.dtype)
    return ops, got, PlainRowOps().activate(expected, activation) if activation else expected


def fused(weights, slots):
    return FusedAdaptedOps(FusedRowOps(kernels()), weights, slots, kernels())


@pytest.mark.parametrize(
    ("inputs", "outputs", "dtype", "activation"),
    [(2056, 4112, "bfloat16", GELU), (30, 257, "float16", RELU2)],
)
def test_the_gpus_kernel(inputs, outputs, dtype, activation):
    assert_close(*compared(fused, inputs, outputs, dtype, activation)[1:], dtype)


@pytest.mark.parametrize("outputs", [3080, 2050])
def test_each_tile_of_a_joined_matrix_gets_the_ranks_that_reach_it(outputs):
    def mask(rank):
        """Three modules that end inside tiles. The adapter of rank 1 leaves the last tile alone."""
        modules = np.searchsorted([1025, 2047], np.arange(outputs), "right")
        return mx.array(np.arange(rank)[:, None] * 3 // rank == modules)

    assert_close(*compared(fused, 2048, outputs, "bfloat16", None, mask)[1:], "bfloat16")


def test_a_tile_leaves_out_the_ranks_of_other_modules():
    bank, b = AdapterBank(), np.zeros((6, 3 * TILE_COLUMNS), np.float32)
    b[:2, 0] = b[2:, 2 * TILE_COLUMNS] = 1
    for key in "abc":
        bank.add(key, {"key": (mx.ones((6, 4)), mx.array(b))})
    bank.remove("a")
    bank.add("d", {"key": (mx.ones((1, 4)), mx.ones((1, b.shape[1])))})
    spans = bank.weights["key"].tile_spans.reshape(-1, 3, 2)[:4].tolist()
    assert [[[*range(*span)] for span in slot] for slot in spans] == [
        [[], [], []],
        [[12], [12], [12]],
        [[0, 1], [], [2, 3, 4, 5]],
        [[6, 7], [], [8, 9, 10, 11]],
    ]


def test_add_norm_gives_the_same_bits_when_it_adds_the_adapter_itself():
    ops, got, expected = compared(fused, 72, 2056, "bfloat16", None)
    assert_close(got, expected, "bfloat16")
    residual, norm = noise(got.shape, "bfloat16", 7), Norm(noise((2056,), "bfloat16", 8), 1e-6)
    apart = FusedRowOps(kernels()).add_norm(residual, got, norm, norm)
    assert all(map(mx.array_equal, ops.add_norm(residual, got, norm, norm), apart))


@needs_native
@pytest.mark.parametrize(("inputs", "outputs", "activation"), [(131, 2202, GELU), (3, 1, None)])
def test_the_cpus_kernel(inputs, outputs, activation):
    def native(weights, slots):
        return NativeAdaptedOps(NativeRowOps(library.load()), weights, slots, library.load())

    assert_close(*compared(native, inputs, outputs, "float32", activation)[1:], "float32")


def test_a_faulty_kernel_is_left_out_and_the_answer_is_still_right():
    engine, reference = engine_for(folder_of("llama"), "fused"), adapter_reference("llama")
    faulty = sabotaged(("first_rank += LORA_RANKS", "first_rank += 2 * LORA_RANKS"))
    engine.runner.forward.with_lora_kernel = lambda bank, slots: FusedAdaptedOps(
        FusedRowOps(faulty), bank.weights, slots, faulty
    )
    assert (
        "failed its check: lora differs" in Loader(engine).add("a", adapter_folder("llama")).warning
    )
    assert not engine.runner.forward.change_adapters().uses_kernel
    prompt = Prompt(reference["prompt"][:9], adapter="a")
    (outputs,) = run(engine, add_request(id=0, prompt=prompt, max_tokens=0, score_prompt=True))
    got = [score.logprob for each in outputs for score in each.prompt_scores]
    assert got == pytest.approx(reference["prompt_logprobs"][:8], abs=2e-4)


@pytest.mark.parametrize("uses_kernel", [True, False])
def test_one_trace_serves_every_mix_and_adds_two_launches_to_a_layer(tmp_path, uses_kernel):
    def compiler(name, *_, **__):
        """Each kernel is one node of a kind that nothing else makes."""

        def launch(inputs, output_shapes, output_dtypes, **_):
            node = mx.erfinv(sum(each.sum().astype(mx.float32) for each in inputs))
            pairs = zip(output_shapes, output_dtypes, strict=True)
            return [mx.broadcast_to(node, shape).astype(dtype) for shape, dtype in pairs]

        return launch

    def compile_step(step):
        def counted(*given):
            mx.export_to_dot(str(tmp_path / "step.dot"), logits := step(*given))
            launches.append((tmp_path / "step.dot").read_text().count("ErfInv"))
            return logits

        return mx.compile(counted)

    model, launches = model_for(folder_of("qwen3"), "plain"), []
    dialect = dataclasses.replace(METAL, compiler=compiler, compile_step=compile_step)
    forward = FusedForward(
        model, forward_for(model, "plain").pools, Kernels(dialect).without(["activate"])
    )
    tables, bank = page_tables(forward, [1, 1]), forward.change_adapters()
    bank.uses_kernel = uses_kernel
    for key, rank in (("a", 2), ("b", 5)):
        uses = uses_of(model).items()
        bank.add(key, {w: (mx.ones((rank, u.inputs)), mx.ones((rank, u.outputs))) for w, u in uses})
    for mix in [(None, None), ("a", "b"), ("b", None), ("a", "a"), (None, None)]:
        pairs = zip(tables, mix, strict=True)
        chunks = [Chunk(start=0, tokens=[5], tables=own, adapter=key) for own, key in pairs]
        forward.decode(mx.array([5, 5]), chunks)
    without, with_adapters = launches
    assert with_adapters - without == (2 * len(model.blocks) if uses_kernel else 0)

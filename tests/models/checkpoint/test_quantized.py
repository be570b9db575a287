"""Checkpoints that were quantized for other engines: AWQ, GPTQ, compressed-tensors and FP8."""

import json
import re

import mlx.core as mx
import numpy as np
import pytest

from support.checkpoints import FIXTURES, NAMES, change_json, folder_of, rewrite_tensors
from support.conversions import PROMPT, converted
from support.engines import FASTEST, ON_GPU, OPERATIONS, linear_method, prompt_logprobs
from support.quantized import METHODS, config_of, quantized_pair
from support.weights import CountedWeights
from treadle.models.checkpoint.quantized.methods import quantization_of
from treadle.models.checkpoint.quantized.tensors import with_quantized_matrices
from treadle.models.checkpoint.shape_only import ShapeOnlyWeights
from treadle.models.checkpoint.summary import summarize
from treadle.models.checkpoint.tensors import read_tensors
from treadle.models.checkpoint.weights import Weights
from treadle.models.config import CheckpointError
from treadle.models.convert.supported import check_supported
from treadle.models.families import module_for
from treadle.models.load import build_model, load_model

PACKED, CONFIGS = mx.load(str(FIXTURES / "quantized.safetensors"), return_metadata=True)
SHAPE = 32, 256
UNQUANTIZED = [name for name in NAMES if not re.search("quantized|published|deepseek_v4", name)]


def makers_matrix(case, method=None, settings=None, **changed):
    """Weights that hold it as the module `m`, and the values of every seventh row."""
    own = {k.partition("/")[2]: v for k, v in PACKED.items() if k.startswith(f"{case}/")} | changed
    expected = np.array(own.pop("values"))
    tensors = {f"m.{part}": each for part, each in own.items() if each is not None}
    quantization = quantization_of({"quantization_config": settings or json.loads(CONFIGS[case])})
    return Weights(with_quantized_matrices(tensors, quantization), method), expected


def assert_makers_values(case, got, expected):
    """Exactly, but for the rounding of each bias, which has the type of its scale."""
    scales = PACKED.get(f"{case}/scales", PACKED.get(f"{case}/weight_scale"))
    settings, bound = CONFIGS[case], 0
    if re.search(r'awq|"sym(metric)?": false', settings):
        steps = 255 if re.search('bits": 8', settings) else 15
        by_row = scales.T if f"{case}/scales" in PACKED else scales
        largest = np.array(by_row.astype(mx.float32))[::7].max(1, keepdims=True)
        bound = steps * largest * mx.finfo(scales.dtype).eps / 2
    assert (np.abs(np.array(got) - expected) <= bound).all()


@pytest.mark.parametrize("operations", [each for each in OPERATIONS if each != "fused"])
@pytest.mark.parametrize("case", CONFIGS)
def test_a_matrix_holds_what_its_maker_s_library_reads(case, operations):
    weights, expected = makers_matrix(case, linear_method(operations))
    matrix = weights.matrix("m", *SHAPE)
    weights.finish()
    assert_makers_values(case, matrix.rows(mx.arange(0, 32, 7)), expected)
    if not ON_GPU:  # MLX on CUDA would take a minute to compile each product.
        assert_makers_values(case, matrix(mx.eye(256)).T[::7], expected)


@pytest.mark.parametrize("case", [k for k, v in CONFIGS.items() if re.search('gptq.*": [24],', v)])
def test_gptq_s_zeros_are_read_rightly_under_the_wrong_label(case):
    settings = json.loads(CONFIGS[case])
    (settings["checkpoint_format"],) = {"gptq", "gptq_v2"} - {settings["checkpoint_format"]}
    weights, expected = makers_matrix(case, settings=settings)
    assert_makers_values(case, weights.matrix("m", *SHAPE).rows(mx.arange(0, 32, 7)), expected)


@pytest.mark.parametrize("case", CONFIGS)
def test_a_matrix_keeps_its_bits(case):
    stored = makers_matrix(case)[0].stored("m", *SHAPE)
    names = (f"{case}/{part}" for part in ("qweight", "weight_packed", "weight"))
    assert [stored.arrays[0].nbytes] == [PACKED[name].nbytes for name in names if name in PACKED]
    assert (stored.order is not None) == ("act-order" in case)


@pytest.mark.parametrize("name", UNQUANTIZED)
def test_every_family_computes_what_its_dequantized_weights_do(tmp_path, name):
    method = [*METHODS][sum(name.encode()) % len(METHODS)]
    folders = quantized_pair(name, method, tmp_path)
    ours, twin = (prompt_logprobs(each, FASTEST, PROMPT) for each in folders)
    np.testing.assert_allclose(ours, twin, atol=2e-4)


@pytest.mark.parametrize("operations", [each for each in OPERATIONS if each != "fused"])
@pytest.mark.parametrize(
    ("name", "method"),
    [("glm4_moe_lite", "gptq"), ("glm4_moe_lite", "fp8"), ("qwen3_5_moe", "fp8")],
)
def test_experts_and_latents_on_each_back_end(tmp_path, name, method, operations):
    folders = quantized_pair(name, method, tmp_path)
    ours, twin = (prompt_logprobs(each, operations, PROMPT[:14], chunk=12) for each in folders)
    np.testing.assert_allclose(ours, twin, atol=2e-4)


def test_widths_that_cuda_has_no_product_for_are_expanded(tmp_path, monkeypatch):
    def as_on_cuda(product):
        def checked(x, *rest, **options):
            assert x.shape[-1] % 64 == 0
            return product(x, *rest, **options)

        return checked

    quantized, dequantized = quantized_pair("glm4_moe_lite", "gptq", tmp_path)
    expected = prompt_logprobs(dequantized, "plain", PROMPT[:14])
    for name in "quantized_matmul", "gather_qmm":
        monkeypatch.setattr(mx, name, as_on_cuda(getattr(mx, name)))
    monkeypatch.setattr(mx.cuda, "is_available", lambda: True)
    got = prompt_logprobs(quantized, "plain", PROMPT[:14])
    np.testing.assert_allclose(got, expected, atol=2e-4)


def test_fp8_experts_that_are_stored_inputs_first_stay_packed():
    codes = mx.random.randint(0, 120, (2, 64, 96), mx.uint8, key=mx.random.key(0))
    scales = mx.random.uniform(shape=(2, 2, 3), key=mx.random.key(1))
    config = {"quantization_config": {"quant_method": "fp8", "weight_block_size": [32, 32]}}
    tensors = {"up_proj": codes, "up_proj_scale_inv": scales}
    weights = Weights(with_quantized_matrices(tensors, quantization_of(config)))
    weights.rename("$", ".weight")
    weights.transpose("up_proj.weight")
    stored = weights.stored("up_proj", 2, 96, 64)
    expected = mx.from_fp8(codes, mx.float32) * mx.repeat(mx.repeat(scales, 32, 1), 32, 2)
    assert stored.is_fp8
    assert mx.array_equal(stored.expanded(mx.float32).arrays[0], expected.swapaxes(1, 2))


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("name", ["qwen3_5", "glm4_moe_lite"])
def test_the_config_alone_gives_the_size_in_memory(tmp_path, name, method):
    folder, twin = quantized_pair(name, method, tmp_path, mx.bfloat16)
    config, loaded = config_of(folder), CountedWeights(read_tensors(folder))
    build_model(config, loaded)
    build_model(config, estimate := ShapeOnlyWeights(config))
    build_model(config_of(twin), plain := ShapeOnlyWeights(config_of(twin)))
    assert estimate.held_bytes == pytest.approx(loaded.held_bytes, rel=0.01)
    assert loaded.held_bytes < 0.85 * plain.held_bytes
    assert summarize(folder).parameters == summarize(twin).parameters


@pytest.mark.parametrize(
    ("settings", "quantized", "plain"),
    [
        (
            {"quant_method": "awq", "modules_to_not_convert": ["mlp.gate"]},
            "mlp.gate_proj",
            "mlp.gate",
        ),
        ({"quant_method": "fp8", "ignored_layers": ["model.layers.1"]}, "x", None),
        (
            {"quant_method": "gptq", "dynamic": {"lm_head": {}, "-:.*attn.*": {}}},
            "mlp.up_proj",
            "attn.q_proj",
        ),
        ({"quant_method": "gptq", "modules_in_block_to_quantize": [["a.b"]]}, "a.b", "a.c"),
    ],
)
def test_a_config_tells_which_modules_are_left_out(settings, quantized, plain):
    scheme_of = quantization_of({"text_config": {"quantization_config": settings}}).scheme_of
    assert scheme_of([f"model.layers.12.{quantized}"])
    assert not scheme_of([f"model.layers.12.{plain}" if plain else "model.layers.1.x"])
    assert not scheme_of(["lm_head"])


def compressed(weights, **others):
    groups = {"group_0": {"weights": weights}}
    return {"quant_method": "compressed-tensors", "config_groups": groups} | others


@pytest.mark.parametrize(
    ("settings", "complaint"),
    [
        ({"quant_method": "awq", "version": "GEMV"}, "awq quantization in the GEMV layout"),
        ({"quant_method": "awq", "version": "marlin"}, "in the marlin layout"),
        ({"quant_method": "awq", "bits": 8}, "to 8 bits"),
        ({"quant_method": "gptq", "is_marlin_format": True}, "in the marlin layout"),
        ({"quant_method": "gptq", "checkpoint_format": "bitblas"}, "in the bitblas layout"),
        ({"quant_method": "gptq", "bits": 3}, "to 3 bits"),
        ({"quant_method": "gptq", "dynamic": {"+:.*": {"group_size": 16}}}, "in groups of 16"),
        ({"quant_method": "gptq", "pack_dtype": "int16"}, "packed in int16"),
        ({"quant_method": "gptq", "rotation": "hadamard"}, "with a hadamard rotation"),
        ({"quant_method": "gptq", "bits": "four"}, "bits"),
        ({"quant_method": "fp8", "fmt": "e5m2"}, "in e5m2"),
        ({"quant_method": "bitsandbytes"}, "bitsandbytes quantization"),
        ({"load_in_8bit": True}, "bitsandbytes quantization"),
        ({"quant_method": "exl3"}, "exl3 quantization"),
        (compressed({"num_bits": 4}, format="marlin-24"), "in the marlin-24 format"),
        (compressed({"num_bits": 3}), "to 3 bits"),
        (compressed({}, transform_config={"config_groups": {}}), "with transforms"),
        (compressed({}, sparsity_config={"format": "sparse-24-bitmask"}), "sparse-24-bitmask"),
    ],
)
@pytest.mark.parametrize("validate", [module_for, check_supported])
def test_the_config_alone_refuses_a_variant_by_name(validate, settings, complaint):
    with pytest.raises(CheckpointError, match=complaint):
        validate(config_of(folder_of("qwen3")) | {"quantization_config": settings})


@pytest.mark.parametrize("case", ["awq-32", "gptq-act-order", "packed-asymmetric", "fp8-blocks"])
def test_a_damaged_tensor_is_refused(case):
    parts = [k.partition("/")[2] for k in PACKED if k.startswith(f"{case}/") and "values" not in k]
    for part in parts:
        tensor = PACKED[f"{case}/{part}"]
        longer = mx.concatenate([tensor, tensor, tensor[..., :1]], axis=-1)
        damaged = [longer, tensor[None], tensor[:0], tensor.astype(mx.int16)]
        for each in damaged if part in ("g_idx", "weight_zero_point") else [*damaged, None]:
            with pytest.raises(CheckpointError, match=r"\bm\.\w+"):
                makers_matrix(case, **{part: each})[0].matrix("m", *SHAPE)


def test_groups_of_unequal_sizes_are_refused():
    with pytest.raises(CheckpointError, match="g_idx does not put 32 inputs in each group"):
        makers_matrix("gptq-act-order", g_idx=mx.arange(256) % 7)[0].matrix("m", *SHAPE)


def test_a_bias_that_the_architecture_lacks_may_only_be_zeros():
    zeros, ones = (makers_matrix("gptq-64", bias=mx.full(32, n))[0] for n in (0.0, 1.0))
    zeros.matrix("m", *SHAPE), ones.matrix("m", *SHAPE)
    zeros.finish()
    with pytest.raises(CheckpointError, match=r"no use for the tensor m\.bias"):
        ones.finish()


def test_scales_of_the_kv_cache_are_left_aside(tmp_path):
    folder, _ = quantized_pair("qwen3", "fp8", tmp_path)
    before = read_tensors(folder).keys()
    rewrite_tensors(folder, lambda all_: all_ | {"model.layers.0.self_attn.k_scale": mx.ones(1)})
    assert read_tensors(folder).keys() == before


def test_packed_weights_without_their_settings_are_named(tmp_path):
    folder, _ = quantized_pair("qwen3", "awq", tmp_path)
    change_json(folder / "config.json", quantization_config=None)
    with pytest.raises(CheckpointError, match="AWQ's or GPTQ's"):
        load_model(folder)


@pytest.mark.parametrize(
    ("method", "options", "bits", "tolerance"),
    [
        ("awq", {}, 4, 2e-4),
        ("compressed-tensors", {}, 4, 2e-4),
        ("gptq", {}, 8, 0.1),  # Rounded again, since MLX cannot reorder inputs.
        ("gptq", {"bits": 16}, None, 2e-4),
        ("fp8", {"bits": 16}, None, 2e-4),
    ],
)
def test_converting_keeps_the_values_where_mlx_can(tmp_path, method, options, bits, tolerance):
    (source, twin), result = quantized_pair("qwen3_moe", method, tmp_path), tmp_path / "result"
    converted(source, result, **options)
    assert config_of(result).get("quantization", {}).get("bits") == bits
    assert "quant_method" not in json.dumps(config_of(result))
    ours, theirs = (prompt_logprobs(each, FASTEST, PROMPT[:12]) for each in (result, twin))
    np.testing.assert_allclose(ours, theirs, atol=tolerance)

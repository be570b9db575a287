"""Every family's conversion, against transformers and mlx-lm."""

import json

import mlx.core as mx
import numpy as np
import pytest

from support.checkpoints import FIXTURES, copy_checkpoint, folder_of, reference_of, rewrite_tensors
from support.conversions import PEER_CASES, PROMPT, converted, outline_digest, peer_case, with_head
from support.engines import OPERATIONS, prompt_logprobs
from treadle.models.checkpoint.outline import Outline
from treadle.models.checkpoint.weights import read_tensors
from treadle.models.load import build_model

FASTEST = "numpy" if "numpy" in OPERATIONS else "plain"
MLX_LM = json.loads((FIXTURES / "converted.json").read_text())


def config_of(folder):
    return json.loads((folder / "config.json").read_text())


def assert_same_tensors(got, expected):
    assert got.keys() == expected.keys()
    assert [name for name in got if not mx.array_equal(got[name], expected[name])] == []


@pytest.mark.parametrize("name", PEER_CASES)
def test_mlx_lm_loads_the_result_and_agrees(tmp_path, name):
    folder = peer_case(name, tmp_path)
    assert outline_digest(folder) == MLX_LM[name]["outline"], "run fixtures/make_converted.py"
    if name.startswith("gpt_oss"):  # mlx-lm always truncates YaRN's ramp.
        config = config_of(folder)
        config["rope_scaling"]["truncate"] = True
        (folder / "config.json").write_text(json.dumps(config))
    seen = 24 if name == "mistral" else None  # mlx-lm does not have this window.
    got = prompt_logprobs(folder, FASTEST, PROMPT)[:seen]
    np.testing.assert_allclose(got, MLX_LM[name]["logprobs"][:seen], atol=2e-4, rtol=0)


@pytest.mark.parametrize(
    ("name", "wishes"),
    [
        *((name, {"bits": 16}) for name in ("llama", "gemma3", "gpt_oss")),
        *((name, {"bits": 16}) for name in ("gemma4-experts", "qwen3_next", "qwen3_5_moe")),
        ("deepseek_v4-published", {}),
        ("gpt_oss-published", {}),
        ("qwen3_5_moe-quantized", {}),
    ],
)
def test_a_conversion_that_quantizes_nothing_anew_still_matches_transformers(
    tmp_path, name, wishes
):
    converted(folder_of(name), tmp_path / "result", **wishes)
    reference = reference_of(name)
    got = prompt_logprobs(tmp_path / "result", FASTEST, reference["prompt"][:36])
    np.testing.assert_allclose(got, reference["prompt_logprobs"][:35], atol=2e-4, rtol=0)


@pytest.mark.parametrize("family", ["qwen3_5_moe", "gpt_oss"])
def test_the_tensors_are_those_of_mlx_lm_s_own_conversion(tmp_path, monkeypatch, family):
    monkeypatch.setattr("treadle.models.convert.encoding._SLICE_NUMBERS", 1500)
    monkeypatch.setattr("treadle.models.convert.shards.SHARD_BYTES", 20_000)
    converted(folder_of(f"{family}-published"), tmp_path / "result", group_size=32)
    assert len(list(tmp_path.glob("result/model-*.safetensors"))) > 2

    def without_routers(folder):  # We leave them whole.
        parts = "gate.", "_gate.", "router.", "mtp."
        tensors = read_tensors(folder)
        return {k: v for k, v in tensors.items() if not any(part in k for part in parts)}

    assert_same_tensors(
        *map(without_routers, (tmp_path / "result", folder_of(f"{family}-quantized")))
    )


def test_a_quantized_deepseek_computes_what_its_expanded_copy_does(tmp_path):
    converted(folder_of("deepseek_v4-published"), tmp_path / "narrow", bits=4, mixed=True)
    converted(tmp_path / "narrow", tmp_path / "wide", bits=16)
    tensors = read_tensors(tmp_path / "narrow")
    assert tensors["model.layers.1.ffn.switch_mlp.up_proj.scales"].dtype == mx.uint8
    assert "model.layers.1.attn.wo_a.biases" in tensors
    narrow, wide = (prompt_logprobs(tmp_path / n, FASTEST, PROMPT) for n in ("narrow", "wide"))
    np.testing.assert_allclose(narrow, wide, atol=2e-4, rtol=0)


@pytest.mark.parametrize("name", ["qwen3_next", "qwen3_5_moe-published"])
def test_a_head_is_stored_as_the_model_is_and_its_norms_are_shifted_once(tmp_path, name):
    source = with_head(name, tmp_path / "source")
    events = converted(source, tmp_path / "once")
    converted(tmp_path / "once", tmp_path / "twice", bits=4)
    raw, once = read_tensors(source), read_tensors(tmp_path / "once")
    assert_same_tensors(read_tensors(tmp_path / "twice"), once)
    head = mx.load(str(tmp_path / "once" / "mtp.safetensors"))
    assert len(head) == events[-1].drafter_tensors
    expected = {
        "mtp.layers.0." + key.partition(".layers.1.")[2]: each
        for key, each in once.items()
        if ".layers.1." in key
    }
    for norm in ("norm", "pre_fc_norm_hidden", "pre_fc_norm_embedding"):
        expected[f"mtp.{norm}.weight"] = raw[f"mtp.{norm}.weight"] + 1
    assert_same_tensors(head, expected | {"mtp.fc.weight": raw["mtp.fc.weight"]})


def test_deepseek_s_head_keeps_its_values(tmp_path):
    def add(tensors):
        head = {k.replace("layers.0", "mtp.0"): v for k, v in tensors.items() if "layers.0" in k}
        own = {f"mtp.0.e_proj.{p}": tensors[f"layers.0.attn.wq_a.{p}"] for p in ("weight", "scale")}
        return tensors | head | own

    rewrite_tensors(copy_checkpoint("deepseek_v4-published", tmp_path / "source"), add)
    converted(tmp_path / "source", tmp_path / "result")
    tensors = read_tensors(tmp_path / "result")
    twin = (tensors[f"model.layers.0.attn.wq_a.{part}"] for part in ("weight", "scales"))
    expanded = mx.dequantize(*twin, mode="mxfp8", dtype=mx.float32)
    assert mx.array_equal(tensors.pop("mtp.0.e_proj.weight"), expanded)
    head, layer = (
        {k.removeprefix(prefix): v for k, v in tensors.items() if k.startswith(prefix)}
        for prefix in ("mtp.0.", "model.layers.0.")
    )
    assert_same_tensors(head, layer)


@pytest.mark.parametrize("name", ["gemma4-experts", "qwen3_moe", "deepseek_v4"])
def test_the_config_tells_the_size_of_the_weights(tmp_path, name):
    converted(folder_of(name), tmp_path / "result", mixed=True)
    config, tensors = config_of(tmp_path / "result"), read_tensors(tmp_path / "result")
    build_model(config, outline := Outline(config))
    stored = sum(each.nbytes for key, each in tensors.items() if not key.startswith("mtp."))
    assert outline.held_bytes == pytest.approx(stored, rel=0.001)

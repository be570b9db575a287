import json

import mlx.core as mx
import numpy as np
import pytest

from support.checkpoints import PUBLISHED, copy_checkpoint, folder_of, reference_of
from support.engines import OPERATIONS, engine_for, run
from treadle.models.checkpoint.folder import CheckpointError, identity
from treadle.models.families import module_for
from treadle.models.layers.linear import Joined, QuantizedMatrix
from treadle.models.layers.rope import Rope
from treadle.models.load import load_model
from treadle.scheduler.jobs import Submit


def rewrite_tensors(folder, change):
    tensors = mx.load(str(folder / "model.safetensors"))
    mx.eval(tensors)
    mx.save_safetensors(str(folder / "model.safetensors"), change(tensors))


@pytest.mark.parametrize(
    ("config", "complaint"),
    [
        ({"model_type": "mamba"}, "'mamba' is not supported"),
        ({"model_type": ["llama"]}, "is not supported"),
        ({"hidden_size": 96}, r"embed_tokens.weight has shape \(320, 64\)"),
        ({"hidden_size": "64"}, "hidden_size"),
        ({"vocab_size": None}, "vocab_size"),
        ({"num_key_value_heads": 3}, "not a multiple"),
        ({"hidden_act": "gelu"}, "hidden_act"),
        ({"num_hidden_layers": 3, "layer_types": None}, "lacks the tensor model.layers.2"),
        ({"num_hidden_layers": 1, "layer_types": None}, "no use for the tensor model.layers.1"),
        ({"rope_parameters": {"rope_type": "longrope"}}, "'longrope' is not supported"),
        ({"rope_parameters": "yarn"}, "rope_parameters"),
        ({"quantization_config": {"quant_method": "awq"}}, "awq quantization"),
        ({"quantization_config": {"quant_method": "fp8"}}, "fp8 quantization"),
        ({"quantization": {"mode": "int3"}}, "int3 quantization"),
    ],
)
def test_a_config_that_cannot_be_served_is_refused_by_name(tmp_path, config, complaint):
    with pytest.raises(CheckpointError, match=complaint):
        load_model(copy_checkpoint("qwen3", tmp_path / "model", **config))


def test_a_missing_or_truncated_shard_is_named(tmp_path):
    folder = copy_checkpoint("llama", tmp_path / "model")
    shard = folder / "model-00002-of-00003.safetensors"
    shard.write_bytes(shard.read_bytes()[:-1])
    with pytest.raises(CheckpointError, match=f"{shard.name} is truncated"):
        load_model(folder)
    shard.unlink()
    with pytest.raises(CheckpointError, match=f"{shard.name} is missing"):
        load_model(folder)


def test_projections_are_fused_only_where_their_formats_match():
    first, second = load_model(folder_of("qwen3-quantized")).blocks
    assert isinstance(first.mlp.gate_up, QuantizedMatrix)
    assert isinstance(second.mlp.gate_up, Joined)


@pytest.mark.parametrize("operations", OPERATIONS)
@pytest.mark.parametrize(("dtype", "mean_error"), [("bfloat16", 0.03), ("float16", 0.004)])
def test_half_precision_stays_near_the_reference(tmp_path, operations, dtype, mean_error):
    folder, reference = copy_checkpoint("qwen3", tmp_path / "model"), reference_of("qwen3")
    rewrite_tensors(
        folder,
        lambda tensors: {
            name: tensor.astype(getattr(mx, dtype)) if tensor.ndim > 1 else tensor
            for name, tensor in tensors.items()
        },
    )
    assert load_model(folder).states[0].dtype == dtype
    request = Submit(id=0, prompt=reference["prompt"], max_tokens=0, score_prompt=True)
    (outputs,) = run(engine_for(folder, operations), request)
    scores = [score.logprob for output in outputs for score in output.prompt_scores]
    assert np.abs(np.subtract(scores, reference["prompt_logprobs"])).mean() < mean_error


def test_changed_weights_have_another_identity(tmp_path):
    folder = copy_checkpoint("qwen3", tmp_path / "model")
    before = identity(folder)
    assert identity(folder) == before
    rewrite_tensors(folder, lambda tensors: {name: -each for name, each in tensors.items()})
    assert identity(folder) != before


def test_yarn_added_to_a_config_lengthens_the_context():
    scaling = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32768}
    assert Rope({"rope_scaling": scaling}, 128, 40960, 1e6).max_positions == 131072


@pytest.mark.skipif(not PUBLISHED.exists(), reason="needs the published configs")
@pytest.mark.parametrize(
    "name",
    [
        "Meta-Llama-3.1-8B",
        "Mistral-7B-v0.1",
        "Qwen2.5-1.5B",
        "Qwen3-8B",
        "mlx-Llama-3.2-1B-Instruct-4bit",
        "mlx-Qwen3-0.6B-4bit",
    ],
)
def test_published_configs_are_understood(tmp_path, name):
    text = (PUBLISHED / "configs" / f"{name}.json").read_text()
    (tmp_path / "config.json").write_text(text)
    mx.save_safetensors(str(tmp_path / "model.safetensors"), {"other": mx.zeros(1)})
    assert module_for(json.loads(text))
    with pytest.raises(CheckpointError, match=r"lacks the tensor model\.embed_tokens"):
        load_model(tmp_path)

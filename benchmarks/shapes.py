"""Checkpoints with random weights in the shapes of real models."""

import json
from pathlib import Path

import mlx.core as mx
import tokenizers

_QWEN3 = {
    "model_type": "qwen3",
    "vocab_size": 151936,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "max_position_embeddings": 40960,
    "rms_norm_eps": 1e-6,
    "rope_theta": 1e6,
}


def _qwen3(layers: int, width: int, inner: int, heads: int, *, tied: bool) -> dict:
    return _QWEN3 | {
        "num_hidden_layers": layers,
        "hidden_size": width,
        "intermediate_size": inner,
        "num_attention_heads": heads,
        "tie_word_embeddings": tied,
    }


SHAPES = {
    "tiny": _qwen3(2, 128, 256, 8, tied=True) | {"vocab_size": 1024},
    "qwen3-0.6b": _qwen3(28, 1024, 3072, 16, tied=True),
    "qwen3-8b": _qwen3(36, 4096, 12288, 32, tied=False),
}


def kv_values_per_token(shape: str) -> int:
    config = SHAPES[shape]
    return 2 * config["num_hidden_layers"] * config["num_key_value_heads"] * config["head_dim"]


def write_checkpoint(shape: str, folder: Path) -> None:
    """In bfloat16, a file for each layer. A folder that is complete already is left alone."""
    if (folder / "config.json").exists():
        return
    folder.mkdir(parents=True, exist_ok=True)
    config = SHAPES[shape]
    width, vocabulary = config["hidden_size"], config["vocab_size"]
    shards = [_layer(config, layer) for layer in range(config["num_hidden_layers"])]
    shards.append({"model.embed_tokens": (vocabulary, width), "model.norm": (width,)})
    if not config["tie_word_embeddings"]:
        shards.append({"lm_head": (vocabulary, width)})
    mx.random.seed(0)
    for number, shard in enumerate(shards):
        tensors = {f"{name}.weight": _random(size) for name, size in shard.items()}
        mx.save_safetensors(str(folder / f"model-{number:05}.safetensors"), tensors)
    words = tokenizers.models.WordLevel({f"w{n}": n for n in range(vocabulary)}, unk_token="w0")
    tokenizers.Tokenizer(words).save(str(folder / "tokenizer.json"))
    (folder / "config.json").write_text(json.dumps(config))


def _layer(config: dict, layer: int) -> dict[str, tuple[int, ...]]:
    width, inner, size = config["hidden_size"], config["intermediate_size"], config["head_dim"]
    queries, kv = config["num_attention_heads"] * size, config["num_key_value_heads"] * size
    sizes = {
        "input_layernorm": (width,),
        "self_attn.q_proj": (queries, width),
        "self_attn.k_proj": (kv, width),
        "self_attn.v_proj": (kv, width),
        "self_attn.q_norm": (size,),
        "self_attn.k_norm": (size,),
        "self_attn.o_proj": (width, queries),
        "post_attention_layernorm": (width,),
        "mlp.gate_proj": (inner, width),
        "mlp.up_proj": (inner, width),
        "mlp.down_proj": (width, inner),
    }
    return {f"model.layers.{layer}.{name}": each for name, each in sizes.items()}


def _random(size: tuple[int, ...]) -> mx.array:
    if len(size) == 1:
        return mx.ones(size, mx.bfloat16)
    return (mx.random.normal(size) * size[-1] ** -0.5).astype(mx.bfloat16)

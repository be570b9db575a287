"""`python -m treadle.scheduler.diagnosis` runs a tiny random model as a worker would.

It prints what it found as JSON, for `treadle doctor`.
"""

import json
import math
import tempfile
from importlib import metadata
from pathlib import Path

import mlx.core as mx

from ..models.device import open_device
from .jobs import Submit
from .messages import Load, Ready
from .startup import start_engine

_WIDTH, _HEAD, _QUERIES, _KEYS, _VOCABULARY, _LAYERS = 256, 64, 4, 2, 512, 2
_CONFIG = {
    "model_type": "qwen3",
    "hidden_size": _WIDTH,
    "intermediate_size": 2 * _WIDTH,
    "head_dim": _HEAD,
    "num_attention_heads": _QUERIES,
    "num_key_value_heads": _KEYS,
    "num_hidden_layers": _LAYERS,
    "vocab_size": _VOCABULARY,
    "max_position_embeddings": 8192,
    "tie_word_embeddings": True,
}
_LAYER_SHAPES = {
    "input_layernorm": (_WIDTH,),
    "self_attn.q_proj": (_QUERIES * _HEAD, _WIDTH),
    "self_attn.k_proj": (_KEYS * _HEAD, _WIDTH),
    "self_attn.v_proj": (_KEYS * _HEAD, _WIDTH),
    "self_attn.o_proj": (_WIDTH, _QUERIES * _HEAD),
    "self_attn.q_norm": (_HEAD,),
    "self_attn.k_norm": (_HEAD,),
    "post_attention_layernorm": (_WIDTH,),
    "mlp.gate_proj": (2 * _WIDTH, _WIDTH),
    "mlp.up_proj": (2 * _WIDTH, _WIDTH),
    "mlp.down_proj": (_WIDTH, 2 * _WIDTH),
}
_TYPES = {"bfloat16": mx.bfloat16, "float16": mx.float16}
_REPLY_TOKENS = 4


def _write_checkpoint(folder: Path, dtype: mx.Dtype) -> None:
    shapes = {"embed_tokens": (_VOCABULARY, _WIDTH), "norm": (_WIDTH,)}
    for layer in range(_LAYERS):
        shapes |= {f"layers.{layer}.{name}": shape for name, shape in _LAYER_SHAPES.items()}
    tensors: dict[str, mx.array] = {}
    for seed, (name, shape) in enumerate(shapes.items()):
        noise = mx.random.normal(shape, key=mx.random.key(seed)) / math.sqrt(shape[-1])
        tensors[f"model.{name}.weight"] = (noise + (len(shape) == 1)).astype(dtype)
    mx.save_safetensors(str(folder / "model.safetensors"), tensors)  # pyright: ignore[reportUnknownMemberType]
    (folder / "config.json").write_text(json.dumps(_CONFIG))


def _run_model(dtype: mx.Dtype) -> Ready:
    """Loading it checks each kernel against its plain version."""
    with tempfile.TemporaryDirectory() as folder:
        _write_checkpoint(Path(folder), dtype)
        engine, ready = start_engine(Load(folder=folder, kv_budget=2**24))
    engine.scheduler.add(Submit(id=0, prompt=[1, 2, 3], max_tokens=_REPLY_TOKENS, top_logprobs=0))
    logprobs: list[float] = []
    while not engine.is_idle:
        logprobs += [output.score.logprob for output in engine.advance() if output.score]
    if len(logprobs) != _REPLY_TOKENS or not all(-math.inf < each <= 0 for each in logprobs):
        raise ArithmeticError(f"its log-probabilities came out as {logprobs}")
    return ready


def main() -> None:
    device = open_device()
    warnings = {f"in {name}": _run_model(dtype).warning for name, dtype in _TYPES.items()}
    found = {
        "mlx_version": metadata.version("mlx"),
        "backend": device.name,
        "memory_bytes": device.memory_bytes,
        # On a GPU, a warning is about the kernels. On the CPU, it is about there being no GPU.
        "kernels": warnings if device.dialect else {},
        "warning": None if device.dialect else next(iter(warnings.values())),
    }
    print(json.dumps(found))


if __name__ == "__main__":
    main()

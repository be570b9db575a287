"""Qwen3: a norm on each query head and key head."""

from ..checkpoint.folder import Json, parse
from ..checkpoint.weights import Weights
from ..layers.dense import AttentionStyle, Count, DenseDecoder
from ..layers.rope import Rope
from ..model import Model
from . import qwen2


class Config(qwen2.Config, kw_only=True):
    head_dim: Count | None = 128


def build(fields: Json, weights: Weights) -> Model:
    config = parse(fields, Config)
    rope = Rope(fields, config.head_size, config.max_position_embeddings, theta=1e4)

    def style_of(layer: int) -> AttentionStyle:
        return AttentionStyle(
            rope=rope,
            window=config.window_of(layer),
            qkv_bias=config.attention_bias,
            output_bias=config.attention_bias,
            qk_norm=True,
        )

    return DenseDecoder(config, weights, style_of)

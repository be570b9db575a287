"""The pre-norm decoder with grouped-query attention and a gated MLP."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Literal

import mlx.core as mx
from msgspec import Meta, Struct

from ...cache.layout import PagedRows
from ..checkpoint.weights import Weights
from ..ops.interface import Heads, Norm, Ops
from .rope import Rope

Count = Annotated[int, Meta(gt=0)]


class DenseConfig(Struct, kw_only=True):
    vocab_size: Count
    hidden_size: Count
    intermediate_size: Count
    num_hidden_layers: Count
    num_attention_heads: Count
    num_key_value_heads: Count | None = None
    head_dim: Count | None = None
    max_position_embeddings: Count = 2048
    rms_norm_eps: float = 1e-6
    hidden_act: Literal["silu"] = "silu"
    tie_word_embeddings: bool = False
    attention_bias: bool = False
    mlp_bias: bool = False
    layer_types: list[Literal["full_attention", "sliding_attention"]] | None = None
    sliding_window: Count | None = None

    def __post_init__(self) -> None:
        if self.num_attention_heads % self.kv_heads:
            raise ValueError("num_attention_heads is not a multiple of num_key_value_heads")
        if self.layer_types and len(self.layer_types) != self.num_hidden_layers:
            raise ValueError("layer_types does not have num_hidden_layers entries")

    @property
    def kv_heads(self) -> int:
        return self.num_key_value_heads or self.num_attention_heads

    @property
    def head_size(self) -> int:
        return self.head_dim or self.hidden_size // self.num_attention_heads

    def window(self, layer: int, *, by_default: bool) -> int | None:
        """The layer's window. `by_default` says whether it slides if `layer_types` is absent."""
        slides = self.layer_types[layer] == "sliding_attention" if self.layer_types else by_default
        return self.sliding_window if slides else None


@dataclass(frozen=True, kw_only=True)
class AttentionStyle:
    """The ways in which the dense families' attention layers differ."""

    rope: Rope | None
    window: int | None = None
    qkv_bias: bool = False
    output_bias: bool = False
    qk_norm: bool = False


class Attention:
    def __init__(
        self, config: DenseConfig, weights: Weights, layer: int, style: AttentionStyle
    ) -> None:
        name, size = f"model.layers.{layer}.self_attn", config.head_size
        query_width, kv_width = config.num_attention_heads * size, config.kv_heads * size
        self.qkv = weights.linear(
            {f"{name}.q_proj": query_width, f"{name}.k_proj": kv_width, f"{name}.v_proj": kv_width},
            config.hidden_size,
            bias=style.qkv_bias,
        )
        self.output = weights.linear(
            {f"{name}.o_proj": config.hidden_size}, query_width, bias=style.output_bias
        )
        norms = None
        if style.qk_norm:
            norms = (
                _norm(config, weights, f"{name}.q_norm", size),
                _norm(config, weights, f"{name}.k_norm", size),
            )
        self.state = PagedRows((2, config.kv_heads, size), weights.dtype_name, style.window)
        self.heads = Heads(
            state=layer,
            queries=config.num_attention_heads,
            kv=config.kv_heads,
            size=size,
            scale=size**-0.5,
            rope=style.rope,
            norms=norms,
        )

    def __call__(self, x: mx.array, ops: Ops) -> mx.array:
        return self.output(ops.attend(self.qkv(x), self.heads))


class GatedMLP:
    def __init__(self, config: DenseConfig, weights: Weights, name: str) -> None:
        width, inner, bias = config.hidden_size, config.intermediate_size, config.mlp_bias
        self.gate_up = weights.linear(
            {f"{name}.gate_proj": inner, f"{name}.up_proj": inner}, width, bias=bias
        )
        self.down = weights.linear({f"{name}.down_proj": width}, inner, bias=bias)

    def __call__(self, x: mx.array, ops: Ops) -> mx.array:
        return self.down(ops.swiglu(self.gate_up(x)))


class Block:
    def __init__(
        self, config: DenseConfig, weights: Weights, layer: int, style: AttentionStyle
    ) -> None:
        name, width = f"model.layers.{layer}", config.hidden_size
        self.attention_norm = _norm(config, weights, f"{name}.input_layernorm", width)
        self.attention = Attention(config, weights, layer, style)
        self.mlp_norm = _norm(config, weights, f"{name}.post_attention_layernorm", width)
        self.mlp = GatedMLP(config, weights, f"{name}.mlp")

    def __call__(self, residual: mx.array, update: mx.array, ops: Ops) -> tuple[mx.array, mx.array]:
        """An update is added by whoever norms next, so that the two share one pass."""
        residual, x = ops.add_norm(residual, update, self.attention_norm)
        residual, x = ops.add_norm(residual, self.attention(x, ops), self.mlp_norm)
        return residual, self.mlp(x, ops)


class DenseDecoder:
    def __init__(
        self, config: DenseConfig, weights: Weights, style_of: Callable[[int], AttentionStyle]
    ) -> None:
        self.vocab_size, width = config.vocab_size, config.hidden_size
        styles = [style_of(layer) for layer in range(config.num_hidden_layers)]
        self.max_positions = max(
            style.rope.max_positions if style.rope else config.max_position_embeddings
            for style in styles
        )
        self.embedding = weights.matrix("model.embed_tokens", self.vocab_size, width)
        self.blocks = [Block(config, weights, layer, style) for layer, style in enumerate(styles)]
        self.norm = _norm(config, weights, "model.norm", width)
        if config.tie_word_embeddings:
            weights.skip(containing="lm_head.")
            self.head = self.embedding
        else:
            self.head = weights.matrix("lm_head", self.vocab_size, width)
        weights.skip(containing="rotary_emb.inv_freq")
        self.states = [block.attention.state for block in self.blocks]

    def hidden(self, tokens: mx.array, ops: Ops) -> mx.array:
        update = self.embedding.rows(tokens)
        residual = mx.zeros_like(update)
        for block in self.blocks:
            residual, update = block(residual, update, ops)
        return ops.add_norm(residual, update, self.norm)[1]

    def logits(self, hidden: mx.array) -> mx.array:
        return self.head(hidden)


def _norm(config: DenseConfig, weights: Weights, name: str, size: int) -> Norm:
    return Norm(weights.vector(f"{name}.weight", size), config.rms_norm_eps)

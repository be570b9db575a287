"""The architectures, by `model_type`. Each module has `build(config, weights) -> Model`."""

from ..checkpoint.folder import CheckpointError, Json, parse

_MODULES = {
    "llama": "llama",
    "mistral": "llama",
    "smollm3": "llama",
    "qwen2": "qwen2",
    "qwen3": "qwen3",
}


def module_for(config: Json) -> str:
    """The module that builds this config. It needs no MLX, so a refusal precedes any download."""
    model_type = config.get("model_type")
    if not isinstance(model_type, str) or model_type not in _MODULES:
        raise CheckpointError(
            f"the architecture {model_type!r} is not supported (supported: {', '.join(_MODULES)})"
        )
    for key in ("quantization", "quantization_config"):
        settings = parse(config.get(key) or {}, Json, f"config.json, {key}")
        method = settings.get("quant_method") or settings.get("mode", "affine")
        if method != "affine":
            raise CheckpointError(
                f"{method} quantization is not supported; "
                "use the unquantized checkpoint or one in MLX's affine format"
            )
    return f"{__name__}.{_MODULES[model_type]}"

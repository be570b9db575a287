"""From a checkpoint's folder to a model."""

from importlib import import_module
from pathlib import Path

from .checkpoint.folder import WIDE_SCALES, CheckpointError, Json, read_json, text_settings
from .checkpoint.sizes import check_sizes
from .checkpoint.weights import Weights, read_tensors
from .families import module_for
from .model import Model

_OTHER_SENSES = (
    r"^(model\.)?(visual|vision_tower|vision_embedder|embed_vision|multi_modal_projector"
    r"|audio_tower|embed_audio)\."
)


def load_model(folder: Path, *, through_numpy: bool = False) -> Model:
    config = read_json(folder / "config.json")
    module_for(config)  # A foreign model is refused for what it is, not for its files.
    return build_model(config, Weights(read_tensors(folder), through_numpy=through_numpy))


def build_model(config: Json, weights: Weights) -> Model:
    """The language model alone, under the names that it has when it stands alone."""
    family, settings = import_module(module_for(config)), text_settings(config)
    if module_for(settings) != family.__name__:
        raise CheckpointError(f"{config['model_type']} cannot wrap {settings['model_type']}")
    check_sizes(settings)
    weights.skip(_OTHER_SENSES)
    weights.rename(r"^model\.language_model\.", "model.")
    weights.rename(r"^language_model\.", "")
    if config.get(WIDE_SCALES):
        weights.avoid_float32()
    model: Model = family.build(settings, weights)
    weights.finish()
    return model

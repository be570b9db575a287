"""From a checkpoint's folder to a model."""

from importlib import import_module
from pathlib import Path

from .checkpoint.folder import read_json
from .checkpoint.weights import Weights, read_tensors
from .families import module_for
from .model import Model


def load_model(folder: Path, *, through_numpy: bool = False) -> Model:
    config = read_json(folder / "config.json")
    family = import_module(module_for(config))
    weights = Weights(read_tensors(folder), through_numpy=through_numpy)
    model: Model = family.build(config, weights)
    weights.finish()
    return model

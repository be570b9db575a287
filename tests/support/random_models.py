"""A family's own layers in any shape, with random weights and no checkpoint."""

import mlx.core as mx

from treadle.models.checkpoint.outline import Outline
from treadle.models.checkpoint.weights import Weights
from treadle.models.load import build_model


class RandomWeights(Outline):
    hold, _evaluate = Weights.hold, Weights._evaluate

    def indexes(self, name, shape, below):
        return self.hold(mx.random.randint(0, below, shape, mx.uint32))

    def _matrix_arrays(self, name, shape):
        weight, form = self.floats(name, shape), self._format_of(name)
        return list(mx.quantize(weight, **form)) if form else [weight], form

    def _shaped(self, name, shape):
        noise = mx.random.normal(shape)
        return 0.5 + noise / 8 if len(shape) == 1 else noise * shape[-1] ** -0.5


def random_model(config):
    mx.random.seed(0)
    return build_model(config, RandomWeights(config))

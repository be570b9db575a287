"""Products through NumPy, whose BLAS is many times faster than the one in MLX's Linux wheel."""

import mlx.core as mx
import numpy as np

from ...cache.arrays import from_numpy, numpy_view
from .linear import DenseMatrix, QuantizedMatrix
from .stack import DenseStack, Pairs

# Up to here, a pass over the weights for each row beats the general product's packing.
_FEW_ROWS = 3
# From here, expanding a quantized matrix costs less than multiplying by it as it is.
_ROWS_WORTH_EXPANDING = 8


class CpuDenseMatrix(DenseMatrix):
    def __call__(self, x: mx.array, /) -> mx.array:
        return _product(x, self.weight)


class CpuQuantizedMatrix(QuantizedMatrix):
    def __call__(self, x: mx.array, /) -> mx.array:
        if x.shape[0] < _ROWS_WORTH_EXPANDING:
            return super().__call__(x)
        return _product(x, self.rows(slice(None)))


class CpuDenseStack(DenseStack):
    def __call__(self, x: mx.array, pairs: Pairs, /) -> mx.array:
        experts, rows = numpy_view(pairs.experts).ravel(), numpy_view(x).reshape(-1, x.shape[-1])
        if pairs.rows is not None:
            rows = rows[numpy_view(pairs.rows).ravel()]
        matrices = numpy_view(self.transposed)
        products = np.empty((len(experts), matrices.shape[-1]), np.float32)
        for expert in np.unique(experts):
            own = experts == expert
            products[own] = rows[own] @ matrices[expert]
        return from_numpy(products.reshape(*pairs.experts.shape, 1, -1))


def _product(x: mx.array, weight: mx.array) -> mx.array:
    rows, matrix = numpy_view(x), numpy_view(weight)
    if len(rows) <= _FEW_ROWS:
        return from_numpy(np.stack([matrix @ row for row in rows]))
    return from_numpy((matrix @ rows.T).T)

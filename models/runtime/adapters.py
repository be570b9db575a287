"""Fits an adapter's modules to a loaded model's matrices, and checks the kernel that adds them."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, cast

import mlx.core as mx
import numpy as np
from numpy.typing import NDArray

from ...cache.arrays import from_numpy
from ...cache.layout import Layout
from ...cache.pools import Pools
from ..backends.forward import Forward
from ..backends.reference.access import Access
from ..backends.reference.forward import PlainForward
from ..backends.reference.ops import PlainOps
from ..checkpoint.adapter import LoraModule, StoredFactor, data_start
from ..checkpoint.shards import ENCODERS
from ..config import CheckpointError
from ..model import Model, StepInputs
from ..ops.addressing import Indexes
from ..ops.interface import Ops
from ..ops.linear import Linear
from ..ops.linears import Linears, Place
from ..ops.lora import AdaptedOps, AdapterBank
from ..ops.rowwise import Activation, Norm
from ..plan import Chunk
from .check.comparisons import compare
from .check.probes import noise_like

Floats = NDArray[np.float32]
NO_WEIGHTS = "it has no weights for any of this model's projections"
_NUMPY_TYPES = {"F32": "<f4", "F16": "<f2", "BF16": "<u2"}
_PROBED_ROWS = 3
# Of the check's adapters. Each half of the first has more than a kernel takes at once.
_CHECKED_RANKS, _CHECKED_SLOTS = (70, 5, 2), [1, 0, 3, 1, 0, 0, 0, 0]


class Use(NamedTuple):
    """How a model's layers call a matrix."""

    inputs: int
    outputs: int
    dtype: mx.Dtype
    activation: Activation | None
    # The other arguments of an `add_norm` that takes the product.
    norms: tuple[Norm, Norm | None, mx.array | None] | None = None

    @property
    def kind(self) -> object:
        """Equal for uses that launch the same kernels."""
        return *self[:4], self.norms and tuple(each is None for each in self.norms)


def uses_of(model: Model) -> dict[Linear, Use]:
    """The matrices that multiply a step's rows in `Ops.linear`, where an adapter can be added."""
    layout, uses = Layout(model.states), dict[Linear, Use]()
    chunk = Chunk(start=0, tokens=[0] * _PROBED_ROWS, tables=(bytes(16),) * len(layout.groups))

    def layers(inputs: StepInputs, ops: Ops) -> mx.array:
        return model.forward(inputs, cast(Ops, _WatchedOps(ops, uses)))

    tokens = mx.array(chunk.tokens)
    forward = PlainForward(model, Pools(layout), _LazyOps)
    forward.hidden(tokens, model.embed(tokens), [chunk], layers)
    return uses


class _NoWrites(Access):
    def write(self, state: int, places: tuple[Indexes, ...], values: mx.array) -> None:
        pass


class _LazyOps(PlainOps):
    """A write would run the layers before it, and CUDA can take minutes to compile MLX's own."""

    access_type = _NoWrites


class _WatchedOps:
    def __init__(self, ops: Ops, uses: dict[Linear, Use]) -> None:
        self._ops, self._uses = ops, uses
        self._last: tuple[mx.array, Linear] | None = None

    def __getattr__(self, name: str) -> Any:
        return getattr(self._ops, name)

    def linear(self, x: mx.array, weights: Linear, activation: Activation | None = None) -> Any:
        y = self._ops.linear(x, weights, activation)
        if x.shape[:-1] == (_PROBED_ROWS,):
            outputs = y.shape[1] * (2 if activation and not activation.squares else 1)
            self._uses[weights] = Use(x.shape[1], outputs, x.dtype, activation)
            self._last = y, weights
        return y

    def add_norm(self, residual: mx.array, update: mx.array, *rest: Any) -> Any:
        if self._last and update is self._last[0]:
            norms = (*rest, None, None)[:3]
            self._uses[self._last[1]] = self._uses[self._last[1]]._replace(norms=norms)
        return self._ops.add_norm(residual, update, *rest)


def read_updates(
    file: Path, modules: Sequence[LoraModule], linears: Linears, uses: Mapping[Linear, Use]
) -> Iterator[tuple[Linear, Floats, Floats]]:
    """Each matrix's `LowRank`. It uses no MLX, so it may run on a thread.

    Modules that were joined have their ranks one after another, with zeros in each other's outputs.
    """
    targets = defaultdict[Linear, dict[LoraModule, list[Place]]](dict)
    for module in modules:
        places = linears.places(module.name)
        if problem := _problem(module, places, uses):
            # Training on text alone leaves a vision tower's, or an unused module's, at zero.
            if _read(file, module.b).any() or (places and not _fits(module, places[0])):
                raise CheckpointError(problem)
            continue
        for place in places:
            targets[place.linear].setdefault(module, []).append(place)
    for linear, own in targets.items():
        factors = [_factors(file, module, places) for module, places in own.items()]
        yield (
            linear,
            np.concatenate([a for a, _ in factors]),
            np.concatenate([b for _, b in factors]),
        )


def _fits(module: LoraModule, place: Place) -> bool:
    outputs, _, inputs = module.sizes
    return (outputs, inputs) == (place.origin.outputs, place.origin.inputs)


def _problem(module: LoraModule, places: Sequence[Place], uses: Mapping[Linear, Use]) -> str | None:
    name, (outputs, _, inputs) = module.name, module.sizes
    if re.search(ENCODERS, f"{name}.weight"):
        return f"it changes a vision or audio tower ({name}), which is not supported"
    if not places:
        return f"it changes {name}, and this model has no such projection; is it for another base?"
    if not _fits(module, places[0]):
        origin = places[0].origin
        return (
            f"it was made for another base: its {name} is {outputs} x {inputs}, "
            f"and this model's is {origin.outputs} x {origin.inputs}"
        )
    rows = np.unique(np.concatenate([each.origin.rows for each in places]))
    is_whole = len(rows) == outputs or places[0].origin.columns  # Other ranks have the rest.
    if not (is_whole and all(each.linear in uses for each in places)):
        return f"it changes {name}, which cannot take an adapter in this architecture"
    return None


def _factors(file: Path, module: LoraModule, places: Sequence[Place]) -> tuple[Floats, Floats]:
    a, b = _read(file, module.a), _read(file, module.b)
    a, b = (a.T, b * module.scale) if module.is_transposed else (a, b.T * module.scale)
    # Other adapters' rows may be multiplied by these, and zero times infinity is NaN.
    if not all((np.abs(each) < np.finfo(np.float16).max).all() for each in (a, b)):
        raise CheckpointError(f"its weights for {module.name} are not all finite in 16 bits")
    spread = np.zeros((len(b), places[0].width), np.float32)
    for _, _, first, origin in places:
        spread[:, first : first + len(origin.rows)] = b[:, origin.rows]
    columns = places[0].origin.columns
    return a[:, columns.start : columns.stop] if columns else a, spread


def _read(file: Path, factor: StoredFactor) -> Floats:
    (rows, columns), offset = factor.shape, data_start(file) + factor.data_offsets[0]
    values = np.fromfile(file, _NUMPY_TYPES[factor.dtype], rows * columns, offset=offset)
    if factor.dtype == "BF16":
        values = (values.astype(np.uint32) << 16).view(np.float32)
    return values.astype(np.float32, copy=False).reshape(rows, columns)


def kernel_faults(forward: Forward, uses: Iterable[Use]) -> Iterator[str | None]:
    """Checks one kind of use for each item. That compiles all that any adapter will need."""
    for use in {each.kind: each for each in uses}.values():
        try:
            _check_kernel(forward, use)
        except Exception as error:  # Whatever went wrong, the plain version is still right.
            yield f"the kernel for adapters failed its check: {error}"
        else:
            yield None


def _check_kernel(forward: Forward, use: Use) -> None:
    """Raises unless the back end's kernel agrees with the plain version for such a matrix."""

    def noise(rows: int, width: int, size: float = 1.0) -> mx.array:
        return (noise_like(mx.zeros((rows, width))) * size).astype(use.dtype)

    x, y = (noise(4, width) for width in (use.inputs, use.outputs))
    bank, slots = AdapterBank(), mx.array(_CHECKED_SLOTS, mx.int32)
    linear: Linear = mx.negative  # Only a key.
    for rank in _CHECKED_RANKS:
        a, b = noise(rank, use.inputs, use.inputs**-0.5), noise(rank, use.outputs, rank**-0.5)
        # As in a joined matrix, each half of the ranks changes its own half of the outputs.
        parts = [np.arange(size) * 2 // size for size in b.shape]
        bank.add(str(rank), {linear: (a, b * from_numpy(np.equal.outer(*parts)))})
    bank.remove(str(_CHECKED_RANKS[1]))  # So that this too is compiled before a stream needs it.
    if not (ours := forward.with_lora_kernel(bank, slots)):
        return
    plain = AdaptedOps(PlainForward.row_ops, bank.weights, slots)
    got, expected = (
        ops.add_lora(x, y, bank.weights[linear], use.activation) for ops in (ours, plain)
    )
    compared = {"lora": (got, expected)}
    if use.norms:
        residual = noise(len(got), got.shape[1])
        compared["add_norm with lora"] = (
            ours.add_norm(residual, got, *use.norms)[1],
            plain.add_norm(residual, expected, *use.norms)[1],
        )
    for what, pair in compared.items():
        compare(what, *pair, use.dtype)

"""What serving a model here would take, from its config.json and any drafter's headers.

python -P -m treadle.models.inspection FOLDER [--kv-budget BYTES] [--kv-bits 8] [--draft FOLDER]
prints an `Inspection` as JSON.
"""

import argparse
from pathlib import Path

import mlx.core as mx
import msgspec

from ..cache.layout import Layout
from .checkpoint.folder import CheckpointError, read_json
from .checkpoint.outline import Outline
from .checkpoint.weights import Weights, read_tensors
from .device import Device, open_device
from .drafters.load import build_drafter
from .load import build_model


class Inspection(msgspec.Struct, kw_only=True):
    """The model's own figures are 0 unless it is supported."""

    supported: bool
    reason: str | None = None
    weight_bytes: int = 0
    kv_bytes_per_token: int = 0  # What a long sequence grows by: windows and fixed state do not.
    max_positions: int = 0
    backend: str
    memory_bytes: int
    context_that_fits: int = 0


class _Unread(Weights):
    """Checks real tensors' names and shapes, and adds up their bytes without reading them."""

    held_bytes = 0

    def hold(self, array: mx.array) -> mx.array:
        self.held_bytes += array.nbytes
        return array

    def _evaluate(self, array: mx.array) -> None:
        pass


def inspect(
    folder: Path,
    device: Device,
    kv_budget: int | None = None,
    kv_bits: int = 16,
    draft: Path | None = None,
) -> Inspection:
    try:
        config = read_json(folder / "config.json")
        outline = Outline(config, through_numpy=device.prefers_numpy)
        model = build_model(config, outline)
        if draft:
            weights = _Unread(read_tensors(draft), through_numpy=device.prefers_numpy)
            model = build_drafter(model, folder, draft, weights)
            outline.held_bytes += weights.held_bytes
    except CheckpointError as error:
        return Inspection(
            supported=False,
            reason=str(error),
            backend=device.name,
            memory_bytes=device.memory_bytes,
        )
    layout = Layout(model.states, kv_bits)
    if kv_budget is None:
        kv_budget = device.default_kv_budget(outline.held_bytes)
    return Inspection(
        supported=True,
        weight_bytes=outline.held_bytes,
        kv_bytes_per_token=layout.bytes_per_token,
        max_positions=model.max_positions,
        backend=device.name,
        memory_bytes=device.memory_bytes,
        context_that_fits=layout.longest_context(kv_budget, model.max_positions),
    )


def main() -> None:
    parser = argparse.ArgumentParser(description="Say what serving a model here would take.")
    parser.add_argument("folder", type=Path)
    parser.add_argument("--kv-budget", type=int, metavar="BYTES")
    parser.add_argument("--kv-bits", type=int, choices=(8, 16), default=16)
    parser.add_argument("--draft", type=Path, metavar="FOLDER")
    arguments = parser.parse_args()
    found = inspect(
        arguments.folder, open_device(), arguments.kv_budget, arguments.kv_bits, arguments.draft
    )
    print(msgspec.json.encode(found).decode())


if __name__ == "__main__":
    main()

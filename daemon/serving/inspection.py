"""Asks what a model would take. That needs MLX, so another process works it out."""

from pathlib import Path

import msgspec
from msgspec import Struct

from ...models.checkpoint.folder import CheckpointError
from ..subprocesses import ModuleError, output_of

_SECONDS = 120


class Needs(Struct, frozen=True):
    supported: bool
    reason: str | None
    weight_bytes: int
    kv_bytes_per_token: int
    max_positions: int
    backend: str
    memory_bytes: int
    context_that_fits: int


def inspect(
    folder: Path,
    kv_budget: int | None = None,
    *,
    kv_bits: int | None = None,
    draft: Path | None = None,
) -> Needs:
    options = {"--kv-budget": kv_budget, "--kv-bits": kv_bits, "--draft": draft}
    flags = [f"{name}={value}" for name, value in options.items() if value is not None]
    try:
        answer = output_of("models.inspection", str(folder), *flags, seconds=_SECONDS)
    except ModuleError as error:
        raise CheckpointError(f"inspecting it {error}") from None
    return msgspec.json.decode(answer, type=Needs)

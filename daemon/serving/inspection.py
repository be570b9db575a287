"""Asks what a model would take. That needs MLX, so another process works it out."""

import subprocess
import sys
from pathlib import Path

import msgspec
from msgspec import Struct

from ...models.checkpoint.folder import CheckpointError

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
    command = [sys.executable, "-P", "-m", "treadle.models.inspection", str(folder)]
    if kv_budget is not None:
        command += ["--kv-budget", str(kv_budget)]
    if kv_bits is not None:
        command += ["--kv-bits", str(kv_bits)]
    if draft is not None:
        command += ["--draft", str(draft)]
    try:
        done = subprocess.run(command, capture_output=True, timeout=_SECONDS, check=False)
    except (subprocess.TimeoutExpired, OSError) as error:
        raise CheckpointError(f"it could not be inspected: {error}") from None
    if done.returncode:
        said = done.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        raise CheckpointError(f"inspecting it ended with status {done.returncode}: {said}")
    return msgspec.json.decode(done.stdout, type=Needs)

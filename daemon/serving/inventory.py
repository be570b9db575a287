"""What can be done with models without loading them, and so without a daemon too."""

import json
from collections.abc import Generator, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import msgspec

from ...models.checkpoint.folder import CheckpointError
from ...models.drafters.kinds import vet_drafter
from ..errors import UserError
from ..settings import Settings
from . import hub
from .download import fetch_config, pull
from .drafter import Search
from .inspection import inspect
from .removal import superseded_bytes


def list_models(named: Iterable[str], settings: Settings) -> list[dict[str, Any]]:
    """`named`, and then whatever else in the Hugging Face cache can be served."""
    rows: list[dict[str, Any]] = []
    for name in dict.fromkeys([*named, *hub.cached_models()]):
        size = hub.disk_bytes(name)
        rows.append(
            {
                "id": name,
                "state": "missing" if size is None else "on disk",
                "pinned": settings.of_model(name).pinned,
                "aliases": [alias for alias, model in settings.aliases.items() if model == name],
                "disk_bytes": size,
            }
        )
    return rows


def pull_model(name: str) -> Iterator[dict[str, Any]]:
    """Progress, and last where the model now is."""
    try:
        if name.startswith(("/", ".", "~")):
            raise CheckpointError("a folder or a file needs no download; use `treadle models load`")
        for step in pull(name, vet_drafter):
            yield dict(step)
        folder = hub.snapshot(name) or hub.cached_path(name)
    except CheckpointError as error:
        raise UserError(f"cannot pull {name}: {error}") from None
    yield {"id": name, "folder": str(folder), "superseded_bytes": superseded_bytes(name)}


def inspect_model(name: str, settings: Settings) -> dict[str, Any]:
    """From the config alone, which is fetched if need be, and with a drafter that is here."""
    name = settings.aliases.get(name, name)
    try:
        with _folder_with_config(name) as folder:
            own, choice = settings.of_model(name), Search(name, folder, settings).choose()
            needs = choice.needs
            if settings.memory_budget and not own.kv_cache:
                kv_budget = max(0, settings.memory_budget - needs.weight_bytes) // 2
                needs = inspect(folder, kv_budget, kv_bits=own.kv_bits, draft=choice.folder)
    except CheckpointError as error:
        raise UserError(f"cannot inspect {name}: {error}") from None
    return {"id": name, "draft": choice.draft} | msgspec.structs.asdict(needs)


@contextmanager
def _folder_with_config(name: str) -> Generator[Path]:
    if folder := hub.find(name) or hub.snapshot(name):
        yield folder
        return
    with TemporaryDirectory() as scratch:
        Path(scratch, "config.json").write_text(json.dumps(fetch_config(name)))
        yield Path(scratch)

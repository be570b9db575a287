"""What can be done with models without loading them, and so without a daemon too."""

import json
from collections.abc import Generator, Iterable
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from ..models.config import CheckpointError
from ..models.drafters.kinds import check_drafter
from ..models.image_processing import image_processor_of
from ..models.pooler import PoolerConfig, read_pooler
from ..models.towers import read_vision
from .config.addresses import model_id
from .config.settings import Settings, is_path
from .errors import UserError
from .hub import local, ollama_names
from .hub.download import fetch_config, fetch_pooler_files, pull, pullable
from .hub.removal import superseded_bytes
from .workers.context_limits import context_limits
from .workers.drafter import DrafterSearch, worth_pulling


def list_models(named: Iterable[str], settings: Settings) -> list[dict[str, Any]]:
    """`named`, whatever else in the Hugging Face cache can be served, and the presets."""
    rows: list[dict[str, Any]] = []
    for name in dict.fromkeys([*named, *local.cached_models(), *settings.presets]):
        weights = settings.weights_of(name)
        size = local.disk_bytes(weights)
        rows.append(
            {
                "id": name,
                "base": settings.presets.get(name),
                "state": "missing" if size is None else "on disk",
                "pinned": settings.of_model(weights).pinned,
                "aliases": [alias for alias, model in settings.aliases.items() if model == name],
                "disk_bytes": size,
            }
        )
    return rows


def seeing_models(names: Iterable[str]) -> set[str]:
    """Those that are on this machine and take images."""
    seeing = set[str]()
    for name in names:
        with suppress(CheckpointError):
            if (folder := local.find(name)) and not _image_problem(folder):
                seeing.add(name)
    return seeing


def pull_model(name: str) -> Generator[dict[str, Any]]:
    """Progress, and last where the model now is."""
    try:
        if is_path(name):
            raise CheckpointError("a folder or a file needs no download; use `treadle models load`")
        _refuse_ollama_name(name)
        name = pullable(name)
        for step in pull(name, check_drafter):
            yield dict(step)
        folder = local.stored_path(name)
    except CheckpointError as error:
        raise UserError(f"cannot pull {name}: {error}") from None
    yield {"id": model_id(name), "folder": str(folder), "superseded_bytes": superseded_bytes(name)}


def inspect_model(name: str, settings: Settings, budget: int | None = None) -> dict[str, Any]:
    """From the config alone, which is fetched if need be, and with a drafter that is here."""
    preset = settings.preset_of(settings.aliases.get(name, name))
    name = model_id(settings.base_of(name))
    try:
        with _folder_with_config(name) as folder:
            choice = DrafterSearch(name, folder, settings).choose()
            published = worth_pulling(name, folder)
            image_problem = _image_problem(folder)
            pooling = settings.of_model(name).pooling
            pooler = None if choice.estimate.reason else read_pooler(folder, pooling)
    except CheckpointError as error:
        raise UserError(f"cannot inspect {name}: {error}") from None
    found, is_here = choice.estimate, local.find(name) is not None
    budget = budget or settings.memory_budget or found.memory_bytes
    answer: dict[str, Any] = {
        "id": name,
        "draft": choice.draft,
        "draft_to_pull": None if found.reason or pooler else published,
        "supported": not found.reason,
        "reason": found.reason,
        **_task_of(pooler),
        # Only the weights show whether they have a tower.
        "sees": image_problem is None if is_here else None,
        "image_problem": image_problem if is_here else None,
        "weight_bytes": found.weight_bytes,
        "kv_bytes_per_token": found.footprint.bytes_per_token,
        "max_positions": found.max_positions,
        "backend": found.backend,
        "memory_bytes": budget,
        "context_that_fits": context_limits({name: found}, settings, budget)[name],
    }
    if (own := settings.of_model(name)).nodes and not found.reason:
        from .cluster.survey import inspect_ranks  # One machine does without its libraries.

        answer |= inspect_ranks(found, own, budget, settings.cluster_key, name)
    fits = answer["context_that_fits"]
    limit = fits if pooler else preset.limit_context(fits)
    return answer | {"context_limit": limit, "lora": preset.lora}


def _refuse_ollama_name(name: str) -> None:
    if ollama_names.is_ollama_name(name):
        raise CheckpointError(ollama_names.advice(name))


def _task_of(pooler: PoolerConfig | None) -> dict[str, Any]:
    if pooler is None or pooler.task == "score":
        return {"task": pooler.task if pooler else "generate"}
    return {
        "task": pooler.task,
        "dimensions": pooler.dimensions,
        "pooling": pooler.modes,
        "prompts": {name: prompt for name, prompt in pooler.prompts.items() if prompt},
    }


def _image_problem(folder: Path) -> str | None:
    """Why the model does not see, as far as can be told without reading its tokenizer."""
    try:
        image_processor_of(read_vision(folder))
    except CheckpointError as error:
        return str(error)
    return None


@contextmanager
def _folder_with_config(name: str) -> Generator[Path]:
    if folder := local.find(name) or local.snapshot(name):
        yield folder
        return
    _refuse_ollama_name(name)
    with TemporaryDirectory() as scratch:
        config = fetch_config(name)
        # Its name may be all that tells an embedding model from one that generates.
        (folder := Path(scratch, name.rpartition("/")[2])).mkdir()
        (folder / "config.json").write_text(json.dumps(config))
        for path, file in fetch_pooler_files(name).items():
            (folder / path).parent.mkdir(exist_ok=True)
            (folder / path).symlink_to(file)
        yield folder

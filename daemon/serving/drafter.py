"""From the `draft` setting to what a worker is told: "off", "ngram" or a drafter's folder."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from ...models.checkpoint.folder import CheckpointError, read_json, weight_files
from ...models.drafters.kinds import LOOKUP, OFF, is_assistant_of, ships_head, vet_drafter
from ..progress import show_progress
from . import hub
from .download import pull

AUTO = "auto"


def is_named(setting: str) -> bool:
    return setting not in (AUTO, OFF, LOOKUP)


def find_drafter(name: str) -> Path | None:
    """Its folder, if it is on this machine. It need not be a model that could be served."""
    try:
        return hub.find(name) or _whole(hub.snapshot(name))
    except CheckpointError as error:
        raise CheckpointError(f"its drafter cannot be read: {error}") from None


def download_drafter(name: str) -> None:
    try:
        show_progress(pull(name, vet_drafter))
    except CheckpointError as error:
        raise CheckpointError(f"cannot pull its drafter {name}: {error}") from None


def candidates(setting: str, name: str, folder: Path) -> list[Path]:
    """The drafters to try for the model of this name and folder, best first."""
    if setting == AUTO:
        return [folder] if ships_head(folder) else list(_assistants(name, folder))
    if not is_named(setting):
        return []
    if found := find_drafter(setting):
        return [found]
    raise CheckpointError(f"its drafter is not downloaded; run `treadle models pull {setting}`")


def _assistants(name: str, folder: Path) -> Iterator[Path]:
    """Beside the model's folder or in the cache. Base and tuned models have their own."""
    target, stem = read_json(folder / "config.json"), Path(name).name.lower()

    def is_foreign(repository: str) -> bool:
        return not stem.startswith(repository.lower().rpartition("/")[2].partition("-assistant")[0])

    beside = folder.with_name(f"{folder.name}-assistant")
    named = (each for each in hub.repositories() if "assistant" in each.lower())
    cached = sorted(named, key=lambda each: (is_foreign(each), -len(each), each))
    for each in (beside, *map(hub.snapshot, cached)):
        with suppress(CheckpointError):
            if each and is_assistant_of(read_json(each / "config.json"), target) and _whole(each):
                yield each


def _whole(folder: Path | None) -> Path | None:
    with suppress(CheckpointError):
        return folder if folder and weight_files(folder) else None
    return None

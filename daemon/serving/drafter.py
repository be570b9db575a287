"""From the `draft` setting to what a worker is told: "off", "ngram" or a drafter's folder."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from ...models.checkpoint.folder import CheckpointError, read_json, weight_files
from ...models.drafters.kinds import LOOKUP, OFF, is_assistant_of, ships_head, vet_drafter
from ..errors import RequestError
from ..progress import show_progress
from ..settings import Settings
from . import hub
from .budget import admit
from .download import pull
from .inspection import Needs, inspect

AUTO = "auto"


class Choice(NamedTuple):
    draft: str
    folder: Path | None  # The drafter's, if it has weights.
    needs: Needs  # The model's and the drafter's together.
    passed_over: list[str]  # Why `auto` took none of those before it.


class Search:
    """For one model's drafter. Making it only reads folders."""

    def __init__(self, name: str, folder: Path, settings: Settings) -> None:
        self._name, self._folder, self._settings = name, folder, settings
        self._setting = setting_of(name, settings)
        self._candidates = candidates(self._setting, name, folder)

    def choose(self) -> Choice:
        """Inspects the model with each candidate. One that is named is taken, supported or not."""
        own, reasons = self._settings.of_model(self._name), list[str]()
        for draft in self._candidates:
            try:
                needs = inspect(self._folder, own.kv_cache, kv_bits=own.kv_bits, draft=draft)
                if self._setting == AUTO:
                    self._vet(needs, own.kv_cache)
                return Choice(str(draft), draft, needs, reasons)
            except (CheckpointError, RequestError) as error:
                if self._setting != AUTO:
                    raise
                reasons.append(str(error))
        needs = inspect(self._folder, own.kv_cache, kv_bits=own.kv_bits)
        return Choice(OFF if self._setting == OFF else LOOKUP, None, needs, reasons)

    def _vet(self, needs: Needs, kv_cache: int | None) -> None:
        """A drafter that nobody asked for must not crowd out its own model."""
        if not needs.supported:
            raise CheckpointError(needs.reason)
        admit(self._name, needs, kv_cache, self._settings.memory_budget or needs.memory_bytes, [])


def setting_of(name: str, settings: Settings) -> str:
    own = settings.of_model(name)
    draft = OFF if own.draft_depth == 0 else own.draft or OFF
    return settings.aliases.get(draft, draft) if is_named(draft) else draft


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
        has_own = _whole(folder) and ships_head(folder)
        return [folder] if has_own else list(_assistants(name, folder))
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

"""Finds a model's folder by its name: a local path, or a snapshot in the Hugging Face cache.

For a GGUF file that folder is its view (models/checkpoint/gguf/view.py), in treadle's cache. The
gguf package is slow to import, so it is imported only when there is such a file.
"""

import shlex
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import chain
from pathlib import Path

from huggingface_hub import constants

from ...models.checkpoint import adapter
from ...models.checkpoint.folder import gguf_parts, weight_files
from ...models.checkpoint.modules import MODULE_FILES
from ...models.config import CheckpointError, Json, drafter_kind, parse, read_json
from ...models.families import module_for
from ..config.addresses import model_id
from ..config.paths import find_paths
from ..config.settings import is_path
from . import quants
from .download import STORAGE_PREFIX, Validator, matching, pull, storage
from .listing import until_changed
from .progress import show_progress

# A model loads without these, and then has no chat template, runs past its end token, or pools
# in another way.
_REQUIRED_IF_LISTED = (
    "chat_template.jinja",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    *MODULE_FILES,
)


def own_path(name: str) -> Path | None:
    """The folder or GGUF file that the name is a path to. None for a Hugging Face id."""
    try:
        path = Path(name).expanduser()
        if path.is_dir():
            if not (path / "config.json").exists():
                if (path / adapter.CONFIG_FILE).exists():
                    raise CheckpointError(adapter.NOT_A_MODEL)
                for first, *_ in quants.models_among(map(str, path.glob("*.gguf"))).values():
                    advice = f"name a GGUF file, such as {first}"
                    raise CheckpointError(f"{name} has no config.json; {advice}")
            return path.absolute()
        if path.is_file() and _is_gguf(path):
            return path.absolute()
        if path.exists():
            raise CheckpointError(f"{name} is a file; name the folder that holds config.json")
        repository, tag = quants.split_name(quants.checked_id(name))
        if name.endswith(".gguf") and tag is None and not storage(repository).exists():
            raise CheckpointError(f"the file {name} does not exist")
    except (OSError, RuntimeError, ValueError) as error:
        raise CheckpointError(f"cannot open {name}: {error}") from None
    if is_path(name) or repository.count("/") > 1:
        raise CheckpointError(f"the folder {name} does not exist")
    return None


def find(name: str, validate: Validator = module_for) -> Path | None:
    """The model's folder, if it is on this machine."""
    path = own_path(name) or cached_path(name, validate)
    return _gguf_view(path) if path and not path.is_dir() else path


def require(name: str) -> Path:
    """As `find`, for a model that must be on this machine."""
    if not (folder := find(name)):
        raise CheckpointError(f"it is not downloaded; {advice_if_missing(name)}")
    return folder


def advice_if_missing(name: str) -> str:
    """For a name in the settings. One with no owner is most often a mistyped alias."""
    pull = f"run `treadle models pull {shlex.quote(name)}`"
    return pull if "/" in name else f"correct that name in config.toml, or {pull}"


def locate(name: str, validate: Validator = module_for) -> Path:
    """The model's folder, after downloading it if need be."""
    if folder := find(name, validate):
        return folder
    show_progress(pull(name, validate))
    if folder := find(name, validate):
        return folder
    raise CheckpointError("its files are damaged; remove them with `treadle models rm`")


def snapshot(name: str) -> Path | None:
    """The most complete of the cache's folders that have config.json."""
    folders = _snapshots(name)
    return next(chain(filter(_is_complete, folders), filter(_has_weights, folders), folders), None)


def untagged(name: str) -> str:
    """NAME for NAME:latest, if the cache has its safetensors."""
    repository, tag = quants.split_name(name)
    is_same = quants.is_default(tag) and any(map(_has_weights, _snapshots(repository)))
    return repository if is_same else name


def _snapshots(name: str) -> list[Path]:
    """`main` first, then the newest, since other tools move `main` before they have its files.

    Other branches are left out, since they hold other models. The name is matched against the
    cache's listing, so it cannot lead to a path outside the cache.
    """
    if not (repository := stored_as(model_id(untagged(name)))):
        return []
    root = storage(repository)
    try:
        refs = {ref: ref.read_text().strip() for ref in root.glob("refs/**/*") if ref.is_file()}
        main = refs.get(root / "refs" / "main")
        ranks = {
            config.parent: (config.parent.name != main, -config.lstat().st_mtime_ns)
            for config in root.glob("snapshots/*/config.json")
            if config.exists() and config.parent.name not in {*refs.values()} - {main}
        }
    except (OSError, ValueError):  # It is being removed, or is not ours to read.
        return []
    return sorted(ranks, key=ranks.__getitem__)


def _is_complete(folder: Path) -> bool:
    needed = matching(_remote_files(folder), _REQUIRED_IF_LISTED)
    has_tokenizer = any((folder / name).exists() for name in ("tokenizer.json", "tekken.json"))
    has_text = has_tokenizer and all((folder / name).exists() for name in needed)
    return (has_text or _needs_no_text(folder)) and _has_weights(folder)


def _needs_no_text(folder: Path) -> bool:
    with suppress(CheckpointError):
        return bool(drafter_kind(read_json(folder / "config.json")))
    return False


def _has_weights(folder: Path) -> bool:
    with suppress(CheckpointError):
        return bool(weight_files(folder, expected=_remote_files(folder)))
    return False


def cached_path(name: str, validate: Validator = module_for) -> Path | None:
    """The snapshot, or first GGUF file, of a model that is fully cached and passes `validate`.

    This reads little and writes nothing.
    """
    with suppress(CheckpointError):
        if files := next(gguf_copies(name), None):
            from ...models.checkpoint.gguf.header import read_architecture
            from ...models.checkpoint.gguf.settings import check_architecture

            check_architecture(read_architecture(files[0]))
            return files[0]
        if folder := next(filter(_is_complete, _snapshots(name)), None):
            validate(read_json(folder / "config.json"))
            return folder
    return None


def stored_path(name: str) -> Path | None:
    """Where the cache has a model's files, even if its snapshot is incomplete or unsupported."""
    return snapshot(name) or cached_path(name)


def cached_models() -> list[str]:
    names = set(repositories())
    for repository in tuple(names):
        for files in _gguf_files(repository).values():
            names.update(f"{repository}:{tag}" for tag in quants.models_among(files))
    return sorted(filter(cached_path, names))


def canonical_name(name: str, known: Iterable[str]) -> str | None:
    """One name for all spellings of a cached model, so that it loads once. `known` goes first."""
    if not (path := cached_path(name := model_id(untagged(name)))):
        return None
    given, tag = quants.split_name(name)
    listed = [repository := stored_as(given) or given]
    if tag is not None:
        tags = map(quants.models_among, _gguf_files(repository).values())
        listed = [f"{repository}:{each}" for some in tags for each in some]
    # A file's name becomes a tag only if that is known: a later pull can make a tag ambiguous.
    candidates = [each for each in known if model_id(each).lower().startswith(given.lower())]
    is_default = quants.is_default(tag)
    candidates += [each for each in listed if is_default or each.lower() == name.lower()]
    return next((each for each in candidates if each == name or cached_path(each) == path), name)


def disk_bytes(name: str) -> int | None:
    with suppress(CheckpointError, OSError):
        if path := own_path(name) or cached_path(name):
            is_folder = path.is_dir()
            files = weight_files(path) if is_folder else map(path.with_name, gguf_parts(path.name))
            return sum(file.stat().st_size for file in files)
    return None


def _is_gguf(file: Path) -> bool:
    """By its first bytes too, since Ollama's files have no suffix."""
    with file.open("rb") as opened:
        return file.suffix == ".gguf" or opened.read(4) == b"GGUF"


def views_folder() -> Path:
    return find_paths().cache / "gguf"


def _gguf_view(file: Path) -> Path:
    from ...models.checkpoint.gguf.view import view_of

    return view_of(file, views_folder(), _projector_of(file))


def _projector_of(file: Path) -> Path | None:
    """In the cache it may be in a folder above, as it is in the repository."""
    snapshot = next((each for each in file.parents if each.parent.name == "snapshots"), None)
    root = snapshot or file.parent
    found = root.glob("*.gguf" if root == file.parent else "**/*.gguf")
    files = [str(each.relative_to(root)) for each in found if each.is_file()]
    name = quants.projector_for(str(file.relative_to(root)), files, is_repository=bool(snapshot))
    return root / name if name else None


def _gguf_files(repository: str) -> dict[Path, list[str]]:
    """For each snapshot, since a repository's types may have been pulled at different commits."""
    return {
        folder: [str(file.relative_to(folder)) for file in folder.rglob("*.gguf") if file.is_file()]
        for folder in storage(repository).glob("snapshots/*")
    }


def gguf_copies(name: str) -> Iterator[list[Path]]:
    """The parts of a GGUF model in each snapshot that has them all, the latest pulled first."""
    given, tag = quants.split_name(untagged(name))
    if tag is not None and (repository := stored_as(given)):
        copies = [
            [folder / part for part in parts]
            for folder, files in _gguf_files(repository).items()
            if (parts := quants.choose(files, tag) or _nearest(folder, tag, files))
        ]
        with suppress(FileNotFoundError):  # It has just been removed.
            yield from sorted(copies, key=lambda parts: -parts[0].lstat().st_mtime_ns)


def _nearest(folder: Path, tag: str, files: list[str]) -> list[str] | None:
    """Chooses among the hub's files, since a better match may exist there and not be cached."""
    parts = quants.choose(remote := _remote_files(folder), tag) or quants.nearest(remote, tag)
    return parts if parts and {*parts} <= {*files} else None


def _remote_files(folder: Path) -> list[str]:
    """A snapshot's files on the hub, if huggingface_hub has stored their listing.

    It fetches them in no fixed order, so an interruption can leave any of them out.
    """
    with suppress(CheckpointError):
        listing = read_json(folder.parents[1] / "trees" / f"{folder.name}.json")
        return list(parse(listing.get("files"), Json))
    return []


def stored_as(repository: str) -> str | None:
    """The id as the cache spells it. The hub ignores case, and so does a Mac's disk."""
    matches = _spellings(Path(constants.HF_HUB_CACHE)).get(repository.lower(), [])
    return repository if repository in matches else min(matches, default=None)


def repositories() -> list[str]:
    return list(chain.from_iterable(_spellings(Path(constants.HF_HUB_CACHE)).values()))


@until_changed
def _spellings(cache: Path) -> dict[str, list[str]]:
    """The cache's repositories, by their ids in lower case."""
    found: dict[str, list[str]] = {}
    for folder in cache.glob(f"{STORAGE_PREFIX}*"):
        repository = folder.name.removeprefix(STORAGE_PREFIX).replace("--", "/")
        found.setdefault(repository.lower(), []).append(repository)
    return found

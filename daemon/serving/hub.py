"""From a model's name to its folder: one of the user's own, or one in the Hugging Face cache."""

import shutil
from contextlib import suppress
from pathlib import Path

from huggingface_hub import constants, errors, scan_cache_dir

from ...models.checkpoint.folder import CheckpointError, Json, parse, read_json, weight_files
from ...models.families import module_for
from ..progress import show_progress
from .download import STORAGE_PREFIX, pull, storage

# A model loads without these, and then has no chat template, or runs past its end token.
_SILENTLY_MISSED = {"chat_template.jinja", "generation_config.json", "tokenizer_config.json"}


def own_folder(name: str) -> Path | None:
    """None if the name is a Hugging Face id."""
    try:
        path = Path(name).expanduser()
        if path.is_dir():
            return path.absolute()
        if path.exists():
            raise CheckpointError(f"{name} is a file; name the folder that holds config.json")
    except (OSError, RuntimeError) as error:
        raise CheckpointError(f"cannot open {name}: {error}") from None
    if name.startswith(("/", ".", "~")) or name.count("/") > 1:
        raise CheckpointError(f"the folder {name} does not exist")
    return None


def find(name: str) -> Path | None:
    """The model's folder, if it is on this machine."""
    return own_folder(name) or cached(name)


def locate(name: str) -> Path:
    """The model's folder, after downloading it if need be."""
    if folder := find(name):
        return folder
    show_progress(pull(name))
    if folder := cached(name):
        return folder
    raise CheckpointError("its files are damaged; remove them with `treadle models rm`")


def snapshot(repository: str) -> Path | None:
    """The cache's folder, if it has config.json. A name that it does not list reaches no path."""
    if repository in _repositories():
        with suppress(OSError):
            commit = (storage(repository) / "refs" / "main").read_text().strip()
            folder = storage(repository) / "snapshots" / commit
            return folder if (folder / "config.json").exists() else None
    return None


def cached(repository: str) -> Path | None:
    """The cache's folder for a model that is whole, and of an architecture that we serve."""
    if folder := snapshot(repository):
        with suppress(CheckpointError):
            module_for(read_json(folder / "config.json"))
            weight_files(folder)
            needed = {"tokenizer.json", *_SILENTLY_MISSED.intersection(_offered(folder))}
            return folder if all((folder / name).exists() for name in needed) else None
    return None


def cached_models() -> list[str]:
    return sorted(filter(cached, _repositories()))


def disk_bytes(name: str) -> int | None:
    with suppress(CheckpointError, OSError):
        if folder := find(name):
            return sum(file.stat().st_size for file in weight_files(folder))
    return None


def remove(repository: str) -> int:
    """Delete a repository from the cache, and return the bytes freed."""
    if repository not in _repositories():
        raise CheckpointError("it is not in the Hugging Face cache, and folders are never deleted")
    folder = storage(repository)
    freed = sum(file.stat().st_size for file in folder.glob("blobs/*") if file.exists())
    try:
        with suppress(errors.CacheNotFound):  # The library knows which files others share.
            cache = scan_cache_dir()
            ours = (repo for repo in cache.repos if repo.repo_path.name == folder.name)
            commits = {revision.commit_hash for repo in ours for revision in repo.revisions}
            # A fork can have the same commits, and the library would not tell the two apart.
            for repo in cache.repos:
                if repo.repo_path.name != folder.name:
                    commits -= {revision.commit_hash for revision in repo.revisions}
            cache.delete_revisions(*commits).execute()
        if folder.exists():
            shutil.rmtree(folder)
    except OSError as error:
        raise CheckpointError(f"cannot delete {error.filename}: {error.strerror}") from None
    return freed


def _offered(folder: Path) -> list[str]:
    """A snapshot's files on the hub, if huggingface_hub has noted them.

    It fetches them in no fixed order, so an interruption can leave any of them out.
    """
    with suppress(CheckpointError):
        listing = read_json(folder.parents[1] / "trees" / f"{folder.name}.json")
        return list(parse(listing.get("files"), Json))
    return []


def _repositories() -> list[str]:
    folders = Path(constants.HF_HUB_CACHE).glob(f"{STORAGE_PREFIX}*")
    return [folder.name.removeprefix(STORAGE_PREFIX).replace("--", "/") for folder in folders]

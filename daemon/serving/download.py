"""Fetching a model into the Hugging Face cache.

huggingface_hub starts a file afresh in each process. So weights are fetched here, resumably, to
where that library keeps their contents, and it then finds them there and links them in.
"""

import os
import re
from collections.abc import Callable, Generator, Sequence
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, TypedDict

import huggingface_hub
from huggingface_hub import constants

from ...models.checkpoint.folder import SHARD_INDEX, CheckpointError, Json, read_json, shard_names
from ...models.convert.accepted import MODELOPT_FILE
from ...models.families import module_for
from . import quants
from .transfer import RemoteFile, check_room, explained, retried

_hub: Any = huggingface_hub  # Its download functions are only partly typed.
Vet = Callable[[Json], object]  # Raises CheckpointError for a config that will not do.
STORAGE_PREFIX = "models--"
_SMALL_FILES = (
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "chat_template.json",
    "additional_chat_templates/*.jinja",
    SHARD_INDEX,
    *("LICENSE*", "NOTICE*", MODELOPT_FILE),  # For `treadle convert`.
)


class Progress(TypedDict):
    file: str
    done_bytes: int  # Of all the weights.
    total_bytes: int


def storage(repository: str) -> Path:
    return Path(constants.HF_HUB_CACHE) / (STORAGE_PREFIX + repository.replace("/", "--"))


def main_snapshot(repository: str) -> Path | None:
    """The cache's folder for the main branch, if it has config.json."""
    try:
        commit = (storage(repository) / "refs" / "main").read_text().strip()
        folder = storage(repository) / "snapshots" / commit
        return folder if (folder / "config.json").exists() else None
    except (OSError, ValueError):
        return None


def fetch_config(name: str) -> Json:
    """Of a GGUF model, this reads the header and keeps nothing."""
    repository, tag = quants.split_name(name)
    with explained():
        revision = _Revision(repository)
        return revision.config() if tag is None else _gguf_config(revision.gguf_parts(tag))


def pull(name: str, vet: Vet = module_for) -> Generator[Progress]:
    """Downloads as it is iterated. A revision that is cached serves until the new one is whole.

    `vet` may refuse the config first: an unsupported model should not cost gigabytes to discover.
    """
    repository, tag = quants.split_name(name)
    with explained():
        revision = _Revision(repository)
        if tag is None:
            vet(revision.config())
            revision.fetch_small_files()  # Before the weights, which make a model count as whole.
            files = revision.safetensors()
        else:
            vet(_gguf_config(files := revision.gguf_parts(tag)))
        yield from revision.fetch_weights(files)
        # GGUF files are found in any revision, while the main one may be serving safetensors.
        if tag is None or not main_snapshot(repository):
            revision.make_main()


class _Revision:
    """The hub's main branch, as it was when we asked."""

    def __init__(self, repository: str) -> None:
        def ask() -> Any:  # Without a timeout, this call has none at all.
            return _hub.model_info(repository, timeout=constants.HF_HUB_ETAG_TIMEOUT)

        info = retried(ask)
        if not re.fullmatch("[0-9a-f]{40}", info.sha or ""):
            raise CheckpointError(f"{constants.ENDPOINT} does not answer as Hugging Face does")
        self._repository, self._commit, self._storage = repository, info.sha, storage(repository)
        self._names: list[str] = [sibling.rfilename for sibling in info.siblings or ()]
        self._folder: Path = self._storage / "snapshots" / self._commit

    def config(self) -> Json:
        if "config.json" not in self._names:
            raise self._lacks("config.json")
        return read_json(self._fetch("config.json"))

    def fetch_small_files(self) -> None:
        if "tokenizer.json" not in self._names:
            raise self._lacks("tokenizer.json")
        for name in self._names:
            if any(fnmatchcase(name, pattern) for pattern in _SMALL_FILES):
                self._fetch(name)

    def safetensors(self) -> list[RemoteFile]:
        """As the loader chooses them. Repositories often hold the same weights in other forms."""
        names = [name for name in self._names if re.fullmatch(r"[^/]+\.safetensors", name)]
        if "model.safetensors" in names:
            wanted = ["model.safetensors"]
        else:
            wanted = shard_names(self._folder) or [n for n in names if n.startswith("model")]
        if not wanted or not {*wanted} <= {*names}:
            raise self._lacks("whole set of safetensors weights")
        return self._describe(wanted)

    def gguf_parts(self, tag: str) -> list[RemoteFile]:
        if not (parts := quants.choose(self._names, tag)):
            raise self._lacks(f"GGUF model with the tag {tag!r}")
        return self._describe(parts)

    def fetch_weights(self, files: Sequence[RemoteFile]) -> Generator[Progress]:
        (blobs := self._storage / "blobs").mkdir(parents=True, exist_ok=True)
        absent = [file for file in files if not (self._folder / file.name).exists()]
        check_room({blobs / file.etag: file.size for file in absent}, blobs)
        done, total = 0, sum(file.size for file in files)
        for file in files:
            if file in absent:
                for size in file.download(blobs / file.etag):
                    yield Progress(file=file.name, done_bytes=done + size, total_bytes=total)
                self._fetch(file.name)
            done += file.size
            yield Progress(file=file.name, done_bytes=done, total_bytes=total)

    def make_main(self) -> None:
        """At one stroke, since a daemon may be reading the reference."""
        (self._storage / "refs").mkdir(exist_ok=True)
        draft = self._storage / f"main.{os.urandom(4).hex()}.tmp"
        draft.write_text(self._commit)
        draft.replace(self._storage / "refs" / "main")

    def _fetch(self, name: str) -> Path:
        return Path(_hub.hf_hub_download(self._repository, name, revision=self._commit))

    def _describe(self, names: Sequence[str]) -> list[RemoteFile]:
        return [RemoteFile.describe(self._repository, name, self._commit) for name in names]

    def _lacks(self, what: str) -> CheckpointError:
        return quants.refusal(self._repository, self._names, what)


def _gguf_config(parts: Sequence[RemoteFile]) -> Json:
    from ...models.checkpoint.gguf.header import read_header
    from ...models.checkpoint.gguf.view import read_config

    return read_config(read_header(parts))

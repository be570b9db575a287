"""Fetching a model into the Hugging Face cache.

huggingface_hub starts a file afresh in each process. So weights are fetched here, resumably, to
where that library keeps their contents, and it then finds them there and links them in.
"""

import fcntl
import hashlib
import re
from collections.abc import Generator, Iterator
from contextlib import contextmanager
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, BinaryIO, TypedDict

import huggingface_hub
from huggingface_hub import constants, errors, utils

from ...models.checkpoint.folder import CheckpointError, read_json
from ...models.families import module_for

_hub: Any = huggingface_hub  # Its download functions are only partly typed.
_utils: Any = utils
STORAGE_PREFIX = "models--"
_INDEX = "model.safetensors.index.json"
_SMALL_FILES = (
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "chat_template.json",
    "additional_chat_templates/*.jinja",
    _INDEX,
)
_CHUNK_BYTES = 2**20
_ATTEMPTS = 5  # In a row that bring nothing.


class Progress(TypedDict):
    file: str
    done_bytes: int  # Of all the weights.
    total_bytes: int


def storage(repository: str) -> Path:
    return Path(constants.HF_HUB_CACHE) / (STORAGE_PREFIX + repository.replace("/", "--"))


def fetch_config(repository: str) -> Path:
    """A folder that holds the repository's config.json."""
    with _explained():
        return Path(_hub.hf_hub_download(repository, "config.json")).parent


def pull(repository: str) -> Generator[Progress]:
    """Downloads as it is iterated. A revision that is cached serves until the new one is whole."""
    with _explained():
        info = _hub.model_info(repository)
        names: list[str] = [sibling.rfilename for sibling in info.siblings or ()]

        def fetch(name: str) -> Path:
            return Path(_hub.hf_hub_download(repository, name, revision=info.sha))

        # The config first: an unsupported model should not cost gigabytes to discover.
        folder = fetch("config.json").parent
        module_for(read_json(folder / "config.json"))
        if "tokenizer.json" not in names:
            raise CheckpointError("its repository has no tokenizer.json")
        for name in names:  # Before the weights, whose presence makes a model count as whole.
            if any(fnmatchcase(name, pattern) for pattern in _SMALL_FILES):
                fetch(name)
        urls = {
            name: _hub.hf_hub_url(repository, name, revision=info.sha)
            for name in _weight_names(folder, names)
        }
        files = {
            name: _hub.get_hf_file_metadata(url, timeout=constants.HF_HUB_ETAG_TIMEOUT)
            for name, url in urls.items()
        }
        done, total = 0, sum(file.size for file in files.values())
        for name, file in files.items():
            if not (folder / name).exists():
                blob = storage(repository) / "blobs" / Path(file.etag).name
                for size in _fetch_blob(urls[name], blob, file.size):
                    yield Progress(file=name, done_bytes=done + size, total_bytes=total)
                fetch(name)
            done += file.size
            yield Progress(file=name, done_bytes=done, total_bytes=total)
        reference = storage(repository) / "refs" / "main"
        reference.parent.mkdir(exist_ok=True)
        reference.write_text(info.sha)


def _weight_names(folder: Path, names: list[str]) -> list[str]:
    """As the loader chooses them. Repositories often hold the same weights in other forms too."""
    if "model.safetensors" in names:
        return ["model.safetensors"]
    shards = read_json(folder / _INDEX, required=False).get("weight_map", {}).values()
    wanted = set(shards) or {name for name in names if fnmatchcase(name, "model*.safetensors")}
    found = [name for name in names if name in wanted and re.fullmatch(r"[^/]+\.safetensors", name)]
    if not found or len(found) < len(wanted):
        raise CheckpointError("its repository lacks safetensors weights; no other format is read")
    return found


def _fetch_blob(url: str, blob: Path, size: int) -> Iterator[int]:
    """Yields how many bytes there are so far."""
    partial = blob.with_name(f"{blob.name}.incomplete")
    if blob.exists():
        return
    with partial.open("ab+") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        if blob.exists():  # Another pull finished it meanwhile.
            return
        failures = 0
        while (start := file.seek(0, 2)) < size:
            try:
                yield from _append(url, file, start)
                if file.tell() == start:
                    raise CheckpointError("the download failed: the server sent nothing")
            except Exception:  # The client's transports share no base class.
                failures = 0 if file.tell() > start else failures + 1
                if failures == _ATTEMPTS:
                    raise
        file.seek(0)
        is_sha256 = len(blob.name) == 64  # Large files are named so.
        if start > size or (
            is_sha256 and hashlib.file_digest(file, "sha256").hexdigest() != blob.name
        ):
            partial.unlink()
            raise CheckpointError("a file arrived damaged and was discarded; try again")
        partial.rename(blob)


def _append(url: str, file: BinaryIO, start: int) -> Iterator[int]:
    headers = _utils.build_hf_headers() | {"Accept-Encoding": "identity"}
    if start:
        headers["Range"] = f"bytes={start}-"
    with _hub.get_session().stream(
        "GET",
        url,
        headers=headers,
        follow_redirects=True,
        timeout=constants.HF_HUB_DOWNLOAD_TIMEOUT,
    ) as response:
        _utils.hf_raise_for_status(response)
        # A server that ignores the range sends again what we have.
        surplus = 0 if response.status_code == 206 else start
        reported = start
        for chunk in response.iter_bytes():
            file.write(chunk[surplus:])
            surplus = max(0, surplus - len(chunk))
            if file.tell() - reported >= _CHUNK_BYTES:
                yield (reported := file.tell())


@contextmanager
def _explained() -> Generator[None]:
    _utils.disable_progress_bars()
    try:
        yield
        return
    except CheckpointError:
        raise
    except errors.GatedRepoError:
        reason = "it is gated; accept its licence on Hugging Face and run `hf auth login`"
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        reason = "there is no such folder, and no such model on Hugging Face"
    except (errors.LocalEntryNotFoundError, errors.OfflineModeIsEnabled):
        reason = "it is not downloaded in full, and Hugging Face cannot be reached"
    except errors.EntryNotFoundError:
        reason = "its repository has no config.json"
    except Exception as error:  # The client's transports share no base class.
        said = str(error).strip().partition("\n")[0] or type(error).__name__
        reason = f"the download from {constants.ENDPOINT} failed ({said}); trying again resumes it"
    raise CheckpointError(reason)

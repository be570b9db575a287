"""Bytes from the hub: resumed, tried again as huggingface_hub would, and with errors in words."""

import fcntl
import hashlib
import io
import re
import shutil
import time
from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, Literal, TypeVar

import huggingface_hub
from huggingface_hub import constants, errors, utils

from ...models.checkpoint.folder import CheckpointError
from ..sizes import format_size

T = TypeVar("T")
_hub: Any = huggingface_hub  # Its download functions are only partly typed.
_utils: Any = utils
_CHUNK_BYTES = 2**20
_RANGE_BYTES = 2**33  # huggingface_hub holds that no one response may pass 50 GB.
_PAUSES = (1, 2, 4, 8, 8)  # Seconds, between attempts in a row that bring nothing.
_LONGEST_PAUSE = 300
_PASSING_STATUSES = (408, 429, 500, 502, 503, 504)
# By name, since huggingface_hub's versions use different HTTP libraries.
_PASSING_ERRORS = {"TimeoutException", "NetworkError", "RemoteProtocolError"}


@dataclass(frozen=True)
class RemoteFile:
    name: str
    url: str
    size: int
    etag: str

    @classmethod
    def describe(cls, repository: str, name: str, commit: str) -> "RemoteFile":
        url = _hub.hf_hub_url(repository, name, revision=commit)
        found = retried(
            lambda: _hub.get_hf_file_metadata(url, timeout=constants.HF_HUB_ETAG_TIMEOUT)
        )
        if found.size is None or not (found.etag or "").replace("-", "").isalnum():
            raise CheckpointError(f"{constants.ENDPOINT} gave no size or no ETag for {name}")
        return cls(name, url, found.size, found.etag)

    def open(self, _: Literal["rb"], /) -> IO[bytes]:
        """Only what is read is fetched."""
        return io.BufferedReader(_Ranges(self), _CHUNK_BYTES)

    def chunks(self, start: int, end: int) -> Iterator[bytes]:
        patience = _Patience()
        while (before := start) < end:
            try:
                for chunk in self._request(start, min(end, start + _RANGE_BYTES)):
                    start += len(chunk)
                    yield chunk
                if start == before:
                    raise CheckpointError("the download failed: the server sent nothing")
            except Exception as error:
                if start == before:
                    patience.wait_or_raise(error)
            if start > before:
                patience = _Patience()

    def download(self, blob: Path) -> Iterator[int]:
        """Yields how many bytes there are so far."""
        partial = _partial(blob)
        if blob.exists():
            return
        with partial.open("ab+") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            if blob.exists():  # Another pull finished it meanwhile.
                return
            reported = file.seek(0, 2)
            for chunk in self.chunks(reported, self.size):
                file.write(chunk)
                if file.tell() - reported >= _CHUNK_BYTES:
                    yield (reported := file.tell())
            is_too_long, is_sha256 = file.tell() > self.size, len(self.etag) == 64
            file.seek(0)
            if is_too_long or (
                is_sha256 and hashlib.file_digest(file, "sha256").hexdigest() != self.etag
            ):
                partial.unlink(missing_ok=True)
                raise CheckpointError("a file arrived damaged and was discarded; try again")
            partial.rename(blob)

    def _request(self, start: int, end: int) -> Iterator[bytes]:
        own = {"Accept-Encoding": "identity", "Range": f"bytes={start}-{end - 1}"}
        with _hub.get_session().stream(
            "GET",
            self.url,
            headers=_utils.build_hf_headers() | own,
            follow_redirects=True,
            timeout=constants.HF_HUB_DOWNLOAD_TIMEOUT,
        ) as response:
            _utils.hf_raise_for_status(response)
            at = start if response.status_code == 206 else 0  # A server may ignore the range.
            for chunk in response.iter_bytes():
                yield chunk[max(0, start - at) : end - at]
                if (at := at + len(chunk)) > end:
                    return


def check_room(blobs: dict[Path, int], folder: Path) -> None:
    """`blobs` has each file's size when it is whole."""
    needed = sum(
        size - (_partial(blob).stat().st_size if _partial(blob).exists() else 0)
        for blob, size in blobs.items()
        if not blob.exists()
    )
    if needed > (free := shutil.disk_usage(folder).free):
        raise CheckpointError(
            f"it needs {format_size(needed)} more in {constants.HF_HUB_CACHE}, "
            f"where {format_size(free)} is free"
        )


def retried(call: Callable[[], T]) -> T:
    patience = _Patience()
    while True:
        try:
            return call()
        except Exception as error:
            patience.wait_or_raise(error)


@contextmanager
def explained() -> Generator[None]:
    _utils.disable_progress_bars()
    try:
        yield
    except CheckpointError:
        raise
    except Exception as error:  # The client's transports share no base class.
        raise CheckpointError(_reason(error)) from None


class _Patience:
    def __init__(self) -> None:
        self._pauses = iter(_PAUSES)

    def wait_or_raise(self, error: Exception) -> None:
        will_pass = _is_network_error(error) or _status(error) in _PASSING_STATUSES
        pause = next(self._pauses, None)
        if not will_pass or pause is None or (asked := _pause_asked(error)) > _LONGEST_PAUSE:
            raise error
        time.sleep(max(pause, asked))


class _Ranges(io.RawIOBase):
    def __init__(self, file: RemoteFile) -> None:
        self._file, self._at = file, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        self._at = (0, self._at, self._file.size)[whence] + offset
        return self._at

    def readinto(self, buffer: Any) -> int:
        end = min(self._at + len(buffer), self._file.size)
        with explained():
            data = b"".join(self._file.chunks(self._at, end))
        buffer[: len(data)] = data
        self._at += len(data)
        return len(data)


def _partial(blob: Path) -> Path:
    return blob.with_name(f"{blob.name}.incomplete")


def _is_network_error(error: BaseException) -> bool:
    return any(kind.__name__ in _PASSING_ERRORS for kind in type(error).__mro__)


def _status(error: BaseException) -> int | None:
    return error.response.status_code if isinstance(error, errors.HfHubHTTPError) else None


def _pause_asked(error: Exception) -> int:
    """Seconds, from `Retry-After: 7` or the hub's own `RateLimit: "api";r=0;t=7`."""
    if not isinstance(error, errors.HfHubHTTPError):
        return 0
    headers = error.response.headers
    limit = re.search(r"r=0; *t=([0-9]+)", headers.get("RateLimit", ""))
    seconds = limit[1] if limit else headers.get("Retry-After", "")
    return int(seconds) if seconds.isdecimal() else 0


def _reason(error: BaseException) -> str:
    if isinstance(error, errors.LocalEntryNotFoundError):  # It stands in for whatever went wrong.
        error = error.__cause__ or error
    said, status = " ".join(str(error).split()[:40]) or type(error).__name__, _status(error)
    if isinstance(error, errors.OfflineModeIsEnabled):
        return "it is not downloaded in full, and HF_HUB_OFFLINE is set"
    if isinstance(error, errors.GatedRepoError):
        return "it is gated; accept its licence on Hugging Face and run `hf auth login`"
    if isinstance(error, errors.RepositoryNotFoundError | errors.HFValidationError):
        return (
            "there is no such folder, and no such model on Hugging Face "
            "(a private one needs `hf auth login`)"
        )
    if isinstance(error, errors.DisabledRepoError):
        return "its repository has been disabled"
    if status in (401, 403):
        return f"{constants.ENDPOINT} refused access ({status}); check HF_TOKEN or `hf auth login`"
    if status == 429:
        return f"{constants.ENDPOINT} is limiting requests; trying again later resumes the download"
    if isinstance(error, OSError) and error.strerror:
        return f"cannot write to {constants.HF_HUB_CACHE}: {error.strerror}"
    if _is_network_error(error) or status in _PASSING_STATUSES:
        said = f"status {status}" if status else said
        return f"the download from {constants.ENDPOINT} failed ({said}); trying again resumes it"
    return f"the download from {constants.ENDPOINT} failed ({said})"

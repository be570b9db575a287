"""Finds a LoRA adapter by its path or its Hugging Face id, and takes a copy of it."""

import os
import re
import tempfile
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from hashlib import sha256
from pathlib import Path
from typing import IO, Any

import huggingface_hub

from ...models.checkpoint.adapter import (
    CONFIG_FILE,
    WEIGHT_FILES,
    LoraModule,
    check_base,
    read_modules,
)
from ...models.config import CheckpointError, read_json
from ..config.addresses import model_id
from ..config.paths import find_paths
from .errors import as_checkpoint_errors, with_retries

_hub: Any = huggingface_hub  # Its download functions are only partly typed.
_BLOCK_BYTES = 2**20


@dataclass(frozen=True)
class AdapterCopy:
    """Training may rewrite the original, and a worker's successor needs the very same weights."""

    key: str  # The hash of its weights and their scales.
    modules: list[LoraModule]
    file: IO[bytes]  # Closing it deletes it.


def locate(source: str) -> Path:
    """Its file of weights, after downloading it if need be."""
    path = find_paths().config.parent / os.path.expanduser(source)  # noqa: PTH111
    if not path.exists():
        if not re.fullmatch(r"\w[\w.-]*/[\w.-]+", repository := model_id(source)):
            raise CheckpointError(f"{path} does not exist")
        try:
            path = _snapshot(repository)
        except CheckpointError as error:
            raise CheckpointError(
                f"{path} does not exist, so {source} was taken for a Hugging Face id: {error}"
            ) from None
    if path.suffix == ".gguf":
        raise CheckpointError("it is a GGUF file; name the adapter as PEFT or mlx-lm saved it")
    if path.is_file() and path.suffix == ".safetensors":  # As mlx-lm's numbered checkpoints.
        return path
    folder = path.parent if path.is_file() else path
    if file := _first_file(folder / name for name in WEIGHT_FILES):
        return file
    advice = "; save it as safetensors" if (folder / "adapter_model.bin").exists() else ""
    raise CheckpointError(f"{folder} has neither {' nor '.join(WEIGHT_FILES)}{advice}")


def stamp(file: Path) -> object:
    """It changes with the weights or their config."""
    found = (each.stat() for each in (file, file.with_name(CONFIG_FILE)) if each.exists())
    return file, [(each.st_ino, each.st_size, each.st_ctime_ns) for each in found]


def take_copy(file: Path, model: str) -> AdapterCopy:
    config = read_json(file.with_name(CONFIG_FILE))
    read_modules(config, file)  # So that nothing is copied in vain.
    check_base(config, model)
    (folder := find_paths().adapters).mkdir(parents=True, exist_ok=True)
    copy, digest = tempfile.NamedTemporaryFile(dir=folder), sha256()  # noqa: SIM115
    with file.open("rb") as original:
        while block := original.read(_BLOCK_BYTES):
            digest.update(block)
            copy.write(block)
    copy.flush()
    modules = read_modules(config, Path(copy.name))
    digest.update(repr([each.scale for each in modules]).encode())
    return AdapterCopy(digest.hexdigest(), modules, copy)


def _snapshot(repository: str) -> Path:
    _hub.utils.disable_progress_bars()
    download = partial(
        _hub.snapshot_download, repository, allow_patterns=[CONFIG_FILE, *WEIGHT_FILES]
    )
    with as_checkpoint_errors():
        with suppress(FileNotFoundError):
            folder = Path(download(local_files_only=True))
            if (folder / CONFIG_FILE).exists() and _first_file(folder / n for n in WEIGHT_FILES):
                return folder
        return Path(with_retries(download))


def _first_file(paths: Iterable[Path]) -> Path | None:
    return next(filter(Path.is_file, paths), None)

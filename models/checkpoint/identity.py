"""What cached pages were computed by. Every page's name starts from it.

Hashing all of the weights would double a load. A file stands for itself by its change time, which
no program can set, and by samples of its bytes, for file systems that keep no such time.
"""

import os
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from hashlib import sha256
from importlib import metadata
from pathlib import Path

from ...cache import layout as layout_module
from ...cache.layout import Layout
from .folder import GGUF_LINK

_SAMPLES, _SAMPLE_BYTES = 64, 4096


def identity(checkpoints: Sequence[Path], layout: Layout) -> str:
    """Changes with a config, a weight file, the shape or type of a page, or the code."""
    return sha256(repr((stamp(checkpoints), layout.groups, _code())).encode()).hexdigest()


def stamp(checkpoints: Sequence[Path]) -> str:
    """Changes with the files of these folders. One that is missing counts as such."""
    digest = sha256()
    for path in (path for checkpoint in checkpoints for path in _files_of(checkpoint)):
        with suppress(OSError), path.open("rb", buffering=0) as file:
            status = os.fstat(file.fileno())
            facts = (str(path.resolve()), status.st_size, status.st_mtime_ns, status.st_ctime_ns)
            digest.update(repr(facts).encode())
            for start in range(0, status.st_size, max(_SAMPLE_BYTES, status.st_size // _SAMPLES)):
                digest.update(os.pread(file.fileno(), _SAMPLE_BYTES, start))
    return digest.hexdigest()


def _files_of(checkpoint: Path) -> list[Path]:
    patterns = ("config.json", "*.safetensors", "*.safetensors.index.json", GGUF_LINK.format("*"))
    return sorted(file for pattern in patterns for file in checkpoint.glob(pattern))


@cache
def _code() -> str:
    """The source itself, so that no change in numerics depends on somebody raising a version."""
    digest = sha256(metadata.version("mlx").encode())
    for package in (Path(__file__).parents[1], Path(layout_module.__file__).parent):
        for file in sorted([*package.rglob("*.py"), *package.rglob("*.h")]):
            digest.update(file.read_bytes())
    return digest.hexdigest()

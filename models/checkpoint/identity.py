"""What cached pages were computed by. Every page's name starts from it."""

from collections.abc import Sequence
from hashlib import sha256
from pathlib import Path

from ...cache.layout import Layout
from .folder import weight_files


def identity(folders: Sequence[Path], layout: Layout) -> str:
    """Changes whenever a config, a weight file or the shape or type of a page does."""
    digest = sha256(repr(layout.groups).encode())
    for folder in folders:
        digest.update((folder / "config.json").read_bytes())
        for file in weight_files(folder):
            status = file.stat()
            digest.update(repr((str(file.resolve()), status.st_size, status.st_mtime_ns)).encode())
    return digest.hexdigest()

"""What the disk tier needs of the device."""

from collections.abc import Sequence
from typing import Protocol

from .format import PageBytes


class Storage(Protocol):
    """A copy first applies the cache's pending resizes, and waits for the step under way."""

    def apply_resizes(self) -> None: ...

    def room(self, group: int, count: int) -> PageBytes:
        """Memory for this many pages, of the kind that is quickest to copy in."""
        ...

    def copy_out(self, group: int, pages: Sequence[int]) -> PageBytes: ...

    def copy_in(self, group: int, pages: Sequence[int], contents: PageBytes) -> None: ...

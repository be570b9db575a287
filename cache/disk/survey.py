"""What memory and the disk hold of a chain, taken together."""

from collections.abc import Iterator
from typing import NamedTuple

from ..chain import TokenChain
from ..index import PrefixCache
from ..pages import Shelf
from .store import Store


class Page(NamedTuple):
    group: int
    name: bytes


class Hit(NamedTuple):
    tokens: int
    pages: list[Page]


class Survey:
    def __init__(self, cache: PrefixCache, store: Store) -> None:
        self._layout, self._store, self._shelves = cache.layout, store, cache.pages.shelves
        self.histories = [shelf for shelf in self._shelves if shelf.group.keeps_history]
        self.checkpointed = [shelf for shelf in self._shelves if not shelf.group.keeps_history]

    def is_in_memory(self, page: Page) -> bool:
        return page.name in self._shelves[page.group].page_named

    def reach(self, chain: TokenChain, limit: int, known: int = 0) -> int:
        """The deepest boundary in `known` to `limit` for the groups that keep history."""
        for shelf in self.histories:
            size = shelf.group.page_tokens
            end = known + size
            while end <= limit and self._exists(shelf, chain.digest(end)):
                end += size
            limit = min(limit, end - size)
        return max(known, self._layout.boundary_before(limit))

    def checkpoints(self, chain: TokenChain, start: int, end: int) -> Iterator[int]:
        """The boundaries after `start`, up to `end`, where the other groups can resume."""
        alignment = self._layout.alignment
        # For each of them: the next place to look at, and the last place that had no page.
        places = [shelf.group.pages_to_resume(start).start for shelf in self.checkpointed]
        gaps = [place - 1 for place in places]
        for boundary in range(start + alignment, end + 1, alignment):
            if not self._exists(self.checkpointed[0], chain.digest(boundary)):
                continue  # As nearly all do.
            is_whole = True
            for n, shelf in enumerate(self.checkpointed):
                needed, size = shelf.group.pages_to_resume(boundary), shelf.group.page_tokens
                for place in range(max(places[n], needed.start), needed.stop):
                    if not self._exists(shelf, chain.digest((place + 1) * size)):
                        gaps[n] = place
                places[n] = needed.stop
                is_whole &= gaps[n] < needed.start
            if is_whole:
                yield boundary

    def deepest_hit(self, chain: TokenChain, limit: int) -> Hit:
        """Its pages are in the order of their tokens.

        History goes on past the last checkpoint. It shows the scheduler where two prompts part,
        which is where it then makes a new one.
        """
        reach = self.reach(chain, limit)
        hit = max(self.checkpoints(chain, 0, reach), default=0) if self.checkpointed else reach
        ends = sorted(
            ((place + 1) * shelf.group.page_tokens, shelf.number)
            for shelf in self._shelves
            for place in shelf.group.pages_to_resume(reach if shelf.group.keeps_history else hit)
        )
        return Hit(hit, [Page(number, chain.digest(end)) for end, number in ends])

    def _exists(self, shelf: Shelf, name: bytes) -> bool:
        return name in shelf.page_named or self._store.has(shelf.number, name)

"""Async tests on a clock that skips every wait."""

from functools import wraps

import trio
from trio.testing import MockClock


def given_in_trio(make):
    """A decorator. The test gets `make(nursery)`, whose tasks end when it does."""

    def decorate(test):
        async def main():
            async with trio.open_nursery() as nursery:
                await test(make(nursery))
                nursery.cancel_scope.cancel()

        run = wraps(test)(lambda: trio.run(main, clock=MockClock(autojump_threshold=0)))
        del run.__wrapped__  # Or pytest would look for a fixture.
        return run

    return decorate

import pytest

from support.daemons import INSTALLED, environment, serving, short_home


@pytest.fixture(scope="session")
def shared_daemon(tiny, faults):
    with serving(tiny, "--kv-cache", "64MiB", command=[INSTALLED], env=faults) as daemon:
        yield daemon


@pytest.fixture
def treadled(shared_daemon):
    """A daemon that goes back to its first settings after the test."""
    yield shared_daemon
    for switch in ("slow", "hold-loading", "fail-loading"):
        (shared_daemon.home / switch).unlink(missing_ok=True)
    shared_daemon.configure("")


@pytest.fixture
def home():
    with short_home() as home:
        yield home


@pytest.fixture
def env(home):
    """For commands with no daemon, and no sight of the machine's own services."""
    own = {name: value for name, value in environment(home).items() if "XDG_" not in name}
    return own | {"HOME": str(home), "PATH": str(home / "bin")}

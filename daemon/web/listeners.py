"""Binding sockets, and serving an application on them."""

import errno
import fcntl
import logging
import os
import socket
import stat
import sys
from collections.abc import Awaitable, Callable, Generator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, cast

import hypercorn
import trio
from hypercorn.app_wrappers import ASGIWrapper
from hypercorn.protocol.h11 import H11Protocol
from hypercorn.trio.tcp_server import TCPServer
from hypercorn.typing import ConnectionState
from quart_trio import QuartTrio

from .. import limits
from ..errors import UserError
from .capacity import Capacity
from .collector import collector
from .connections import Connection, Connections
from .threads import favour_the_loop

_BACKLOG = 1024
_LONGEST_SOCKET_PATH = 103  # On macOS; Linux allows four more.
_GRACE_SECONDS = 1.0


def listen_on_port(host: str, port: int) -> socket.socket:
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        if sys.platform == "darwin" and port:
            _refuse_an_overlap(family, host, port)
        return socket.create_server((host, port), family=family, backlog=_BACKLOG)
    except (OSError, TypeError) as error:
        taken = isinstance(error, OSError) and error.errno == errno.EADDRINUSE
        reason = "the port is in use; choose another with --port" if taken else error
        raise UserError(f"cannot listen on {host}:{port}: {reason}") from None


def _refuse_an_overlap(family: socket.AddressFamily, host: str, port: int) -> None:
    """With SO_REUSEADDR, macOS lets one program have a port on every address and another on one.

    The second then gets clients that were meant for the first. Only an exact match is refused.
    """
    every, loopback = ("::", "::1") if family == socket.AF_INET6 else ("0.0.0.0", "127.0.0.1")
    with socket.socket(family) as probe:
        probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        if family == socket.AF_INET6:
            probe.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 1)
        try:
            probe.bind((loopback if host in (every, "") else every, port))
        except OSError as error:
            if error.errno == errno.EADDRINUSE:
                raise


@contextmanager
def listen_on_path(path: Path) -> Generator[socket.socket]:
    """A socket that only this user can reach. The lock tells a live one from a stale one."""
    if len(os.fsencode(path)) > _LONGEST_SOCKET_PATH:
        raise UserError(f"{path} is too long for a socket; set TREADLE_HOME to a shorter path")
    try:
        _make_private(path.parent)
        lock = path.with_suffix(".lock").open("w")
    except OSError as error:
        raise UserError(f"cannot write to {path.parent}: {error.strerror}") from None
    with lock, socket.socket(socket.AF_UNIX) as listener:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise UserError(
                f"another treadle is running with {path}; stop it, or set TREADLE_HOME"
            ) from None
        path.unlink(missing_ok=True)
        listener.bind(str(path))
        try:
            path.chmod(0o600)  # Before listening, so nobody can have connected.
            listener.listen(_BACKLOG)
            yield listener
        finally:
            path.unlink(missing_ok=True)


def _make_private(folder: Path) -> None:
    """A folder with other uses, such as /tmp or a home, keeps its mode."""
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    status = folder.stat()
    is_shared = status.st_mode & stat.S_ISVTX or folder == Path.home()
    if status.st_uid == os.geteuid() and not is_shared:
        folder.chmod(0o700)


def _decline_http2() -> None:
    """In hypercorn's, one early refusal or the thousandth request ends all a connection's streams.

    Some clients offer to upgrade unasked, and hypercorn has no setting with which to say no.
    """

    async def stay_with_http1(*_: object) -> None:
        pass

    cast(Any, H11Protocol)._check_protocol = stay_with_http1


async def serve_on(
    listener: socket.socket, app: QuartTrio, until: Callable[[], Awaitable[None]]
) -> None:
    """Hypercorn speaks HTTP on each connection. Its own accepting has no limit, so that is ours."""
    favour_the_loop()
    collector.overlook_imports()
    _decline_http2()
    config = hypercorn.Config()
    config.keep_alive_timeout = limits.IDLE_SECONDS
    config.h11_max_incomplete_size = 2 * limits.HEADER_BYTES  # Below that, we name the limit.
    config.include_server_header = False
    config.errorlog = logging.getLogger("hypercorn")

    async def speak_http(connection: Connection) -> None:
        stream, context = cast(Any, connection), connection.context
        await TCPServer(ASGIWrapper(app), config, context, ConnectionState({}), stream).run()

    connections = Connections(Capacity(for_control=listener.family == socket.AF_UNIX), speak_http)
    async with trio.open_nursery() as attending:
        with trio.socket.from_stdlib_socket(listener.dup()) as own:
            async with trio.open_nursery() as accepting:
                accepting.start_soon(connections.accept, trio.SocketListener(own), attending)
                await until()
                accepting.cancel_scope.cancel()
        await connections.close(_GRACE_SECONDS)
        attending.cancel_scope.cancel()

"""Streamed POSTs on bare h11, which adds little to the times that are being measured."""

import json
import os
import ssl
from collections.abc import AsyncGenerator
from contextlib import asynccontextmanager, suppress
from functools import cache
from urllib.parse import urlsplit

import h11
import trio

from ..errors import UserError

_LONGEST_ERROR = 300
_tls_context = cache(ssl.create_default_context)


class ServerError(UserError):
    """The server refused a request, failed in it, or could not be reached."""

    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status


class Response:
    def __init__(self, socket: trio.abc.Stream, http: h11.Connection) -> None:
        self._socket, self._http = socket, http
        self._is_over = False

    async def status(self) -> int:
        while not isinstance(event := self._http.next_event(), h11.Response):
            if event is h11.NEED_DATA:
                if not (data := await self._socket.receive_some()):
                    raise ServerError("the server hung up without an answer")
                self._http.receive_data(bytes(data))
        return event.status_code

    async def read(self) -> bytes:
        """As much of the body as has come, which is nothing only at its end."""
        parts: list[bytes] = []
        while not self._is_over:
            event = self._http.next_event()
            if isinstance(event, h11.Data):
                parts.append(event.data)
            elif event is not h11.NEED_DATA:
                self._is_over = True
            elif parts:
                break
            else:
                self._http.receive_data(bytes(await self._socket.receive_some()))
        return b"".join(parts)


class Endpoint:
    """`url` may end in /v1 or not."""

    def __init__(self, url: str, api_key: str | None = None) -> None:
        try:
            parts = urlsplit(url if "://" in url else f"http://{url}")
            self._is_secure = parts.scheme == "https"
            self._host, self._port = parts.hostname or "", parts.port or self._usual_port
            if parts.scheme not in ("http", "https") or not self._host:
                raise ValueError("it needs http or https, and a host")
            if "@" in parts.netloc or parts.query:
                raise ValueError("it can hold no password and no query; use --api-key")
            if not all("!" <= each <= "~" for each in url):
                raise ValueError("it can hold only ASCII, without spaces")
        except ValueError as error:
            raise UserError(f"the URL is not like http://127.0.0.1:8440: {error}") from None
        self._root = parts.path.rstrip("/").removesuffix("/v1")
        self.url = f"{parts.scheme}://{parts.netloc}{self._root}"
        self._headers = [("Host", parts.netloc), ("Content-Type", "application/json")]
        if api_key:
            if not all("!" <= each <= "~" for each in api_key):
                raise UserError("the API key can hold only ASCII, without spaces")
            self._headers.append(("Authorization", f"Bearer {api_key}"))

    @property
    def _usual_port(self) -> int:
        return 443 if self._is_secure else 80

    @asynccontextmanager
    async def connection(self) -> AsyncGenerator[trio.abc.Stream]:
        """Leaving the block hangs up, which is how a server learns that a request is cancelled."""
        try:
            socket: trio.abc.Stream = await trio.open_tcp_stream(self._host, self._port)
        except (OSError, UnicodeError) as error:
            raise ServerError(f"cannot reach {self.url}: {_cause(error)}") from None
        try:
            if self._is_secure:
                socket = trio.SSLStream(
                    socket, _tls_context(), server_hostname=self._host, https_compatible=True
                )
                await socket.do_handshake()
            yield socket
        except (trio.BrokenResourceError, h11.RemoteProtocolError) as error:
            raise ServerError(f"the connection broke: {_cause(error)}") from None
        finally:
            await trio.aclose_forcefully(socket)

    async def post(self, socket: trio.abc.Stream, path: str, body: bytes) -> Response:
        """Raises unless the answer is a 200."""
        http = h11.Connection(h11.CLIENT)
        headers = [*self._headers, ("Content-Length", str(len(body)))]
        head = http.send(h11.Request(method="POST", target=self._root + path, headers=headers))
        with suppress(trio.BrokenResourceError):  # A refusal may come before the body is read.
            await socket.send_all(head + body)
        response = Response(socket, http)
        if (status := await response.status()) != 200:
            answer = b""
            while len(answer) < 2**16 and (data := await response.read()):
                answer += data
            raise ServerError(f"the server answered {status}: {error_text(answer)}", status)
        return response


def error_text(answer: bytes) -> str:
    """The message of an error in any of the usual shapes, on one line."""
    text = answer.decode(errors="replace")
    with suppress(ValueError, TypeError, LookupError, RecursionError):
        error = json.loads(text)["error"]
        text = error if isinstance(error, str) else str(error["message"])
    return " ".join(text.split())[:_LONGEST_ERROR]


def first_of(error: BaseException) -> BaseException:
    """Out of the groups that nurseries put around it."""
    inner: tuple[BaseException, ...] = getattr(error, "exceptions", ())
    return first_of(inner[0]) if inner else error


def _cause(error: BaseException) -> str:
    if error.__cause__:
        return _cause(first_of(error.__cause__))
    if isinstance(error, ConnectionError) and error.errno:
        return os.strerror(error.errno)
    return str(error)

"""Servers on loopback, and streams whose every chunk is timed."""

import http.client
import json
import os
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Generator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

_START_SECONDS = 300


@dataclass
class Stream:
    sent: float = 0.0
    arrivals: list[float] = field(default_factory=list)  # One for each chunk with a choice.
    completion_tokens: int = 0


@dataclass(frozen=True)
class Server:
    port: int
    home: Path

    def run(self, path: str, bodies: list[dict], streams: list[Stream]) -> None:
        with ThreadPoolExecutor(len(bodies)) as threads:
            list(threads.map(lambda *each: self._stream(path, *each), bodies, streams))

    def status(self) -> dict:
        connection = http.client.HTTPConnection("localhost")
        connection.sock = socket.socket(socket.AF_UNIX)
        connection.sock.connect(str(self.home / "control.sock"))
        connection.request("GET", "/status")
        return json.load(connection.getresponse())["models"][0]

    def is_healthy(self) -> bool:
        with suppress(ConnectionError):
            connection = http.client.HTTPConnection("127.0.0.1", self.port)
            connection.request("GET", "/health")
            return connection.getresponse().status == 200
        return False

    def _stream(self, path: str, body: dict, stream: Stream) -> None:
        body = body | {"stream": True, "stream_options": {"include_usage": True}}
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=_START_SECONDS)
        stream.sent = time.perf_counter()
        connection.request("POST", path, json.dumps(body), {"Content-Type": "application/json"})
        response = connection.getresponse()
        if response.status != 200:
            raise RuntimeError(response.read().decode())
        for line in response:
            if line.startswith(b"data: {"):
                chunk = json.loads(line[6:])
                if chunk["choices"]:
                    stream.arrivals.append(time.perf_counter())
                if chunk.get("usage"):
                    stream.completion_tokens = chunk["usage"]["completion_tokens"]


@contextmanager
def serving(*command: str) -> Generator[Server]:
    """Run `command --port N` until the block ends."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    with tempfile.TemporaryDirectory() as home, tempfile.TemporaryFile("w+") as log:
        server = Server(port, Path(home))
        environment = os.environ | {"TREADLE_HOME": home}
        process = subprocess.Popen(
            [*command, "--port", str(port)], env=environment, stdout=log, stderr=log
        )
        try:
            deadline = time.monotonic() + _START_SECONDS
            while not server.is_healthy():
                if process.poll() is not None or time.monotonic() > deadline:
                    raise RuntimeError(f"{command} did not start")
                time.sleep(0.2)
            yield server
        except Exception:
            log.seek(0)
            print(log.read()[-4000:], file=sys.stderr)
            raise
        finally:
            process.terminate()
            process.wait()


def treadle(model: str | Path, *flags: str):
    return serving(sys.executable, "-m", "treadle.daemon", "serve", str(model), *flags)

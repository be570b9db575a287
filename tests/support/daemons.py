"""The real command, in a process of its own, on a loopback port."""

import json
import os
import re
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

import httpx
import openai

COMMAND = [sys.executable, "-m", "treadle.daemon"]


def eventually(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.02)
    return result


def environment(home):
    own = {name: value for name, value in os.environ.items() if not name.startswith("TREADLE_")}
    return own | {"TREADLE_HOME": str(home)}


@contextmanager
def short_home():
    """pytest's own folders can be too long for a socket's path."""
    with tempfile.TemporaryDirectory(dir="/tmp") as home:
        yield Path(home)


class Daemon:
    def __init__(self, process, home, model):
        self.process, self.home, self.model = process, home, model
        self.url = eventually(self._announced_url)
        self.http = httpx.Client(base_url=self.url, timeout=120, trust_env=False)
        self.client = openai.OpenAI(base_url=f"{self.url}/v1", api_key="none", max_retries=0)
        transport = httpx.HTTPTransport(uds=str(home / "control.sock"))
        self.control = httpx.Client(base_url="http://treadle", transport=transport, timeout=120)

    @property
    def output(self):
        return (self.home / "output").read_text()

    def status(self):
        return self.control.get("/status").json()["models"][0]

    def chat(self, text="Name a fruit.", **fields):
        fields = {"messages": [{"role": "user", "content": text}], "max_tokens": 12} | fields
        return self.client.chat.completions.create(model=self.model, **fields)

    def complete(self, prompt, **fields):
        return self.client.completions.create(model=self.model, prompt=prompt, **fields)

    def send_raw(self, path, body, receive_buffer=None):
        """A socket that has sent the request and read nothing."""
        connection = socket.socket()
        if receive_buffer:
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, receive_buffer)
        connection.settimeout(120)
        connection.connect(("127.0.0.1", httpx.URL(self.url).port))
        data = json.dumps(body).encode()
        head = f"POST {path} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(data)}\r\n\r\n"
        connection.sendall(head.encode() + data)
        return connection

    def _announced_url(self):
        assert self.process.poll() is None, self.output
        found = re.search(r"serving at (\S+)\. ", self.output)
        return found and found[1]


@contextmanager
def serving(model, *flags, command=COMMAND):
    with short_home() as home, (home / "output").open("w") as output:
        process = subprocess.Popen(
            [*command, "serve", str(model), "--port", "0", *map(str, flags)],
            env=environment(home),
            cwd="/",
            stdout=output,
            stderr=output,
        )
        try:
            yield Daemon(process, home, str(model))
        finally:
            process.terminate()
            try:
                process.wait(30)
            finally:
                process.kill()

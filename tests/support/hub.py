"""A Hugging Face hub on loopback, which serves folders as repositories."""

import hashlib
import json
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


def commit_of(repository):
    return hashlib.sha1(repository.encode()).hexdigest()


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub = self.server
        found = re.match(r"/(?:api/models/)?([^/]+/[^/?]+)(?:/resolve/[^/]+/([^?]+))?", self.path)
        repository, name = found.groups() if found else (None, None)
        if repository not in hub.repositories:
            return self.answer(404, b"", {"X-Error-Code": "RepoNotFound"})
        folder = hub.repositories[repository]
        commit = commit_of(repository)
        if not name:
            siblings = [{"rfilename": file.name} for file in sorted(folder.iterdir())]
            info = {"id": repository, "sha": commit, "siblings": siblings}
            return self.answer(200, json.dumps(info).encode(), {})
        if not (folder / name).exists():
            return self.answer(404, b"", {"X-Error-Code": "EntryNotFound"})
        data = (folder / name).read_bytes()
        headers = {"X-Repo-Commit": commit, "ETag": f'"{hashlib.sha256(data).hexdigest()}"'}
        is_weights = name.endswith(".safetensors")
        if is_weights and "?" not in self.path:  # Large files come from another host.
            linked = {"X-Linked-ETag": headers.pop("ETag"), "X-Linked-Size": len(data)}
            elsewhere = f"http://localhost:{hub.server_port}{self.path}?stored"
            return self.answer(302, b"", headers | linked | {"Location": elsewhere})
        if self.command == "HEAD":
            return self.answer(200, data, headers)
        start = int(re.sub(r"\D", "", self.headers["Range"] or "0"))
        hub.downloads.append((name, start))
        if is_weights and hub.corrupts:
            data = data[:-1] + bytes([data[-1] ^ 1])
        end = hub.breaks_at if is_weights else None
        return self.answer(206 if start else 200, data[start:], headers, end and end - start)

    def do_HEAD(self):
        self.do_GET()

    def answer(self, status, body, headers, sent=None):
        self.send_response(status)
        for header in (headers | {"Content-Length": len(body)}).items():
            self.send_header(*header)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body[:sent])

    def log_message(self, *_):
        self.server.requests += 1


@contextmanager
def mock_hub(repositories):
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as hub:
        hub.repositories, hub.downloads, hub.requests = repositories, [], 0
        hub.breaks_at, hub.corrupts = None, False
        hub.env = {
            "HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}",
            "HF_HUB_OFFLINE": "0",
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": "1",
            "no_proxy": "127.0.0.1,localhost",
        }
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        yield hub
        hub.shutdown()

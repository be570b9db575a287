"""What the daemon and its workers hold when they are at rest."""

import json
import os
import signal
from pathlib import Path

import psutil

from support.daemons import Daemon, eventually

Census = dict[str, dict[str, int]]  # By process, then by resource.
# Allocators keep some of what they are given back, and MLX may put an array in a larger buffer that
# it has spare. Whatever is counted must be back exactly.
SLACK = {"resident bytes": 16 * 2**20, "array bytes": 64 * 2**10}


def take_census(daemon: Daemon) -> Census:
    def models() -> list[dict]:
        return daemon.control.get("/status").json()["models"]

    for name in daemon.control.get("/config").json()["settings"]["models"]:
        # A reply shows that its worker is not unloaded, frozen or dead.
        body = {"model": name, "prompt": "north", "max_tokens": 1}
        daemon.control.post("/v1/completions", json=body).raise_for_status()
    eventually(lambda: not any(model["running"] or model["waiting"] for model in models()))
    daemon.control.post("/cache/clear").raise_for_status()
    census = {}
    for model in models():
        pages = {key: model[key] for key in ("pages_in_use", "kv_bytes_allocated")}
        census[Path(model["id"]).name] = pages | _holdings(daemon, model["worker_pid"])
    process = psutil.Process(daemon.process.pid)
    eventually(lambda: all(each.status == "LISTEN" for each in process.net_connections("tcp")))
    return census | {"daemon": _holdings(daemon, process.pid)}


def growth(warm: Census, last: Census) -> list[str]:
    return [
        f"{process}: {resource} grew from {before:,} to {last[process][resource]:,}"
        for process, holdings in warm.items()
        for resource, before in holdings.items()
        if last[process][resource] > before + SLACK.get(resource, 0)
    ]


def _holdings(daemon: Daemon, pid: int) -> dict[str, int]:
    process, answer = psutil.Process(pid), daemon.home / f"census-{pid}.json"
    outside = {"descriptors": process.num_fds(), "resident bytes": process.memory_info().rss}
    answer.unlink(missing_ok=True)
    os.kill(pid, signal.SIGUSR2)
    eventually(answer.exists)
    return outside | json.loads(answer.read_text())

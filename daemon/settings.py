"""What the daemon can be told, and where its files go."""

import os
from pathlib import Path

import platformdirs
from msgspec import Struct


class Settings(Struct, frozen=True, kw_only=True):
    models: list[str]
    host: str = "127.0.0.1"
    port: int = 8440
    kv_cache: int | None = None
    kernels: bool = True
    heartbeat_seconds: float = 10.0


def control_socket_path() -> Path:
    home = os.environ.get("TREADLE_HOME")
    folder = Path(home).expanduser() if home else platformdirs.user_state_path("treadle")
    return folder.absolute() / "control.sock"

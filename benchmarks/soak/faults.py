"""What is done to the daemon while it serves. Each fault returns whether it found its mark."""

import os
import random
import signal
from collections import Counter
from contextlib import suppress
from itertools import cycle

import trio

from support.daemons import Daemon

FULL_DISK_SECONDS = 2


class Faults:
    def __init__(self, daemon: Daemon, chance: random.Random) -> None:
        self._daemon, self._chance = daemon, chance
        self._config = (daemon.home / "config.toml").read_text()
        self._victims = cycle(daemon.control.get("/config").json()["settings"]["models"])
        self.struck: Counter[str] = Counter()
        self.fatal = (self.kill_worker, self.freeze_worker, self.unload)
        self.mild = (self.reload_config, self.fill_disk, self.damage_files)

    async def repeat(self, faults: tuple, every: float, until: float) -> None:
        for fault in cycle(faults):
            await trio.sleep_until(
                min(until, trio.current_time() + self._chance.uniform(0, 2 * every))
            )
            if trio.current_time() >= until:
                return
            self.struck[fault.__name__] += await trio.to_thread.run_sync(fault)

    def kill_worker(self) -> bool:
        return self._signal(signal.SIGKILL)

    def freeze_worker(self) -> bool:
        return self._signal(signal.SIGSTOP)

    def unload(self) -> bool:
        body = {"model": next(self._victims)}
        return self._daemon.control.post("/models/unload", json=body).is_success

    def reload_config(self) -> bool:
        """A broken one, which must change nothing, and then a changed one."""
        daemon = self._daemon
        (daemon.home / "config.toml").write_text("port = [")
        assert daemon.control.post("/config/reload").status_code == 400
        daemon.configure(f"heartbeat_seconds = {self._chance.uniform(0.5, 2)}\n{self._config}")
        return True

    def fill_disk(self) -> bool:
        switch = self._daemon.home / "full"
        switch.touch()
        trio.from_thread.run(trio.sleep, FULL_DISK_SECONDS)
        switch.unlink()
        return True

    def damage_files(self) -> bool:
        """Flip a bit of, cut short or delete a third of the files on disk."""
        damaged = 0
        for file in list((self._daemon.home / "cache").rglob("*.safetensors")):
            if self._chance.random() < 1 / 3:
                with suppress(FileNotFoundError), file.open("r+b") as stream:
                    place = self._chance.randrange(max(1, os.fstat(stream.fileno()).st_size))
                    stream.seek(place)
                    match self._chance.choice(["flip", "flip", "cut", "delete"]):
                        case "flip":
                            flipped = bytes(byte ^ 0x40 for byte in stream.read(1))
                            os.pwrite(stream.fileno(), flipped, place)
                        case "cut":
                            stream.truncate()
                        case _:
                            file.unlink()
                    damaged += 1
        return damaged > 0

    def _signal(self, number: int) -> bool:
        name = next(self._victims)
        models = self._daemon.control.get("/status").json()["models"]
        pid = next((model["worker_pid"] for model in models if model["id"] == name), None)
        if pid:
            with suppress(ProcessLookupError):
                os.kill(pid, number)
        return bool(pid)

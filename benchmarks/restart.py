"""The first token of a long prompt: cold, and after a restart, with its pages on disk.

    python benchmarks/restart.py [MODEL | SHAPE] [--tokens 2048] [--runs 3] [--folder DIR]

Each figure is the median over `--runs` prompts of random tokens, after a cold one that warms up.
The daemon is restarted twice: once with the files in the system's own cache, and, on Linux, once
with them dropped from it. The disk's own rate is that of plain reads of the same files, in the
same condition, on as many threads as treadle uses. treadle's rate also covers the checksums, the
growth of the pools and the copy into them.
"""

import argparse
import json
import os
import random
import statistics
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from clients import CHECKPOINTS, Server, Stream, treadle
from machine import in_subprocess
from shapes import SHAPES, write_checkpoint

from treadle.cache.disk.store import READERS

_QUIET_SECONDS = 1.0


def first_token(server: Server, run: int, tokens: int) -> Stream:
    prompt = random.Random(run).choices(range(10, 1000), k=tokens)
    body = {"prompt": prompt, "max_tokens": 1, "temperature": 0, "return_token_ids": True}
    server.run("/v1/completions", [body], [stream := Stream()])
    written = None  # Writes would compete with the next prompt.
    while written != (written := server.status()["disk_written_bytes"]):
        time.sleep(_QUIET_SECONDS)
    return stream


def drop_from_system_cache(files: list[Path]) -> None:
    for path in files:
        with path.open("rb") as file:
            os.fsync(file)
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def plain_rate(files: list[Path]) -> float:
    def read(share: list[Path]) -> None:
        buffer = bytearray(4 * 2**20)
        for path in share:
            with path.open("rb", buffering=0) as file:
                while file.readinto(buffer):
                    pass

    began = time.perf_counter()
    with ThreadPoolExecutor(READERS) as threads:
        list(threads.map(read, [files[n::READERS] for n in range(READERS)]))
    return sum(path.stat().st_size for path in files) / (time.perf_counter() - began)


def restore_rates(log: str) -> list[float]:
    lines = (line for line in log.splitlines() if '"disk cache hit"' in line)
    return [hit["bytes"] / hit["seconds"] for hit in map(json.loads, lines)]


def figures(streams: list[Stream]) -> dict:
    seconds = [round(stream.first_token_seconds, 3) for stream in streams]
    return {
        "first_token_seconds": statistics.median(seconds),
        "runs": seconds,
        "cached_tokens": min(stream.cached_tokens for stream in streams),
    }


def measure(model: str | Path, home: Path, tokens: int, runs: range, flags: list[str]) -> None:
    env = {"TREADLE_HOME": str(home), "TREADLE_DISK_FREE_FLOOR": "1GiB"}
    with treadle(model, *flags, env=env) as server:
        first_token(server, -1 - len(runs), tokens)
        cold = [first_token(server, run, tokens) for run in runs]
    print(json.dumps({"case": "cold", **figures(cold)}))
    files = list(home.glob("cache/pages/*/*.safetensors"))
    cases = {"restart, files in the system's cache": lambda _: None}
    if hasattr(os, "posix_fadvise"):
        cases["restart, files on the disk alone"] = drop_from_system_cache
    for case, prepare in cases.items():
        prepare(files)
        disk_rate = plain_rate(files)
        with treadle(model, *flags, env=env) as server:
            prepare(files)
            restored = [first_token(server, run, tokens) for run in runs]
            log = server.log
        if "disk slower than computing" in log:
            print(json.dumps({"case": case, "computed_instead": True, **figures(restored)}))
            continue
        if len(rates := restore_rates(log)) != len(runs):
            raise RuntimeError("not every prompt came from the disk; is there room on it?")
        ours = figures(restored)
        more = {
            "sooner": round(figures(cold)["first_token_seconds"] / ours["first_token_seconds"], 1),
            "same_tokens": [each.text for each in restored] == [each.text for each in cold],
            "pinned_copies_failed": "disk cache copies slowly" in log,
            "restore_gb_per_second": round(statistics.median(rates) / 1e9, 2),
            "disk_gb_per_second": round(disk_rate / 1e9, 2),
        }
        print(json.dumps({"case": case, **ours, **more}))


def main() -> None:
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--tokens", type=int, default=2048)
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--kv-bits", default="16")
    parser.add_argument("--folder", type=Path, default=CHECKPOINTS)
    options = parser.parse_args()
    model = options.model
    if model in SHAPES:
        in_subprocess(write_checkpoint, options.model, model := options.folder / model)
    options.folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=options.folder) as home:
        flags = ["--kv-bits", options.kv_bits]
        measure(model, Path(home), options.tokens, range(options.runs), flags)


if __name__ == "__main__":
    main()

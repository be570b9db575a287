"""What a daemon costs once it has answered a chat and has nothing more to do."""

import argparse
import json
import subprocess
import sys
import time
from pathlib import Path

import psutil
from clients import Stream, treadle
from huggingface_hub import snapshot_download

_SETTLING_SECONDS = 5
# What loading and using a tokenizer adds to a process that has the library already.
_TOKENIZER_BYTES = """
import sys, psutil, tokenizers
before = psutil.Process().memory_info().rss
tokenizer = tokenizers.Tokenizer.from_file(sys.argv[1])
tokenizer.encode("Name a fruit.")
print(psutil.Process().memory_info().rss - before)
"""


def cpu_seconds(processes: list[psutil.Process]) -> list[float]:
    return [sum(process.cpu_times()[:2]) for process in processes]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--seconds", type=float, default=90)
    options = parser.parse_args()
    with treadle(options.model) as server:
        chat = {"messages": [{"role": "user", "content": "Name a fruit."}], "max_tokens": 8}
        server.run("/v1/chat/completions", [chat], [Stream()])
        time.sleep(_SETTLING_SECONDS)
        daemon = psutil.Process(server.process.pid)
        processes = [daemon, *daemon.children(recursive=True)]
        before = cpu_seconds(processes)
        time.sleep(options.seconds)
        used = [end - start for start, end in zip(before, cpu_seconds(processes), strict=True)]
        resident = daemon.memory_info().rss
    folder = options.model
    if not Path(folder).is_dir():
        folder = snapshot_download(folder, allow_patterns="tokenizer.json", local_files_only=True)
    command = [sys.executable, "-c", _TOKENIZER_BYTES, Path(folder, "tokenizer.json")]
    tokenizer = int(subprocess.check_output(command))
    figures = {
        "daemon_percent_of_a_core": 100 * used[0] / options.seconds,
        "worker_percent_of_a_core": 100 * sum(used[1:]) / options.seconds,
        "daemon_resident_mb": resident / 1e6,
        "tokenizer_mb": tokenizer / 1e6,
        "daemon_beside_tokenizer_mb": (resident - tokenizer) / 1e6,
    }
    print(json.dumps({name: round(value, 2) for name, value in figures.items()}))


if __name__ == "__main__":
    main()

"""Input past each limit, given to the real daemon or command under a cap on memory. For Linux.

    python benchmarks/refusals [WORD ...]

It runs the cases that have any of the words in their names, or else all. It exits with 1 unless
each is refused with its cause, within 5 s of CPU time, and the daemon then still serves.
"""

import argparse
import sys
from itertools import chain
from pathlib import Path

_ROOT = Path(__file__).parents[2]
sys.path += [str(_ROOT / each) for each in ("benchmarks", "benchmarks/scaling", "tests")]

from case import capped_daemon  # noqa: E402
from files import file_cases  # noqa: E402
from measure import Row, measured  # noqa: E402
from wire import request_cases  # noqa: E402

_MOST_CPU_SECONDS = 5.0


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*", metavar="WORD")
    words, failures = parser.parse_args().words or [""], list[str]()
    print("| Input | CPU, ms | Memory, MiB |\n|---|---|---|")
    with capped_daemon() as daemon:
        cases = chain(request_cases(daemon), file_cases(daemon))
        if not (chosen := [each for each in cases if any(word in each[0] for word in words)]):
            parser.error("no case has any of these words in its name")
        for name, prepare, cause in chosen:
            give = prepare()
            with measured(Row(name, 1)) as row:
                said = give()
            print(f"| {name} | {row.cpu_seconds * 1000:,.0f} | {row.peak_bytes / 2**20:,.0f} |")
            if cause not in said or "Traceback" in said:
                failures.append(f"{name}: expected {cause!r}, and got {said[-300:]!r}")
            elif row.cpu_seconds > _MOST_CPU_SECONDS:
                failures.append(f"{name}: took too long")
        daemon.chat(max_tokens=1)
        failures += ["the daemon logged a traceback"] * ("Traceback" in daemon.output)
    sys.exit("\n".join(failures) or 0)


main()

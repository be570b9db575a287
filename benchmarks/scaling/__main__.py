"""How time and memory grow from a usual size to ten times that.

    python benchmarks/scaling [PART ...] [--scale 1]

Each row gives CPU time and the growth of peak memory at both sizes. It exits with 1 if a time grows
much faster than its size. `models` and `turns` need what `make test-page` does.
"""

import argparse
import sys
from importlib import import_module
from pathlib import Path

_ROOT = Path(__file__).parents[2]
sys.path += [str(_ROOT / "benchmarks"), str(_ROOT / "tests")]  # The tiny models are the tests'.

from measure import Row  # noqa: E402

# Each part's module, and its larger size.
PARTS = {
    "conversation": ("texts", 1_000_000),
    "argument": ("texts", 100_000),
    "queue": ("scheduling", 1000),
    "pages": ("scheduling", 100_000),
    "images": ("pictures", 200),
    "index": ("index", 20_000),
    "responses": ("stored", 2000),
    "chain": ("stored", 500),
    "adapters": ("adapters", 30),
    "models": ("listings", 200),
    "turns": ("pages", 1000),
}
_TOLERANCE = 1.5  # For noise, and for the processor's caches.


def line(usual: Row, large: Row) -> str:
    def both(field: str, unit: float, form: str) -> str:
        values = (getattr(row, field) for row in (usual, large))
        return ", ".join(format(each / unit, form) for each in values if each is not None)

    cells = (
        usual.work,
        both("size", 1, ",.0f"),
        both("cpu_seconds", 1e-3, ",.0f"),
        both("peak_bytes", 2**20, ",.0f"),
        both("longest_pause", 1e-3, ",.0f"),
    )
    return f"| {' | '.join(cells)} |"


def grows_too_fast(usual: Row, large: Row) -> bool:
    expected = max(usual.cpu_seconds, usual.resolution) * large.size / usual.size
    return large.cpu_seconds > _TOLERANCE * expected


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=", ".join(PARTS))
    parser.add_argument("--scale", type=float, default=1.0, help="multiplies every size")
    options = parser.parse_args()
    if unknown := set(options.parts) - PARTS.keys():
        parser.error(f"there is no part {min(unknown)}")
    print("| Work | Sizes | CPU, ms | Memory, MiB | Longest pause, ms |\n|---|---|---|---|---|")
    failures = list[str]()
    for name in options.parts or PARTS:
        module, size = PARTS[name]
        part = getattr(import_module(module), name)
        usual, large = (list(part(int(size * options.scale) // share)) for share in (10, 1))
        for rows in zip(usual, large, strict=True):
            print(line(*rows), flush=True)
            failures += [rows[0].work] * grows_too_fast(*rows)
    sys.exit(f"These grow faster than their size: {'; '.join(failures)}" if failures else 0)


main()

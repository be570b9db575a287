"""What pyproject.toml requires, and the tests that use each of the product's dependencies.

For `make test-lowest`, the argument `pins` prints the lower bounds, and `tests` those tests.
"""

import sys
import tomllib
from pathlib import Path

from packaging.requirements import Requirement

ROOT = Path(__file__).parents[2]
PYPROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())
_PROJECT = PYPROJECT["project"]
BUILD = [*map(Requirement, PYPROJECT["build-system"]["requires"])]
PRODUCT = [*map(Requirement, _PROJECT["dependencies"])]
_EXTRAS = _PROJECT["optional-dependencies"]
EXTRAS = [Requirement(each) for extra in _EXTRAS.values() for each in extra]
DEV = [*map(Requirement, _EXTRAS["dev"])]

_COMMANDS = "daemon/cli/test_commands.py"
_SERVER = _COMMANDS, "daemon/http/test_access.py", "daemon/http/test_any_head.py"
_LINK = ("daemon/cluster/test_link.py",)
_IMAGES = ("daemon/images/test_files.py",)
TESTS_OF = {
    "cryptography": _LINK,
    "gguf": ("models/checkpoint/test_gguf.py", "daemon/hub/test_gguf_models.py"),
    "httpx2": ("daemon/images/test_fetching.py", "daemon/bench/test_against_daemon.py"),
    "huggingface-hub": ("daemon/hub/test_pull.py", "daemon/hub/test_download.py"),
    "hypercorn": _SERVER,
    "jinja2": ("daemon/text/test_template.py",),
    "llguidance": ("scheduler/test_grammars.py", "daemon/text/tools/test_schema_keywords.py"),
    "markdown-it-py": ("daemon/cli/test_markdown.py",),
    "mlx": (_COMMANDS, "models/checkpoint/test_gguf.py"),
    "msgspec": ("daemon/http/test_threaded_decoding.py", "daemon/config/test_config.py"),
    "numpy": (_COMMANDS, "models/checkpoint/test_gguf.py", *_IMAGES),
    "pillow": _IMAGES,
    "pillow-heif": _IMAGES,
    "platformdirs": ("daemon/config/test_paths.py",),
    "prometheus-client": ("daemon/test_logs.py",),
    "prompt-toolkit": ("daemon/cli/test_conversation.py",),
    "psutil": ("daemon/cluster/test_note.py", "daemon/cluster/test_serving.py"),
    "quart": _SERVER,
    "quart-trio": _SERVER,
    "regex": ("models/checkpoint/test_patterns.py",),
    "rich": (_COMMANDS, "daemon/cli/test_markdown.py", "daemon/hub/test_progress.py"),
    "safetensors": ("daemon/config/test_released.py", "cache/test_disk_format.py"),
    "spake2": _LINK,
    "structlog": ("daemon/test_logs.py",),
    "threadpoolctl": ("models/backends/test_blas_threads.py",),
    "tokenizers": ("daemon/text/test_tokenizer.py", "daemon/text/test_detokenizer.py"),
    "tomlkit": ("daemon/config/test_config.py", "daemon/control/test_pins_and_aliases.py"),
    "trio": (*_SERVER, *_LINK),
    "typer": (_COMMANDS, "daemon/cli/test_everyday.py"),
    "werkzeug": (
        "daemon/http/test_base_url.py",
        "daemon/ui/test_files.py",
        "daemon/ui/test_login.py",
        *_SERVER,
    ),
    "zlib-ng": ("cache/test_disk_format.py",),
}
TESTS = sorted({f"tests/{file}" for files in TESTS_OF.values() for file in files})


def bound(requirement, operator):
    return next((each.version for each in requirement.specifier if each.operator == operator), None)


if __name__ == "__main__":
    pins = [f"{each.name}=={bound(each, '>=')}" for each in BUILD + PRODUCT + DEV]
    print(*{"pins": pins, "tests": TESTS}[sys.argv[1]], sep="\n")

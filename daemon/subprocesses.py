"""Running our own modules as programs, which is how the daemon has MLX without importing it."""

import subprocess
import sys


class ModuleError(Exception):
    """Its message goes on from the name of what was run."""


def module_command(module: str, *arguments: str) -> list[str]:
    """-P keeps the working directory, which may hold anything, off the import path."""
    return [sys.executable, "-P", "-m", f"treadle.{module}", *arguments]


def output_of(module: str, *arguments: str, seconds: float) -> bytes:
    command = module_command(module, *arguments)
    try:
        done = subprocess.run(command, capture_output=True, timeout=seconds, check=False)
    except subprocess.TimeoutExpired:
        raise ModuleError(f"did not end in {seconds:g} s") from None
    except OSError as error:
        raise ModuleError(f"could not be started: {error}") from None
    if done.returncode:
        said = done.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        raise ModuleError(f"ended with status {done.returncode}: {said}")
    return done.stdout

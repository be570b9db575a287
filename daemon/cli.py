"""The `treadle` command."""

import sys
from typing import Annotated

import typer

from .errors import UserError
from .settings import Settings
from .sizes import parse_size

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)


@app.callback()
def describe() -> None:
    """An inference daemon on MLX."""


@app.command()
def serve(
    models: Annotated[
        list[str], typer.Argument(metavar="MODEL...", help="Hugging Face ids or folders.")
    ],
    host: Annotated[str, typer.Option(envvar="TREADLE_HOST")] = "127.0.0.1",
    port: Annotated[int, typer.Option(envvar="TREADLE_PORT", min=0, max=65535)] = 8440,
    kv_cache: Annotated[
        str | None,
        typer.Option(
            envvar="TREADLE_KV_CACHE",
            metavar="SIZE",
            help="Each model's cache, such as 8GiB. Default: half of what the weights leave.",
        ),
    ] = None,
    kernels: Annotated[
        bool, typer.Option(envvar="TREADLE_KERNELS", help="Use the fused GPU kernels.")
    ] = True,
    heartbeat_seconds: Annotated[
        float, typer.Option(envvar="TREADLE_HEARTBEAT_SECONDS", min=0.01, help="For idle streams.")
    ] = 10.0,
) -> None:
    """Serve models over HTTP until interrupted."""
    from .lifecycle import run_daemon

    try:
        budget = None if kv_cache is None else parse_size(kv_cache)
    except ValueError as error:
        raise UserError(f"--kv-cache: {error}") from None
    run_daemon(
        Settings(
            models=models,
            host=host,
            port=port,
            kv_cache=budget,
            kernels=kernels,
            heartbeat_seconds=heartbeat_seconds,
        )
    )


def main() -> None:
    try:
        app(prog_name="treadle")
    except UserError as error:
        sys.exit(f"treadle: {error}")

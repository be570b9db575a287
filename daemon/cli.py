"""The `treadle` command."""

import sys

import typer

from ..launchd.job import ServiceError
from .commands import (
    bench,
    cache,
    chat,
    config,
    convert,
    doctor,
    logs,
    models,
    requests,
    serve,
    service,
    status,
)
from .errors import UserError

app = typer.Typer(
    help="An inference daemon on MLX.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
)
for command in (serve.serve, status.status, status.top, logs.logs, chat.chat, doctor.doctor):
    app.command()(command)
for command in (convert.convert, bench.bench):
    app.command()(command)
for group in (models.app, requests.app, cache.app, config.app, service.app):
    app.add_typer(group)


def main() -> None:
    try:
        app(prog_name="treadle")
    except (UserError, ServiceError) as error:
        sys.exit(f"treadle: {error}")

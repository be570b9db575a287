"""`treadle cache`."""

from typing import Annotated

import typer

from ..control import client
from .options import AsJson, anchored
from .output import share, show, size, table

app = typer.Typer(name="cache", help="Show or clear the prefix cache.")
_SIZES = {
    "in use": "kv_bytes_in_use",
    "cached": "kv_bytes_cached",
    "allocated": "kv_bytes_allocated",
    "limit": "kv_budget",
}


@app.callback(invoke_without_command=True)
def default(context: typer.Context, as_json: AsJson = False) -> None:
    if context.invoked_subcommand is None:
        describe(as_json)


@app.command("show")
def describe(as_json: AsJson = False) -> None:
    """Show each model's cache, and the share of prompt tokens that it has supplied."""
    answer = client.get("/cache")
    rows = (
        (
            model["id"],
            *(size(model[key]) for key in _SIZES.values()),
            share(model["cached_tokens"], model["prompt_tokens"]),
        )
        for model in answer["models"]
    )
    show(answer, as_json, table(["model", *_SIZES, "hits"], rows, if_empty="No model is loaded."))


@app.command()
def clear(
    model: Annotated[str | None, typer.Argument(help="Default: every model.")] = None,
    as_json: AsJson = False,
) -> None:
    """Forget what no running request holds."""
    answer = client.call("POST", "/cache/clear", {"model": model and anchored(model)})
    show(answer, as_json, f"Cleared: {', '.join(answer['cleared']) or 'nothing'}.")

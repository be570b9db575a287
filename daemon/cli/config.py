"""`treadle config`."""

import json

import typer

from ..config.paths import find_paths
from . import client, offline
from .client import Json
from .options import AsJson, default_of
from .output import show

app = typer.Typer(name="config", help="Show, edit, check or reload the settings.")


@app.command("show")
@default_of(app)
def describe(as_json: AsJson = False) -> None:
    """Show the settings that the daemon is using, or with none, that it would use."""
    answer = offline.ask("GET /config", None, lambda manager: manager.config())
    lines = [f"{key}: {json.dumps(value)}" for key, value in answer["settings"].items()]
    show(answer, as_json, "\n".join([f"# {answer['path']}", *lines]))


@app.command()
def check(as_json: AsJson = False) -> None:
    """Check config.toml and the environment. This needs no daemon."""
    from ..config.load import Config

    path = Config(find_paths().config).path
    state = "is valid" if path.exists() else "does not exist, so the defaults apply"
    show({"path": str(path), "exists": path.exists()}, as_json, f"{path} {state}.")


@app.command()
def reload(as_json: AsJson = False) -> None:
    """Read config.toml again. If it is bad, nothing changes."""
    answer = client.call("POST", "/config/reload")
    show(answer, as_json, _reload_text(answer))


@app.command()
def edit(as_json: AsJson = False) -> None:
    """Open config.toml in $VISUAL or $EDITOR. It is checked first, and then saved and applied."""
    from .config_edit import edit_config

    answer = edit_config(path := find_paths().config)
    if answer is None:
        text = "Nothing changed. An editor with a window needs a flag to wait, as in `code --wait`."
    else:
        text = f"Saved {path}. {_reload_text(answer) if answer else ''}".rstrip()
    show({"path": str(path), "saved": answer is not None, **(answer or {})}, as_json, text)


def _reload_text(answer: Json) -> str:
    adapters = (f"the adapter of {name}" for name in answer.get("loaded_adapters", ()))
    text = f"Changed: {', '.join([*answer['changed'], *adapters]) or 'nothing'}."
    if answer["needs_restart"]:
        text += f" Restart the daemon to change: {', '.join(answer['needs_restart'])}."
    for name, reason in answer.get("refused_adapters", {}).items():
        text += f"\nThe adapter of {name} is refused: {reason}"
    return text

"""`treadle models`. Only loading and pinning need a daemon."""

import shlex
import sys
from collections.abc import Iterator
from operator import methodcaller
from typing import Annotated

import typer

from ..config.addresses import model_id
from ..errors import UserError
from . import client, offline
from .client import Json
from .options import AsJson, Model, Nodes, Split, complete_model, default_of, with_full_path
from .output import note, show, size, table
from .pull import download
from .status import layers

app = typer.Typer(name="models", help="Fetch, load and name models.")


@app.command("list")
@default_of(app)
def index(as_json: AsJson = False) -> None:
    """List the models that can be served without a download."""
    answer = offline.list_models()
    rows = (
        (
            model["id"],
            model["state"] + (", pinned" if model["pinned"] else ""),
            size(model["disk_bytes"]),
            ", ".join(model["aliases"]),
            model["base"],
        )
        for model in answer["models"]
    )
    advice = "There are no models here; fetch one with `treadle pull MODEL`."
    headings = ("model", "state", "size", "aliases", "preset of")
    show(answer, as_json, table(headings, rows, if_empty=advice))


@app.command()
def pull(
    model: Annotated[
        str,
        typer.Argument(
            metavar="MODEL",
            help="A Hugging Face id. ID:Q4_K_M is one of its GGUF files.",
            autocompletion=complete_model,
        ),
    ],
    as_json: AsJson = False,
) -> None:
    """Download a model, or update it. After an interruption, whole files are kept."""
    answer = download(_weights_of(model_id(model)))
    show(answer, as_json, f"{answer['id']} is in {answer['folder']}")
    if superseded := answer["superseded_bytes"]:
        hf = f"{shlex.quote(sys.executable)} -m huggingface_hub.cli.hf"  # `hf` is not on the path.
        advice = f"`{hf} cache ls --revisions` lists them, and its `cache rm REVISION` deletes one"
        note(f"its earlier revisions are kept, and take {size(superseded)}; {advice}")


@app.command()
def inspect(
    model: Model, nodes: Nodes = None, split: Split = None, as_json: AsJson = False
) -> None:
    """Say from its config alone whether a model can be served here, and what it would take."""
    name = with_full_path(model := model_id(model))
    if nodes or split:
        found = _inspect_on_nodes(name, {"nodes": nodes, "split": split})
    else:
        found = offline.ask("POST /models/inspect", {"model": name}, lambda m: m.inspect(name))
    lines = [f"{model} is not supported: {found['reason']}"]
    if found["supported"] and found.get("task", "generate") != "generate":
        lines = [f"{model} is supported.", *_pooler_lines(found)]
    elif found["supported"]:
        lines = [
            f"{model} is supported.",
            f"Draft:   {found['draft']}",
            f"Weights: {size(found['weight_bytes'])}",
            f"Cache:   {size(found['kv_bytes_per_token'])} a token",
            f"Budget:  {size(found['memory_bytes'])} of memory ({found['backend']})",
            _context_line(found),
        ]
        if lora := found.get("lora"):
            lines.append(f"Adapter: {lora}, which is checked when {found['id']} loads")
        if (sees := found.get("sees")) is not None:
            lines.append("Images:  " + ("yes" if sees else f"no: {found['image_problem']}"))
        if drafter := found.get("draft_to_pull"):
            lines.append(f"A drafter is published for it: treadle models pull {drafter}")
        if "ranks" in found:
            lines += _rank_lines(found)
    show(found, as_json, "\n".join(lines))


@app.command()
def load(model: Model, as_json: AsJson = False) -> None:
    """Load a model that is on this machine."""
    answer = client.call("POST", "/models/load", {"model": with_full_path(model)})
    show(answer, as_json, f"Loaded {answer['id']}, with {answer['context_limit']:,} of context.")


@app.command()
def unload(model: Model, as_json: AsJson = False) -> None:
    """Let a model's requests finish, then give its memory back."""
    name = with_full_path(model)
    answer = offline.ask("POST /models/unload", {"model": name}, lambda m: m.unload(name))
    show(
        answer,
        as_json,
        f"{answer['id']} {'is unloaded' if answer['was_loaded'] else 'was not loaded'}.",
    )


@app.command()
def pin(model: Model, as_json: AsJson = False) -> None:
    """Load a model, now and at every start, and never evict it."""
    answer = client.call("POST", "/models/pin", {"model": with_full_path(model)})
    show(answer, as_json, f"Pinned {answer['id']}.")


@app.command()
def unpin(model: Model, as_json: AsJson = False) -> None:
    """Let a model be evicted again."""
    name = with_full_path(model)
    body = {"model": name, "pinned": False}
    answer = offline.ask("POST /models/pin", body, lambda m: m.pin(None, name, pinned=False))
    show(answer, as_json, f"Unpinned {answer['id']}.")


@app.command()
def alias(
    name: Annotated[str, typer.Argument(metavar="ALIAS", help="A name, or a pattern: 'claude-*'.")],
    model: Annotated[
        str | None, typer.Argument(metavar="[MODEL]", autocompletion=complete_model)
    ] = None,
    remove: Annotated[bool, typer.Option("--remove", help="Remove the alias.")] = False,
    as_json: AsJson = False,
) -> None:
    """Give a model another name."""
    if remove == bool(model):
        raise UserError("give ALIAS MODEL, or ALIAS --remove")
    model = model and with_full_path(model)
    body = {"alias": name, "model": model}
    answer = offline.ask("POST /models/alias", body, lambda m: m.alias(name, model))
    show(answer, as_json, f"Removed {name}." if remove else f"{name} now means {answer['model']}.")


@app.command("rm")
def remove(
    models: Annotated[list[str], typer.Argument(metavar="MODEL...", autocompletion=complete_model)],
    as_json: AsJson = False,
) -> None:
    """Unload models, and delete them from the Hugging Face cache."""
    for name in models:
        answer = offline.ask("POST /models/rm", {"model": name}, methodcaller("remove", name))
        show(answer, as_json, f"Removed {answer['id']}, which frees {size(answer['freed_bytes'])}.")


def _weights_of(name: str) -> str:
    """An alias or a preset is pulled as its model is. An id stands for itself, whatever is set."""
    for row in () if "/" in name else offline.list_models()["models"]:
        if {name, name.removesuffix(":latest")} & {row["id"], *row["aliases"]}:
            return row["base"] or row["id"]
    return name


def _inspect_on_nodes(name: str, flags: Json) -> Json:
    from ..config.load import Config
    from ..config.paths import find_paths
    from ..inventory import inspect_model

    settings = Config(find_paths().config, {"models": [name], **flags}).settings
    return inspect_model(settings.models[0], settings)


def _rank_lines(found: Json) -> list[str]:
    rows = (
        (each["rank"], each["host"], layers(each), size(each["weight_bytes"]), size(each["budget"]))
        for each in found["ranks"]
    )
    verdict = f"It {'fits' if found['fits'] else 'does not fit'} with a {found['split']} split:"
    return ["", verdict, table(("rank", "host", "layers", "weights", "budget"), rows, if_empty="")]


def _pooler_lines(found: Json) -> Iterator[str]:
    if found["task"] == "score":
        yield "Task:    reranking"
    else:
        pooling = " and ".join(found["pooling"])
        yield f"Task:    embedding, {found['dimensions']:,} dimensions, {pooling} pooling"
        yield from (f"Prompt:  {name!r} is {text!r}" for name, text in found["prompts"].items())
    yield f"Weights: {size(found['weight_bytes'])}"
    yield f"Budget:  {size(found['memory_bytes'])} of memory ({found['backend']})"
    yield _context_line(found)


def _context_line(found: Json) -> str:
    fits = found["context_that_fits"]
    limit = found.get("context_limit", fits)
    lowered = f"{limit:,} tokens, as config.toml sets; " if limit < fits else ""
    return f"Context: {lowered}{fits:,} of its {found['max_positions']:,} tokens fit"

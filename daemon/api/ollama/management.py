"""POST /api/pull and DELETE /api/delete, which reach only the Hugging Face cache."""

from collections.abc import AsyncGenerator, Iterator
from hashlib import sha256

import structlog
from msgspec import Struct
from quart import Response

from ....models.config import Json
from ...config.addresses import model_id
from ...config.settings import Settings, is_path
from ...errors import RequestError
from ...generation.context import RequestContext
from ...http.app import json_response, refusal_for
from ...http.body import convert, read_body
from ...hub import ollama_names
from ...hub.names import Catalog
from ...inventory import pull_model
from ...manager import Manager
from ...threads import next_in_thread
from ..errors import ollama_error
from .formatter import JSON_LINES, line
from .params import model_name

_log = structlog.get_logger()


class _Pull(Struct):
    stream: bool = True


class ManagementRoutes:
    def __init__(self, manager: Manager, catalog: Catalog, settings: Settings) -> None:
        self._manager, self._catalog, self._settings = manager, catalog, settings

    async def pull(self, context: RequestContext) -> Response:
        body = await read_body(context)
        name, streams = model_name(body), convert(body.fields, _Pull).stream
        await self._require_permission("pull", name)
        # Apps pull a model before they use it, and may know it only by an alias.
        model = self._settings.base_of(await self._catalog.spelling(name))
        is_own = is_path(model) and model in self._catalog.named
        statuses = _statuses(iter([]) if is_own else _pull(_hub_id(model)))
        if streams:
            return Response(_lines(statuses, context), content_type=JSON_LINES)
        return json_response([each async for each in statuses][-1])

    async def delete(self, context: RequestContext) -> Response:
        name = model_name(await read_body(context))
        await self._require_permission("rm", name)
        await self._catalog.resolve(name)  # Any other path gets a 404 here, without being opened.
        await self._manager.remove(await self._catalog.spelling(name))
        return Response(b"")

    async def _require_permission(self, command: str, name: str) -> None:
        if not self._settings.remote_management:
            message = (
                "models cannot be pulled or deleted through the port; run "
                f"`treadle models {command}`, or set remote_management = true in config.toml"
            )
            if (
                command == "pull"
                and await self._catalog.spelling(name) in await self._catalog.names()
            ):
                message += f". {name} is already served here"
            elif command == "pull" and (advice := ollama_names.advice(name)):
                message += f". Here, {advice}"
            raise RequestError(message, status=403, code="remote_management_off")


def _hub_id(name: str) -> str:
    if is_path(name) or "/" not in model_id(name):
        advice = ollama_names.advice(name) or "name a model at Hugging Face, as OWNER/NAME"
        raise RequestError(f"cannot pull {name}: {advice}", param="model", status=404)
    return name


def _pull(name: str) -> Iterator[Json]:
    """All the weights count as one layer, so a client shows one bar."""
    digest = sha256(name.encode()).hexdigest()
    layer = {"status": f"pulling {digest[:12]}", "digest": f"sha256:{digest}"}
    for step in pull_model(name):
        if "total_bytes" in step:
            yield layer | {"total": step["total_bytes"], "completed": step["done_bytes"]}
        elif "id" in step:
            _log.info("model pulled", model=step["id"])


async def _statuses(steps: Iterator[Json]) -> AsyncGenerator[Json]:
    """A reader that leaves drops the download, which closes it and keeps what has arrived."""
    yield {"status": "pulling manifest"}
    while step := await next_in_thread(steps):
        yield step
    for status in ("verifying sha256 digest", "writing manifest", "success"):
        yield {"status": status}


async def _lines(statuses: AsyncGenerator[Json], context: RequestContext) -> AsyncGenerator[bytes]:
    try:
        async for status in statuses:
            yield line(status)
    except Exception as error:
        yield line(ollama_error(refusal_for(error, context)))

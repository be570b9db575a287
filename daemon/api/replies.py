"""Running a request for a reader, as one answer or as server-sent events."""

from collections.abc import AsyncGenerator
from typing import Protocol

import msgspec
import trio
from quart import Response

from ..errors import RequestError
from ..serving.generation import Delta, Generation, Request
from ..serving.model import LoadedModel
from ..web.app import json_response


class Dialogue(Protocol):
    """How one protocol words one request's reply."""

    def whole(self, generation: Generation, deltas: list[Delta]) -> object: ...

    def opening(self, generation: Generation) -> bytes: ...

    def progress(self, generation: Generation, deltas: list[Delta]) -> bytes: ...

    def heartbeat(self) -> bytes: ...

    def closing(self, generation: Generation) -> bytes: ...

    def failure(self, error: RequestError) -> bytes: ...


def event(data: object) -> bytes:
    return b"data: " + msgspec.json.encode(data) + b"\n\n"


async def whole_reply(model: LoadedModel, request: Request, dialogue: Dialogue) -> Response:
    deltas: list[Delta] = []
    with model.generate(request) as generation:
        while not generation.is_drained:
            deltas += await generation.take()
    return json_response(dialogue.whole(generation, deltas))


def streamed_reply(
    model: LoadedModel, request: Request, dialogue: Dialogue, heartbeat_seconds: float
) -> Response:
    async def events() -> AsyncGenerator[bytes]:
        # The work starts in here: if the reader has left by now, this never runs at all.
        try:
            with model.generate(request) as generation:
                yield dialogue.opening(generation) or dialogue.heartbeat()
                while not generation.is_drained:
                    data = b""
                    with trio.move_on_after(heartbeat_seconds):
                        while not data and not generation.is_drained:
                            data = dialogue.progress(generation, await generation.take())
                    yield data or dialogue.heartbeat()
        except RequestError as error:
            yield dialogue.failure(error)
        else:
            yield dialogue.closing(generation)

    headers = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
    return Response(events(), headers=headers, content_type="text/event-stream; charset=utf-8")

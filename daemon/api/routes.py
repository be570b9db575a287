"""The routes on the HTTP port."""

from quart import Response
from quart_trio import QuartTrio

from ...models.checkpoint.folder import Json
from ..serving.generation import Request
from ..serving.model import LoadedModel
from ..serving.registry import Registry
from ..settings import Settings
from ..web.app import json_response, new_app
from ..web.body import convert, read_fields
from .openai_chat import ChatDialogue, ChatOptions, chat_request
from .openai_completions import CompletionDialogue, CompletionOptions, completion_request
from .openai_options import refuse_unhonoured
from .openai_replies import error_body
from .replies import Dialogue, streamed_reply, whole_reply


class _Routes:
    def __init__(self, registry: Registry, settings: Settings) -> None:
        self._registry, self._settings = registry, settings

    async def health(self) -> Response:
        if trouble := self._registry.trouble:
            return json_response({"status": "unavailable", "reason": trouble}, 503)
        return json_response({"status": "ok"})

    async def models(self) -> Response:
        cards = [self._card(name) for name in self._registry.names]
        return json_response({"object": "list", "data": cards})

    async def model(self, name: str) -> Response:
        return json_response(self._card(self._registry.resolve(name)))

    async def chat(self) -> Response:
        fields = await read_fields()
        refuse_unhonoured(fields, "echo")
        options = convert(fields, ChatOptions)
        model = await self._registry.get(options.model)
        request = await chat_request(options, model)
        return await self._reply(model, request, ChatDialogue(model, options), options.stream)

    async def completions(self) -> Response:
        fields = await read_fields()
        refuse_unhonoured(fields, "top_logprobs")
        options = convert(fields, CompletionOptions)
        model = await self._registry.get(options.model)
        request = await completion_request(options, model)
        return await self._reply(model, request, CompletionDialogue(model, options), options.stream)

    async def _reply(
        self, model: LoadedModel, request: Request, dialogue: Dialogue, stream: bool
    ) -> Response:
        if stream:
            return streamed_reply(model, request, dialogue, self._settings.heartbeat_seconds)
        return await whole_reply(model, request, dialogue)

    def _card(self, name: str) -> Json:
        loaded = self._registry.loaded.get(name)
        return {
            "id": name,
            "object": "model",
            "created": self._registry.created,
            "owned_by": "treadle",
            "max_model_len": loaded and loaded.ready.context_limit,
        }


def api_app(registry: Registry, settings: Settings) -> QuartTrio:
    app, routes = new_app(error_body), _Routes(registry, settings)
    app.get("/health")(routes.health)
    app.get("/v1/models")(routes.models)
    app.get("/v1/models/<any_text:name>")(routes.model)
    app.post("/v1/chat/completions")(routes.chat)
    app.post("/v1/completions")(routes.completions)
    return app

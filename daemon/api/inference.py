"""The routes that run a model."""

from quart import Response
from quart_trio import QuartTrio

from ..serving.generation import Request
from ..serving.model import LoadedModel
from ..serving.registry import Registry
from ..settings import Settings
from ..web.body import convert, read_fields
from .openai_chat import ChatDialogue, ChatOptions, chat_request
from .openai_completions import CompletionDialogue, CompletionOptions, completion_request
from .openai_options import refuse_unhonoured
from .replies import Dialogue, streamed_reply, whole_reply


class _Routes:
    def __init__(self, registry: Registry, settings: Settings) -> None:
        self._registry, self._settings = registry, settings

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


def add_inference_routes(app: QuartTrio, registry: Registry, settings: Settings) -> None:
    routes = _Routes(registry, settings)
    app.post("/v1/chat/completions")(routes.chat)
    app.post("/v1/completions")(routes.completions)

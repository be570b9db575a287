"""The routes that run a model or its tokenizer."""

from quart import Response
from quart_trio import QuartTrio

from ..serving.generation import Request
from ..serving.model import LoadedModel
from ..serving.registry import Registry
from ..settings import Settings
from ..web.app import json_response
from ..web.body import convert, read_fields
from . import tokens
from .controls import Controls, chat_tokens, refuse_unhonoured
from .messages import request as messages
from .messages.dialogue import MessagesDialogue
from .openai.chat import ChatDialogue, ChatOptions, chat_request
from .openai.completions import CompletionDialogue, CompletionOptions, completion_request
from .openai.options import UNHONOURED_IN_CHATS, UNHONOURED_IN_COMPLETIONS
from .replies import Dialogue, streamed_reply, whole_reply
from .responses import request as responses
from .responses.dialogue import ResponsesDialogue


class _Routes:
    def __init__(self, registry: Registry, settings: Settings) -> None:
        self._registry, self._settings = registry, settings

    async def chat(self) -> Response:
        fields = await read_fields()
        refuse_unhonoured(fields, UNHONOURED_IN_CHATS)
        options = convert(fields, ChatOptions)
        model = await self._registry.get(options.model)
        request = await chat_request(options, model)
        return await self._reply(model, request, ChatDialogue(model, options), options)

    async def completions(self) -> Response:
        return await self._complete(CompletionDialogue)

    async def fim_completions(self) -> Response:
        """Mistral's route, which Continue uses: a completion, answered in a chat's shape."""
        return await self._complete(ChatDialogue)

    async def responses(self) -> Response:
        fields = await read_fields()
        responses.refuse_state(fields)
        refuse_unhonoured(fields, responses.UNHONOURED)
        options = convert(fields, responses.ResponsesOptions)
        chat, toolbox = options.chat()
        model = await self._registry.get(options.model)
        request = await options.chat_request(model, chat, "input", options.max_output_tokens)
        dialogue = ResponsesDialogue(options.model or model.name, toolbox, fields)
        return await self._reply(model, request, dialogue, options)

    async def messages(self) -> Response:
        fields = await read_fields()
        refuse_unhonoured(fields, messages.UNHONOURED)
        options = convert(fields, messages.MessagesOptions)
        chat = options.chat()
        model = await self._registry.get(options.model)
        request = await options.chat_request(
            model, chat, "messages", options.max_tokens, stops=options.stop_sequences
        )
        dialogue = MessagesDialogue(options.model or model.name)
        return await self._reply(model, request, dialogue, options)

    async def count_tokens(self) -> Response:
        options = convert(await read_fields(), messages.MessagesOptions)
        prompt = await chat_tokens(await self._registry.get(options.model), options.chat())
        return json_response({"input_tokens": len(prompt)})

    async def tokenize(self) -> Response:
        fields = await read_fields()
        options = convert(fields, tokens.TokenizeOptions)
        model = await self._registry.get(options.model)
        return json_response(await tokens.tokenize(options, fields, model))

    async def detokenize(self) -> Response:
        options = convert(await read_fields(), tokens.DetokenizeOptions)
        model = await self._registry.get(options.model)
        return json_response(await tokens.detokenize(options, model))

    async def _complete(self, dialogue: type[CompletionDialogue | ChatDialogue]) -> Response:
        fields = await read_fields()
        refuse_unhonoured(fields, UNHONOURED_IN_COMPLETIONS)
        options = convert(fields, CompletionOptions)
        model = await self._registry.get(options.model)
        request = await completion_request(options, model)
        return await self._reply(model, request, dialogue(model, options), options)

    async def _reply(
        self, model: LoadedModel, request: Request, dialogue: Dialogue, controls: Controls
    ) -> Response:
        if controls.stream:
            return streamed_reply(model, request, dialogue, self._settings.heartbeat_seconds)
        return await whole_reply(model, request, dialogue)


def add_inference_routes(app: QuartTrio, registry: Registry, settings: Settings) -> None:
    routes = _Routes(registry, settings)
    app.post("/v1/chat/completions")(routes.chat)
    app.post("/v1/completions")(routes.completions)
    app.post("/v1/fim/completions")(routes.fim_completions)
    app.post("/v1/responses")(routes.responses)
    app.post("/v1/messages")(routes.messages)
    app.post("/v1/messages/count_tokens")(routes.count_tokens)
    app.post("/tokenize")(routes.tokenize)
    app.post("/detokenize")(routes.detokenize)

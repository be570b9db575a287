"""POST /v1/chat/completions."""

from contextlib import suppress
from typing import Annotated, Literal

import msgspec
import trio
from msgspec import Meta, Struct

from ...models.checkpoint.folder import Json
from ..errors import RequestError
from ..serving.generation import Choice, Delta, Generation, Request
from ..serving.model import LoadedModel
from .openai_options import Options, TopCount
from .openai_replies import OpenAIDialogue, finite

_Positive = Annotated[int, Meta(ge=1)]


class _Part(Struct):
    type: str
    text: str | None = None
    refusal: str | None = None


class _Function(Struct):
    name: str
    arguments: str | Json | None = None


class _ToolCall(Struct):
    function: _Function
    id: str | None = None


class _Message(Struct):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[_Part] | None = None
    name: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[_ToolCall] | None = None
    tool_call_id: str | None = None


class ChatOptions(Options, kw_only=True):
    messages: Annotated[list[_Message], Meta(min_length=1)]
    max_tokens: _Positive | None = None
    max_completion_tokens: _Positive | None = None
    logprobs: bool = False
    top_logprobs: TopCount = 0
    chat_template_kwargs: Json = msgspec.field(default_factory=Json)


async def chat_request(options: ChatOptions, model: LoadedModel) -> Request:
    profile = model.profile
    if profile.template is None:
        raise RequestError(
            f"{model.name} has no chat template; send it a prompt at /v1/completions", param="model"
        )
    if options.top_logprobs and not options.logprobs:
        raise RequestError("top_logprobs needs logprobs to be true", param="top_logprobs")
    messages = [_for_template(each, f"messages[{at}]") for at, each in enumerate(options.messages)]
    prompt = await trio.to_thread.run_sync(
        profile.template.encode, messages, options.chat_template_kwargs, abandon_on_cancel=True
    )
    request = options.request(
        profile,
        [prompt],
        max_tokens=options.max_completion_tokens or options.max_tokens or profile.max_tokens,
        top_logprobs=options.top_logprobs if options.logprobs else None,
        starts_text=True,
    )
    model.check(request, "messages")
    return request


class ChatDialogue(OpenAIDialogue):
    id_prefix = "chatcmpl"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def opening(self, generation: Generation) -> bytes:
        start = {"delta": {"role": "assistant", "content": ""}, "finish_reason": None}
        return b"".join(
            self.chunk(generation, {"index": choice.index, **start})
            for choice in generation.choices
        )

    def content(self, choice: Choice, deltas: list[Delta], *, streamed: bool) -> Json:
        text = "".join(delta.text for delta in deltas)
        scored = [
            self._scored(delta.token, delta.score.logprob)
            | {"top_logprobs": [self._scored(*entry) for entry in delta.score.top]}
            for delta in deltas
            if delta.score and delta.token is not None
        ]
        logprobs = {"content": scored, "refusal": None} if scored else None
        if streamed:
            return {"delta": {"content": text} if text else {}, "logprobs": logprobs}
        message = {"role": "assistant", "content": text, "refusal": None}
        return {"message": message, "logprobs": logprobs}

    def _scored(self, token: int, logprob: float) -> Json:
        data = self.tokenizer.token_bytes(token)
        text = data.decode(errors="replace")
        return {"token": text, "logprob": finite(logprob), "bytes": list(data)}


def _for_template(message: _Message, field: str) -> Json:
    fields = {
        "role": "system" if message.role == "developer" else message.role,
        "content": _text(message.content, f"{field}.content"),
        "name": message.name,
        "reasoning_content": message.reasoning_content,
        "tool_calls": [_call_for_template(call) for call in message.tool_calls or []] or None,
        "tool_call_id": message.tool_call_id,
    }
    return {name: value for name, value in fields.items() if value is not None}


def _text(content: str | list[_Part] | None, field: str) -> str:
    if not isinstance(content, list):
        return content or ""
    texts: list[str] = []
    for at, part in enumerate(content):
        if part.type not in ("text", "refusal"):
            raise RequestError(
                f"{field}[{at}].type is {part.type!r}, and only text is supported",
                param=f"{field}[{at}].type",
            )
        text = part.text if part.type == "text" else part.refusal
        if text is None:
            missing = f"{field}[{at}].{part.type}"
            raise RequestError(f"{missing} is required", param=missing)
        texts.append(text)
    return "".join(texts)


def _call_for_template(call: _ToolCall) -> Json:
    """Templates expect arguments as a mapping; clients send them as JSON text."""
    arguments: object = call.function.arguments or {}
    if isinstance(arguments, str):
        with suppress(msgspec.DecodeError, RecursionError):
            arguments = msgspec.json.decode(arguments)
    function = {"name": call.function.name, "arguments": arguments}
    return {"type": "function", "function": function} | ({"id": call.id} if call.id else {})

"""A Messages request as a chat."""

import re
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Struct

from ....models.checkpoint.folder import Json
from ...serving.generation import Request
from ...serving.model import LoadedModel
from ...text.chat import Chat, Effort, Shape, Tool, ToolChoice
from ...text.conversation import assistant_message, whole_replies
from ...text.parsing.values import to_json
from ...text.schema import as_object
from ...web.body import convert
from ..content import not_text, past_call, required, tool
from ..controls import FEW_MESSAGES, FEW_TOOLS, Budget, Controls, Count, Stops, ToolName, Unhonoured

UNHONOURED: Unhonoured = {"container": (), "mcp_servers": ([],)}
# Claude Code changes this line with every request, which would spoil the whole cache.
_BILLING_LINE = re.compile(r"^x-anthropic-billing-header:.*\n*", re.MULTILINE)
_PARAGRAPH = "\n\n"


class _Block(Struct):
    type: str
    text: str | None = None
    thinking: str = ""
    id: str | None = None
    name: str | None = None
    input: str | Json | None = None
    tool_use_id: str | None = None
    tool_name: str = ""
    content: "str | list[_Block] | Json | None" = None
    is_error: bool | None = None
    status: str | None = None
    source: Any = None
    title: str | None = None
    context: str | None = None


class _Message(Struct):
    role: Literal["user", "assistant", "system"]
    content: str | list[_Block] | None = None

    @property
    def blocks(self) -> list[_Block]:
        content = self.content
        return [_Block("text", content)] if isinstance(content, str) else content or []


class _Tool(Struct):
    name: ToolName | None = None
    type: str | None = None
    description: str | None = None
    input_schema: Json | None = None
    input_examples: list[Json] | None = None
    strict: bool | None = None

    def declared(self, field: str) -> Tool:
        description = self.description
        if self.input_examples:
            description = (
                f"{description or ''}\n\nExamples: {to_json(self.input_examples)}".lstrip()
            )
        return tool(
            required(self.name, f"{field}.name"), description, self.input_schema, self.strict
        )


class _ToolChoice(Struct):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str | None = None
    disable_parallel_tool_use: bool | None = None


class _Thinking(Struct):
    type: str = "disabled"
    budget_tokens: Budget | None = None


class _Format(Struct):
    type: Literal["json_schema"]
    schema: Json


class _OutputConfig(Struct):
    effort: Effort | None = None
    format: _Format | None = None


class MessagesOptions(Controls, kw_only=True):
    messages: Annotated[list[_Message], FEW_MESSAGES]
    system: str | list[_Block] = ""
    max_tokens: Count | None = None  # 0 only warms the cache.
    stop_sequences: Stops = msgspec.field(default_factory=list[str])
    tools: Annotated[list[_Tool], FEW_TOOLS] = msgspec.field(default_factory=list[_Tool])
    tool_choice: _ToolChoice = msgspec.field(default_factory=_ToolChoice)
    thinking: _Thinking = msgspec.field(default_factory=_Thinking)
    output_config: _OutputConfig = msgspec.field(default_factory=_OutputConfig)
    output_format: _Format | None = None

    def chat(self) -> Chat:
        messages = _system_turns(_text(self.system, "system"))
        for at, message in enumerate(self.messages):
            messages += _turns(message, f"messages[{at}].content")
        messages = required(whole_replies(messages) or None, "messages[0].content")
        last = messages[-1]
        is_begun = len(messages) > 1 and last["role"] == "assistant" and "tool_calls" not in last
        prefill = messages.pop()["content"] if is_begun else ""
        budget = self.thinking.budget_tokens
        return Chat(
            messages=messages,
            tools=self._tools(),
            tool_choice=self._tool_choice(),
            shape=self._shape(),
            thinks=self.thinking.type != "disabled" and not prefill,
            effort=self.output_config.effort,
            thinking_budget=self.thinking_token_budget if budget is None else budget,
            variables=self.chat_template_kwargs,
            prefill=prefill,
        )

    async def message_request(self, chat: Chat, model: LoadedModel) -> Request:
        stops = self.stop_sequences
        return await self.chat_request(model, chat, "messages", self.max_tokens, stops=stops)

    def _tools(self) -> list[Tool]:
        """Those of another type are Anthropic's own, with no schema to show a model."""
        return [
            each.declared(f"tools[{at}]")
            for at, each in enumerate(self.tools)
            if each.type in (None, "custom")
        ]

    def _tool_choice(self) -> ToolChoice:
        choice = self.tool_choice
        if choice.type == "tool":
            return ToolChoice("required", (required(choice.name, "tool_choice.name"),), False)
        mode = "required" if choice.type == "any" else choice.type
        return ToolChoice(mode, parallel=not choice.disable_parallel_tool_use)

    def _shape(self) -> Shape | None:
        if self.output_config.format:
            return Shape("output_config.format", self.output_config.format.schema)
        return self.output_format and Shape("output_format", self.output_format.schema)


def _turns(message: _Message, field: str) -> list[Json]:
    if message.role == "system":
        return _system_turns(_text(message.blocks, field))
    texts: list[str] = []
    thoughts: list[str] = []
    calls: list[Json] = []
    results: list[Json] = []
    for at, block in enumerate(message.blocks):
        place = f"{field}[{at}]"
        match message.role, block.type:
            case "assistant", "thinking" | "redacted_thinking":
                thoughts.append(block.thinking)
            case "assistant", "tool_use":
                name = required(block.name, f"{place}.name")
                calls.append(past_call(block.id, name, block.input, f"{place}.input"))
            case "assistant", kind if kind == "server_tool_use" or kind.endswith("_tool_result"):
                pass  # Anthropic's own tools, which the model is not shown either.
            case "user", "tool_result":
                results.append(_result(block, place))
            case _:
                texts.append(_block_text(block, place))
    if message.role == "assistant":
        return [assistant_message(_PARAGRAPH.join(texts), "".join(thoughts), calls)]
    return results + ([{"role": "user", "content": _PARAGRAPH.join(texts)}] if texts else [])


def _system_turns(text: str) -> list[Json]:
    text = _BILLING_LINE.sub("", text)
    return [{"role": "system", "content": text}] if text else []


def _result(block: _Block, field: str) -> Json:
    call_id = required(block.tool_use_id, f"{field}.tool_use_id")
    content = block.content or ""
    if isinstance(content, dict):
        raise not_text(str(content.get("type")), f"{field}.content")
    has_failed = block.is_error or block.status == "failed"
    text = ("Error: " if has_failed else "") + _text(content, f"{field}.content")
    return {"role": "tool", "content": text, "tool_call_id": call_id}


def _text(content: str | list[_Block], field: str) -> str:
    if isinstance(content, str):
        return content
    return _PARAGRAPH.join(_block_text(block, f"{field}[{at}]") for at, block in enumerate(content))


def _block_text(block: _Block, field: str) -> str:
    if block.type in ("document", "search_result"):
        labels = block.title, block.context, block.source if isinstance(block.source, str) else None
        return "\n".join([*filter(None, labels), _quoted_text(block, field)])
    if block.type == "tool_reference":
        return block.tool_name
    if block.type != "text":
        raise not_text(block.type, field)
    return required(block.text, f"{field}.text")


def _quoted_text(block: _Block, field: str) -> str:
    source = as_object(block.source)
    if block.type == "search_result":
        content, field = block.content, f"{field}.content"
    elif source.get("type") in ("text", "content"):
        key = "data" if source["type"] == "text" else "content"
        content, field = source.get(key), f"{field}.source.{key}"
    else:
        raise not_text(block.type, field)
    if isinstance(content, str):
        return content
    return _text(convert(required(content, field), list[_Block], field), field)

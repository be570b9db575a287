"""A Messages request as a chat."""

import re
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

from ....models.checkpoint.folder import Json
from ...text.chat import Chat, Effort, Shape, Tool, ToolChoice
from ...text.conversation import assistant_message, tool_call, whole_replies
from ...text.schema import as_object
from ..content import not_text, required, tool
from ..controls import Budget, Controls, Positive, Stops, ToolName, Unhonoured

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
    input: Any = None
    tool_use_id: str | None = None
    tool_name: str = ""
    content: "str | list[_Block] | Json | None" = None
    is_error: bool | None = None
    source: Any = None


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
    strict: bool | None = None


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
    messages: Annotated[list[_Message], Meta(min_length=1)]
    system: str | list[_Block] = ""
    max_tokens: Positive | None = None
    stop_sequences: Stops = msgspec.field(default_factory=list[str])
    tools: list[_Tool] = msgspec.field(default_factory=list[_Tool])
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

    def _tools(self) -> list[Tool]:
        """Those of another type are Anthropic's own, with no schema to show a model."""
        return [
            tool(required(t.name, f"tools[{at}].name"), t.description, t.input_schema, t.strict)
            for at, t in enumerate(self.tools)
            if t.type in (None, "custom")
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
                calls.append(
                    tool_call(block.id, required(block.name, f"{place}.name"), block.input)
                )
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
    text = ("Error: " if block.is_error else "") + _text(content, f"{field}.content")
    return {"role": "tool", "content": text, "tool_call_id": call_id}


def _text(content: str | list[_Block], field: str) -> str:
    if isinstance(content, str):
        return content
    return _PARAGRAPH.join(_block_text(block, f"{field}[{at}]") for at, block in enumerate(content))


def _block_text(block: _Block, field: str) -> str:
    source = as_object(block.source)
    if block.type == "document" and source.get("type") == "text":
        return str(required(source.get("data"), f"{field}.source.data"))
    if block.type == "tool_reference":
        return block.tool_name
    if block.type != "text":
        raise not_text(block.type, field)
    return required(block.text, f"{field}.text")

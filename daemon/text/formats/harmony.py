"""Harmony, gpt-oss's format: a reply is several messages, each with a header that routes it."""

import re
from typing import ClassVar

from ....models.checkpoint.folder import Json
from ..chat import Effort
from ..conversation import one_call_a_turn, stray_results_from_user
from ..grammar.arguments import Signature
from ..grammar.lark import Lark, text
from ..parsing.cursor import Reading
from ..parsing.reply import Reply
from ..parsing.values import Values, to_json
from ..schema import as_object
from .base import Thinking, ToolFormat
from .json_calls import read_arguments

_START, _CHANNEL, _MESSAGE, _END = "<|start|>", "<|channel|>", "<|message|>", "<|end|>"
_CONSTRAIN = "<|constrain|>"
_NEXT = f"{_START}assistant"
_ENDS = (_END, _START, _CHANNEL, "<|call|>", "<|return|>")
_RECIPIENT = re.compile(r"\bto=(?:functions\.)?([^\s<]+)")
_ROUTING = re.compile(r"<\|start\|>\w*|<\|channel\|>\w*|<\|\w+\|>")


class Harmony(ToolFormat):
    name = "harmony"
    sign = _CHANNEL
    opener = f"{_CHANNEL}commentary to=functions."
    markers = (*_ENDS, _MESSAGE, _CONSTRAIN)
    separator = None
    answer_opener = f"{_CHANNEL}final{_MESSAGE}"
    end_markers = ("<|call|>", "<|return|>")
    thinking = Thinking(f"{_CHANNEL}analysis{_MESSAGE}", _END, _NEXT)
    efforts: ClassVar[dict[Effort, str]] = {
        "none": "low",
        "minimal": "low",
        "xhigh": "high",
        "max": "high",
    }

    def arrange(self, messages: list[Json]) -> list[Json]:
        turns = one_call_a_turn(stray_results_from_user(messages))
        return [_with_one_preamble(message) for message in turns]

    def declare(self, function: Json) -> Json:
        parameters = as_object(function.get("parameters"))
        if properties := as_object(parameters.get("properties")):
            shown = {key: _with_default_as_text(node) for key, node in properties.items()}
            function = function | {"parameters": parameters | {"properties": shown}}
        return super().declare({"description": ""} | function)

    def read(self, reply: Reply) -> Reading[None]:
        while (yield from reply.cursor.peek()):
            yield from self.read_calls(reply)

    def read_calls(self, reply: Reply) -> Reading[None]:
        """One message, which may as well be reasoning or text."""
        cursor, header = reply.cursor, ""
        if (yield from cursor.sees(_START, _CHANNEL, _MESSAGE, " to=")):
            header = yield from cursor.take_until(_MESSAGE, _END)
            if not (yield from cursor.accept(_MESSAGE)):
                reply.text(_ROUTING.sub("", header))
                header = ""
        sink = reply.reasoning if f"{_CHANNEL}analysis" in header else reply.text
        if reply.schemas and (recipient := _RECIPIENT.search(header)):
            sink = reply.text
            with reply.call(recipient[1]) as schema:
                yield from read_arguments(reply, Values(cursor, _ENDS), schema)
        elif reply.is_shaped and f"{_CHANNEL}final" in header:
            yield from cursor.pass_until(sink)
        while (marker := (yield from cursor.pass_until(sink, *self.markers))) not in (*_ENDS, ""):
            cursor.take(len(marker))
        if marker not in (_START, _CHANNEL):
            cursor.take(len(marker))

    def call_rule(self, lark: Lark, signature: Signature) -> str:
        header = text(f"{signature.name} "), lark.marker(f"{_CONSTRAIN}json{_MESSAGE}")
        return " ".join([*header, signature.json(lark)])

    def calls_after_prose(self, lark: Lark, calls: str) -> str:
        preamble = lark.marker(f"{_CHANNEL}commentary{_MESSAGE}"), lark.text_then(_END)
        return f"({' '.join(preamble)} {lark.marker(_NEXT)})? {self.only_calls(lark, calls)}"


def _with_one_preamble(message: Json) -> Json:
    """The template takes reasoning or text before a call, and refuses both."""
    if not (message.get("tool_calls") and message.get("thinking") and message["content"]):
        return message
    return message | {"thinking": f"{message['thinking']}\n\n{message['content']}", "content": ""}


def _with_default_as_text(node: object) -> object:
    """Beside these two keywords, the template fails on a default that is not a string."""
    fields = as_object(node)
    if isinstance(fields.get("default", ""), str) or not (
        fields.get("enum") or fields.get("oneOf")
    ):
        return node
    return fields | {"default": to_json(fields["default"])}

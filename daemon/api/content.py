"""Pieces of a request that the protocols spell almost alike."""

from typing import TypeVar

from msgspec import Struct

from ...models.checkpoint.folder import Json
from ..errors import RequestError
from ..exchange import measure_embedded
from ..text.chat import Tool
from ..text.conversation import tool_call

T = TypeVar("T")
_TEXT_PARTS = ("text", "input_text", "output_text", "reasoning_text", "summary_text")


class Part(Struct):
    type: str
    text: str | None = None
    refusal: str | None = None


def text_of(content: str | list[Part] | None, field: str, separator: str = "") -> str:
    if not isinstance(content, list):
        return content or ""
    return separator.join(_part_text(part, f"{field}[{at}]") for at, part in enumerate(content))


def _part_text(part: Part, field: str) -> str:
    if part.type == "refusal":
        return required(part.refusal, f"{field}.refusal")
    if part.type not in _TEXT_PARTS:
        raise not_text(part.type, field)
    return required(part.text, f"{field}.text")


def not_text(kind: str, field: str) -> RequestError:
    message = f"{field}.type is {kind!r}, and only text is supported"
    return RequestError(message, param=f"{field}.type")


def required(value: T | None, field: str) -> T:
    if value is None:
        raise RequestError(f"{field} is required", param=field)
    return value


def past_call(call_id: str | None, name: str, arguments: str | Json | None, field: str) -> Json:
    if isinstance(arguments, str):
        measure_embedded(arguments, field)
    return tool_call(call_id, name, arguments)


def tool(name: str, description: str | None, parameters: Json | None, strict: bool | None) -> Tool:
    """With neither `strict` nor vendors' extras, so that every protocol gives one prompt."""
    function: Json = {"name": name} | ({} if description is None else {"description": description})
    function["parameters"] = parameters or {"type": "object", "properties": {}}
    return Tool(function, bool(strict))

"""Request bodies, with errors that name the field at fault."""

import codecs
import re
from typing import Any, TypeVar, cast

import msgspec
from quart import request

from ..errors import RequestError

T = TypeVar("T")
_COMPLAINT = re.compile(r"(?P<fault>.*?)(?: - at (?:`key` in )?`\$(?P<path>.*)`)?", re.DOTALL)
# A backslash, a surrogate pair, or half of one.
_ESCAPE = re.compile(rb"\\\\|\\ud[89ab]\w\w\\ud[c-f]\w\w|(?P<half>\\ud[89a-f]\w\w)", re.IGNORECASE)
_MISSING = re.compile(r"Object missing required field `(.*)`")


async def read_fields() -> dict[str, Any]:
    """The body's JSON object, whatever the content type says. A null field counts as absent."""
    data = await request.get_data(cache=False, as_text=False, parse_form_data=False)
    try:
        body = _decode(data.removeprefix(codecs.BOM_UTF8))
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise RequestError(f"the body is not valid JSON: {error}") from None
    if not isinstance(body, dict):
        raise RequestError("the body must be a JSON object")
    return {key: value for key, value in cast(dict[str, Any], body).items() if value is not None}


def _decode(data: bytes) -> object:
    """JavaScript clients cut text in the middle of an emoji, and then resend it in every turn."""
    try:
        return msgspec.json.decode(data)
    except msgspec.DecodeError:
        mended = _ESCAPE.sub(lambda match: rb"\ufffd" if match["half"] else match[0], data)
        return msgspec.json.decode(mended)


def convert(value: object, into: type[T], field: str = "") -> T:
    """`field` names `value` itself, when it is not the whole body."""
    try:
        return msgspec.convert(value, into, str_keys=True)
    except msgspec.ValidationError as error:
        complaint = _COMPLAINT.fullmatch(str(error))
        assert complaint
        fault, within = complaint["fault"], (complaint["path"] or "").replace("[...]", "")
        path = (field + within).removeprefix(".")
        if missing := _MISSING.fullmatch(fault):
            path = f"{path}.{missing[1]}".removeprefix(".")
            raise RequestError(f"{path} is required", param=path) from None
        raise RequestError(f"{path}: {fault}", param=path) from None

"""Reading calls that are written in JSON."""

from ..parsing.cursor import Reading
from ..parsing.reply import Reply
from ..parsing.values import Values
from ..schema import Schema

_ARGUMENT_KEYS = ("arguments", "parameters")
_LABEL_KEYS = ("id", "type")
# Or a reply could have its text read again from every marker in it.
_LONG_START, _MOST_LONG_FALSE_STARTS = 256, 4


def read_arguments(reply: Reply, values: Values, schema: Schema) -> Reading[None]:
    """Always writes an object. Anything else in its place is left unread."""
    cursor = reply.cursor
    yield from cursor.skip()
    if (yield from cursor.sees('"{')):  # The object inside a string, as OpenAI's API has it.
        cursor.put_back((yield from values.text()))
    if (yield from cursor.accept("{")):
        yield from values.members(reply.arguments, schema)
    else:
        yield from cursor.accept("null")
        reply.arguments("{}")


def read_call_object(reply: Reply, ends: tuple[str, ...], *, only_known: bool) -> Reading[bool]:
    """An object with a name and arguments, in any order. If it is no call, it is left as text."""
    cursor, values = reply.cursor, Values(reply.cursor, ends)
    cursor.mark()
    yield from cursor.skip()
    early: list[str] = []
    name = (yield from _read_name(values, early)) if (yield from cursor.accept("{")) else ""
    is_cut_off = name not in reply.schemas and not (yield from cursor.peek())
    seen = cursor.unmark()
    if not name or is_cut_off or (only_known and name not in reply.schemas):
        reply.long_false_starts += len(seen) > _LONG_START
        if len(seen) > _LONG_START and reply.long_false_starts > _MOST_LONG_FALSE_STARTS:
            reply.text(seen)
        else:
            cursor.put_back(seen)
        return False
    if early:
        cursor.put_back(f"arguments: {''.join(early)}")
    with reply.call(name) as schema:
        has_arguments = False
        while (key := (yield from values.key())) is not None:
            if key in _ARGUMENT_KEYS and not has_arguments:
                has_arguments = True
                yield from read_arguments(reply, values, schema)
            elif key in _LABEL_KEYS:
                yield from values.text()
            else:
                reply.text(f"{key}: ")
                yield from values.value(reply.text, Schema())
        if not has_arguments:
            reply.arguments("{}")
    return True


def _read_name(values: Values, early_arguments: list[str]) -> Reading[str]:
    while (key := (yield from values.key())) != "name":
        if key in _ARGUMENT_KEYS and not early_arguments:
            yield from values.value(early_arguments.append, Schema())
        elif key in _LABEL_KEYS:
            yield from values.text()
        else:
            return ""
    return (yield from values.text())

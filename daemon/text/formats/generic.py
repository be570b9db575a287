"""For templates that know no tools: the tools, calls and results become ordinary text."""

from ....models.checkpoint.folder import Json
from ..conversation import joined, runs
from ..parsing.values import to_json
from .qwen import QwenJson

_GUIDE = """\
You can call these functions:
{functions}

To call one, write its name and arguments like this, once for each call:
{example}
Its result comes back inside <tool_response> tags. If you need no function, answer in plain text."""


class Generic(QwenJson):
    name = "generic"

    def arrange(self, messages: list[Json]) -> list[Json]:
        turns: list[Json] = []
        for role, run in runs(messages):
            turns += [joined(list(map(_told, run)))] if role == "tool" else map(_spoken, run)
        return turns

    def introduce(self, functions: list[Json], messages: list[Json]) -> list[Json]:
        """The conversation with the tools described in its system text."""
        example = _written({"name": "NAME", "arguments": {"KEY": "VALUE"}})
        text = _GUIDE.format(functions="\n".join(map(to_json, functions)), example=example)
        guide = {"role": "system", "content": text}
        if messages[0]["role"] == "system":
            return [joined([messages[0], guide]), *messages[1:]]
        return [guide, *messages]


def _told(result: Json) -> Json:
    return {"role": "user", "content": f"<tool_response>\n{result['content']}\n</tool_response>"}


def _spoken(message: Json) -> Json:
    if not (calls := message.get("tool_calls")):
        return message
    texts = [message["content"], *(_written(call["function"]) for call in calls)]
    rest = {key: value for key, value in message.items() if key != "tool_calls"}
    return rest | {"content": "\n".join(filter(None, texts))}


def _written(function: Json) -> str:
    return f"<tool_call>\n{to_json(function)}\n</tool_call>"

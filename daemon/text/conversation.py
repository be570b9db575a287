"""Messages as templates take them, and the rearrangements that some templates need.

A rearrangement never looks past the turn that it changes, so earlier prompts stay cached.
"""

from contextlib import suppress
from itertools import groupby
from typing import cast

import msgspec

from ...models.checkpoint.folder import Json


def tool_call(call_id: str | None, name: str, arguments: str | Json | None) -> Json:
    """Templates need the arguments as a mapping; most clients send them as JSON text."""
    value: object = arguments or {}
    if isinstance(value, str):
        with suppress(msgspec.DecodeError, RecursionError):
            value = msgspec.json.decode(value)
    mapping = cast(Json, value) if isinstance(value, dict) else {"arguments": value}
    function = {"name": name, "arguments": mapping}
    return {"type": "function", "function": function} | ({"id": call_id} if call_id else {})


def assistant_message(text: str, reasoning: str, calls: list[Json]) -> Json:
    message: Json = {"role": "assistant", "content": text}
    if reasoning:
        message |= {"reasoning_content": reasoning, "thinking": reasoning}
    return message | ({"tool_calls": calls} if calls else {})


def results_in_call_order(messages: list[Json]) -> list[Json]:
    """Most templates show no ids, so order is all that ties a result to its call."""
    ordered: list[Json] = []
    for are_results, run in groupby(messages, lambda message: message["role"] == "tool"):
        calls: list[Json] = ordered[-1].get("tool_calls", []) if are_results and ordered else []
        places = {call["id"]: place for place, call in enumerate(calls) if "id" in call}
        ordered += sorted(run, key=lambda each: places.get(each.get("tool_call_id"), len(calls)))
    return ordered


def one_call_a_turn(messages: list[Json]) -> list[Json]:
    """Parallel calls become a turn each, followed by that call's result."""
    turns: list[Json] = []
    later_turns: list[Json] = []
    for message in messages:
        if message["role"] == "tool":
            turns += [message, *later_turns[:1]]
            del later_turns[:1]
            continue
        calls: list[Json] = message.get("tool_calls", [])
        turns += [*later_turns, message | {"tool_calls": calls[:1]} if calls else message]
        later_turns = [assistant_message("", "", [call]) for call in calls[1:]]
    return turns + later_turns


def answered_results(messages: list[Json]) -> list[Json]:
    """An empty reply goes between a tool's result and a user's turn."""
    turns: list[Json] = []
    last_role = None
    for message in messages:
        if (last_role, message["role"]) == ("tool", "user"):
            turns.append(assistant_message("", "", []))
        if message["role"] != "system":
            last_role = message["role"]
        turns.append(message)
    return turns


def joined(first: Json, second: Json) -> Json:
    return first | {"content": f"{first['content']}\n\n{second['content']}"}

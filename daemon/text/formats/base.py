"""What a family's syntax for calls must provide: a reader, a grammar and its template's needs."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar

from ....models.checkpoint.folder import Json
from ..chat import Effort
from ..grammar.arguments import Signature
from ..grammar.lark import Lark, without
from ..parsing.cursor import Reading
from ..parsing.reply import Reply


@dataclass(frozen=True)
class Thinking:
    opener: str
    closer: str
    sequel: str = ""  # What must follow the closer.


class ToolFormat(ABC):
    name: ClassVar[str]
    sign: ClassVar[str]  # Text by which its templates are known.
    opener: ClassVar[str]  # Of the calls.
    markers: ClassVar[tuple[str, ...]]  # All that never belongs in a reply's text.
    separator: ClassVar[str | None]  # Between two calls. None if a turn has only one.
    closer: ClassVar[str] = ""  # After the last call.
    last_marker: ClassVar[str] = ""  # That ends whole calls, where one does.
    answer_opener: ClassVar[str] = ""
    end_markers: ClassVar[tuple[str, ...]] = ()  # Tokens that end a turn, listed or not.
    thinking: ClassVar[Thinking] = Thinking("<think>", "</think>")
    efforts: ClassVar[dict[Effort, str]] = {}  # Where its template knows a level by another name.

    def arrange(self, messages: list[Json]) -> list[Json]:
        """The same conversation in a form that the family's templates accept."""
        return messages

    def declare(self, function: Json) -> Json:
        return {"type": "function", "function": function}

    def read(self, reply: Reply) -> Reading[None]:
        """All that follows the reasoning."""
        cursor = reply.cursor
        if reply.is_shaped:
            reply.text((yield from cursor.skip()))
            if not (reply.schemas and (yield from cursor.sees(self.opener))):
                yield from cursor.pass_until(reply.text)
        while marker := (yield from cursor.pass_until(reply.text, *reply.strays)):
            cursor.take(len(marker))
            yield from self.read_marker(reply, marker)

    def read_marker(self, reply: Reply, marker: str) -> Reading[None]:
        """What follows a marker that was found in text."""
        if marker == self.opener:
            yield from self.read_calls(reply)

    @abstractmethod
    def read_calls(self, reply: Reply) -> Reading[None]:
        """What follows an opener. Whatever is no call is left unread, and so becomes text."""

    @abstractmethod
    def call_rule(self, lark: Lark, signature: Signature) -> str:
        """One call, from after the opener or the separator."""

    def calls_rule(self, lark: Lark, call: str, *, parallel: bool) -> str:
        repeats = parallel and self.separator is not None
        more = f"({lark.marker(self.separator or '')} {call})*" if repeats else ""
        return f"{call} {more} {lark.marker(self.closer)}"

    def only_calls(self, lark: Lark, calls: str) -> str:
        return f"{lark.marker(self.opener)} {calls}"

    def calls_after_prose(self, lark: Lark, calls: str) -> str:
        return f"{lark.text_then(self.opener)} {calls}"

    def prose_rule(self, lark: Lark) -> str:
        """Text that holds no call."""
        return lark.terminal(without(self.opener))

"""What a format's reader reads from and writes to."""

from collections.abc import Generator, Sequence
from contextlib import contextmanager
from typing import Literal, NamedTuple

from ..chat import Tool
from ..schema import Schema
from .cursor import SPACE, Cursor

Kind = Literal["text", "reasoning", "call", "arguments"]


class Fragment(NamedTuple):
    """A `call` holds a tool's name. The `arguments` straight after it join into a JSON object."""

    kind: Kind
    text: str


class Reply:
    """White space between two parts of a reply is the format's own, and is dropped."""

    def __init__(self, tools: Sequence[Tool], strays: Sequence[str], *, is_shaped: bool) -> None:
        self.cursor = Cursor()
        self.schemas = {tool.name: Schema(tool.parameters) for tool in tools}
        self.strays = strays  # Markers, which mean nothing where text is expected.
        self.is_shaped = is_shaped  # A grammar shapes its text, so nothing in that is a marker.
        self.kind: Kind = "text"  # Of the part being read.
        self.long_false_starts = 0  # Of calls, each of which had to be read again as text.
        self._fragments: list[tuple[Kind, list[str]]] = []
        self._is_starting = False  # The part follows another, and has been white space so far.
        self._space: list[str] = []
        self._asides: list[str] | None = None  # Text from inside the call that is open.

    def text(self, text: str) -> None:
        if self._asides is None:
            self._prose("text", text)
        else:
            self._asides.append(text)

    def reasoning(self, text: str) -> None:
        self._prose("reasoning", text)

    @contextmanager
    def call(self, name: str) -> Generator[Schema]:
        self.begin("call")
        self._add("call", name)
        self._asides = asides = list[str]()
        yield self.schemas.get(name, Schema())
        self._asides = None
        self.text("".join(asides))

    def arguments(self, text: str) -> None:
        self._add("arguments", text)

    def begin(self, kind: Kind) -> None:
        self.kind, self._is_starting, self._space = kind, True, []

    def finish(self) -> None:
        if self.kind == "text" and not self._is_starting:
            self._add("text", "".join(self._space))

    def take_fragments(self) -> list[Fragment]:
        fragments, self._fragments = self._fragments, []
        return [Fragment(kind, "".join(pieces)) for kind, pieces in fragments]

    def _prose(self, kind: Kind, text: str) -> None:
        if kind != self.kind:
            self.begin(kind)
        if not (body := text.rstrip(SPACE)):
            self._space.append(text)
            return
        body, self._space = "".join([*self._space, body]), [text[len(body) :]]
        if self._is_starting:  # The first line keeps its indentation.
            blank = len(body) - len(body.lstrip(SPACE))
            body, self._is_starting = body[body.rfind("\n", 0, blank) + 1 :], False
        self._add(kind, body)

    def _add(self, kind: Kind, text: str) -> None:
        if not text:
            return
        if kind != "call" and self._fragments and self._fragments[-1][0] == kind:
            self._fragments[-1][1].append(text)
        else:
            self._fragments.append((kind, [text]))

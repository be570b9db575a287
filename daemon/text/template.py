"""A conversation to a prompt, by the checkpoint's own chat template."""

from pathlib import Path
from typing import cast

import jinja2

from ...models.checkpoint.folder import CheckpointError, Json, read_json
from ..errors import RequestError
from .sandbox import compile_template
from .tokenizer import Tokenizer

_OWN_VARIABLES = {"messages", "tools", "documents", "add_generation_prompt"}


def special_token_names(folder: Path) -> dict[str, str]:
    """`bos_token`, `eos_token` and their like, as templates know them."""
    fields = read_json(folder / "special_tokens_map.json", required=False)
    fields |= read_json(folder / "tokenizer_config.json", required=False)
    spellings = {
        name: cast(Json, value).get("content") if isinstance(value, dict) else value
        for name, value in fields.items()
        if name.endswith("_token")
    }
    return {name: text for name, text in spellings.items() if isinstance(text, str)}


class ChatTemplate:
    def __init__(self, source: str, special_tokens: dict[str, str], tokenizer: Tokenizer) -> None:
        try:
            self._template = compile_template(source)
        except jinja2.TemplateSyntaxError as error:
            raise CheckpointError(
                f"the chat template is not valid Jinja at line {error.lineno}: {error.message}"
            ) from None
        self._special_tokens, self._tokenizer = special_tokens, tokenizer
        self._takes_system = self._shows_all("system", "user")
        self._takes_two_systems = self._shows_all("system", "system", "user")
        self._takes_late_system = self._shows_all("user", "assistant", "system", "user")

    @classmethod
    def load(cls, folder: Path, tokenizer: Tokenizer) -> "ChatTemplate | None":
        source = _read_source(folder)
        return cls(source, special_token_names(folder), tokenizer) if source else None

    def encode(self, messages: list[Json], extras: Json) -> list[int]:
        """Each message has a role and text content. `extras` are further template variables."""
        if reserved := sorted(_OWN_VARIABLES & extras.keys()):
            raise RequestError(
                f"chat_template_kwargs cannot set {reserved[0]}", param="chat_template_kwargs"
            )
        variables = extras | {"messages": self._place_system_text(messages)}
        try:
            return self._tokenizer.encode_rendered(self._render, variables)
        except Exception as error:  # A template may raise anything that Python can.
            raise RequestError(
                f"the model's chat template refused these messages: {error}", param="messages"
            ) from None

    def _render(self, variables: Json) -> str:
        fixed = {"tools": None, "documents": None, "add_generation_prompt": True}
        return self._template.render(self._special_tokens | fixed | variables)

    def _shows_all(self, *roles: str) -> bool:
        """Whether a conversation with these roles renders whole and in order."""
        marks = [f"probe-{number}-probe" for number in range(len(roles))]
        messages = [{"role": r, "content": mark} for r, mark in zip(roles, marks, strict=True)]
        try:
            text = self._render({"messages": messages})
        except Exception:
            return False
        places = [text.find(mark) for mark in marks]
        return places[0] >= 0 and places == sorted(places)

    def _place_system_text(self, messages: list[Json]) -> list[Json]:
        """System text that the template would drop, move or refuse joins its neighbour instead."""
        placed: list[Json] = []
        joins_next_user = False
        for message in messages:
            role, last_role = message["role"], placed[-1]["role"] if placed else None
            is_leading = all(earlier["role"] == "system" for earlier in placed)
            joins = joins_next_user and role == "user"
            joins_next_user = False
            if role == "system":
                if not (self._takes_system if is_leading else self._takes_late_system):
                    message = message | {"role": "user"}
                    joins, joins_next_user = last_role == "user", True
                elif is_leading and placed:
                    joins = not self._takes_two_systems
            if joins:
                text = f"{placed[-1]['content']}\n\n{message['content']}"
                placed[-1] = placed[-1] | {"content": text}
            else:
                placed.append(message)
        return placed


def _read_source(folder: Path) -> str | None:
    file = folder / "chat_template.jinja"
    if file.exists():
        try:
            return file.read_text(encoding="utf-8")
        except (OSError, ValueError) as error:
            raise CheckpointError(f"cannot read {file}: {error}") from None
    for name in ("tokenizer_config.json", "chat_template.json"):
        source = read_json(folder / name, required=False).get("chat_template")
        if isinstance(source, list):
            named = cast(list[Json], source)
            source = next((e.get("template") for e in named if e.get("name") == "default"), None)
        if isinstance(source, str):
            return source
    return None

"""Settings from flags, the environment and config.toml, in that order of precedence."""

import codecs
import difflib
import os
import re
import tempfile
import tomllib
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, cast, get_args

import msgspec
import tomlkit

from .errors import UserError
from .settings import (
    LogLevel,
    ModelSettings,
    Name,
    Settings,
    Size,
    SizeOrZero,
    ToolFormatName,
    is_loopback,
    normal_name,
)
from .sizes import parse_size

Table = dict[str, Any]
_TYPES = {field.name: field.type for field in msgspec.structs.fields(Settings)}
_MODEL_TYPES = {field.name: field.type for field in msgspec.structs.fields(ModelSettings)}
_TABLES = ("aliases", "model")
_LISTS = ("models", "allowed_hosts", "allowed_origins")
_WORDS = {"log_level": get_args(LogLevel), "tool_format": get_args(ToolFormatName)}
_SWITCH_WORDS = {"yes": "true", "on": "true", "no": "false", "off": "false"}
_NEEDS_RESTART = ("host", "port")
VARIABLES = {f"TREADLE_{key.upper()}": key for key in _TYPES if key not in _TABLES}


class Config:
    """The sources of the settings, kept so that they can be read again."""

    def __init__(
        self, path: Path, flags: Table | None = None, environment: Mapping[str, str] = os.environ
    ) -> None:
        self.path = path
        self._overrides = _from_environment(environment) | {
            key: _checked(key, value, _TYPES[key], f"--{key.replace('_', '-')}")
            for key, value in (flags or {}).items()
            if value not in (None, [])
        }
        self.settings = self._parse(self._text())
        _require_key(self.settings, self.settings.host)

    def reload(self) -> Table:
        """Change `settings` in place, or raise and change nothing."""
        fresh = self._parse(self._text())
        for host in (self.settings.host, fresh.host):
            _require_key(fresh, host)
        differing = [key for key in _TYPES if getattr(fresh, key) != getattr(self.settings, key)]
        changed = [key for key in differing if key not in _NEEDS_RESTART]
        for key in changed:
            setattr(self.settings, key, getattr(fresh, key))
        return {"changed": changed, "needs_restart": [k for k in differing if k not in changed]}

    def edit(self, change: Callable[[Any], object]) -> None:
        """Change the file, keeping its comments, and reload it."""
        self.reload()  # A file that is already bad is left for its author to mend.
        document = tomlkit.parse(self._text())
        change(document)
        text = tomlkit.dumps(document)
        self._parse(text)
        target = self.path.resolve()  # It may be a link into somebody's dotfiles.
        try:
            target.parent.mkdir(parents=True, exist_ok=True)
            with tempfile.NamedTemporaryFile(dir=target.parent, delete=False) as draft:
                draft.write(text.encode())
            Path(draft.name).replace(target)
        except OSError as error:
            raise UserError(f"cannot write {self.path}: {error.strerror}") from None
        self.reload()

    def _text(self) -> str:
        try:
            data = self.path.read_bytes()
            is_wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
            return re.sub(r"\r\n?", "\n", data.decode("utf-16" if is_wide else "utf-8-sig"))
        except FileNotFoundError:
            return ""
        except OSError as error:
            raise UserError(f"cannot read {self.path}: {error.strerror}") from None
        except UnicodeDecodeError:
            raise UserError(f"cannot read {self.path}: save it as UTF-8") from None

    def _parse(self, text: str) -> Settings:
        try:
            table = tomllib.loads(text)
        except tomllib.TOMLDecodeError as error:
            raise UserError(f"{self.path}: {error}{_syntax_hint(text, error)}") from None
        except (RecursionError, ValueError):
            raise UserError(f"{self.path}: a value is nested too deeply or is too long") from None
        settings = Settings(**_checked_table(table, _TYPES, f"{self.path}: ") | self._overrides)
        _unify_spellings(settings, f"{self.path}: ")
        return settings


def _unify_spellings(settings: Settings, where: str) -> None:
    """A folder is one model, under the first of its spellings. The others become its aliases."""
    first: dict[str, str] = {}
    ids = {name: first.setdefault(normal_name(name), name) for name in settings.named}
    tables: dict[str, ModelSettings] = {}
    for name, own in settings.model.items():
        if ids[name] in tables:
            table = f'{where}model."{_shown(name)}"'
            raise UserError(f"{table} is a second table for that folder; merge them")
        tables[ids[name]] = own
    settings.models, settings.model = [ids[name] for name in settings.models], tables
    others = {name: model for name, model in ids.items() if name != model}
    settings.aliases = others | {alias: ids[name] for alias, name in settings.aliases.items()}


def _shown(key: str) -> str:
    return key if key.isprintable() else repr(key)


def _suggestion(word: str, choices: Iterable[str]) -> str:
    near = difflib.get_close_matches(word.lower().replace("-", "_"), list(choices), 1)
    return f"; did you mean {near[0]}?" if near else ""


def _require_key(settings: Settings, host: str) -> None:
    if settings.api_key is None and not is_loopback(host):
        raise UserError(
            f"other machines can reach {_shown(host)}, so it needs an API key; "
            "set api_key in config.toml, or TREADLE_API_KEY"
        )


def _from_environment(environment: Mapping[str, str]) -> Table:
    found: Table = {}
    for variable, key in VARIABLES.items():
        if text := environment.get(variable):
            value = [each.strip() for each in text.split(",")] if key in _LISTS else text
            found[key] = _checked(key, value, _TYPES[key], variable)
    return found


def _checked_table(table: object, types: Table, where: str) -> Table:
    checked: Table = {}
    for key, value in _as_table(table, where.removesuffix(".")).items():
        if key not in types:
            hint = _suggestion(key, types) or f"; the keys here are {', '.join(types)}"
            if key in _TYPES:
                hint = "; move it above the first [table]"
            raise UserError(f"{where}{_shown(key)} is not a setting{hint}")
        checked[key] = _checked(key, value, types[key], where + key)
    return checked


def _as_table(value: object, label: str) -> Table:
    if not isinstance(value, dict):
        raise UserError(f'{label} must be a table, [model."NAME"]; to serve one, list it in models')
    return cast(Table, value)


def _checked(key: str, value: object, kind: Any, label: str) -> Any:
    """`label` is how the person spelt `key`: as a flag, a variable or a place in the file."""
    if key == "model":
        tables = _checked("", _as_table(value, label), dict[Name, Any], label)
        return {
            name: ModelSettings(**_checked_table(own, _MODEL_TYPES, f'{label}."{_shown(name)}".'))
            for name, own in tables.items()
        }
    try:
        if isinstance(value, str):
            value = _interpreted(key, value, kind)
        return msgspec.convert(value, kind, strict=False)
    except ValueError as error:
        complaint = str(error).replace("`", "").replace(" | null", "")
        complaint = re.sub("matching regex '.*'", "in UTF-8, with no control character", complaint)
        if words := _WORDS.get(key):
            complaint += _suggestion(str(value), words) or f"; use {', '.join(words)}"
        raise UserError(f"{label}: {complaint}") from None


def _interpreted(key: str, text: str, kind: Any) -> object:
    if kind is SizeOrZero or Size in (kind, *get_args(kind)):
        return parse_size(text)
    if kind in (bool, bool | None):
        return _SWITCH_WORDS.get(text.lower(), text)
    return [text] if key in _LISTS else text.lower() if key == "log_level" else text


def _syntax_hint(text: str, error: tomllib.TOMLDecodeError) -> str:
    """Names the key, but never repeats the value, which may be the API key."""
    place = re.search(r"at line (\d+)", str(error))
    line = text.split("\n")[int(place[1]) - 1 if place else -1]
    if any(quote in line for quote in "\u201c\u201d\u2018\u2019"):
        return '; use straight quotes (")'
    if "\xa0" in line:
        return "; that line has a no-break space"
    if bare := re.match(r"\s*([\w-]+)\s*=\s*[^\s\"'\[{]", line):
        return f'; if {bare[1]} is text or a size, put it in quotes, as in "8GiB"'
    if re.match(r"\s*[^\"'=]*[/*]", line):
        return "; put a name that has / or * in quotes"
    return ""

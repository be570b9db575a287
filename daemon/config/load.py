"""Settings from flags, the environment and config.toml, in that order of precedence."""

import difflib
import os
import re
import tomllib
import unicodedata
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, cast, get_args, get_origin

import msgspec

from ...launchd.files import replace_file
from ...models.partition import Split
from ...models.pooler import Pooling
from ..errors import UserError
from ..units import parse_size
from . import limits
from .aliases import printable_key, resolve_names
from .editing import edited
from .nodes import check_rdma_devices, clean_key, node_list, with_cluster_flags
from .presets import tables_of_flags
from .settings import (
    OWN_TEMPLATE_VARIABLES,
    Effort,
    LogLevel,
    ModelSettings,
    Name,
    Settings,
    Size,
    SizeOrZero,
    TemplateFile,
    ToolFormatName,
    is_loopback,
)

Table = dict[str, Any]
_TYPES = {field.name: field.type for field in msgspec.structs.fields(Settings)}
_MODEL_TYPES = {field.name: field.type for field in msgspec.structs.fields(ModelSettings)}
_MODEL_TYPES["chat_template"] = str  # The file's name, until it has been read.
# What Ollama and other servers call some keys.
_OTHER_NAMES = {
    "from": "base",
    "model": "base",
    "adapter": "lora",
    "adapter_path": "lora",
    "system_prompt": "system",
    "instructions": "system",
    "temp": "temperature",
    "repeat_penalty": "repetition_penalty",
    "num_predict": "max_tokens",
    "stop_sequences": "stop",
    "think": "reasoning_effort",
    "enable_thinking": "chat_template_kwargs",
    "template": "chat_template",
    "num_ctx": "context",
    "max_model_len": "context",
}
_TABLES = ("aliases", "model")
_LISTS = [key for key, kind in _TYPES.items() if get_origin(kind) is list]
_CHOICES = {
    "log_level": get_args(LogLevel),
    "tool_format": get_args(ToolFormatName),
    "pooling": get_args(Pooling),
    "split": get_args(Split),
    "reasoning_effort": get_args(Effort),
}
_BOOLEANS = {"yes": "true", "on": "true", "no": "false", "off": "false"}
_NEEDS_RESTART = ("host", "port")
VARIABLES = {f"TREADLE_{key.upper()}": key for key in _TYPES if key not in _TABLES}


class Config:
    """The sources of the settings, kept so that they can be read again."""

    def __init__(
        self, path: Path, flags: Table | None = None, environment: Mapping[str, str] = os.environ
    ) -> None:
        self.path, flags = path, dict(flags or {})
        self._lora_flags: list[str] = flags.pop("lora", None) or []
        self._cluster_flags = {
            key: _checked(key, value, _MODEL_TYPES[key], f"--{key}")
            for key in ("nodes", "split")
            if (value := flags.pop(key, None))
        }
        self._overrides = _from_environment(environment) | {
            key: _checked(key, value, _TYPES[key], f"--{key.replace('_', '-')}")
            for key, value in flags.items()
            if value not in (None, [])
        }
        self._newline = "\n"  # The file's own line ending, which an edit keeps.
        self._applied = self._read()  # The text behind `settings`, or None if there was no file.
        self._templates: dict[str, TemplateFile] = {}  # Only a reload reads their files again.
        self.settings = self._parse(self._applied or "")
        _require_key(self.settings, self.settings.host)

    def reload(self) -> Table:
        """Change `settings` in place, or raise and change nothing."""
        text = self._read()
        if text is None and self._applied:
            raise UserError(f"{self.path} is missing; for the defaults, save an empty file there")
        templates, self._templates = self._templates, {}
        try:
            return self._apply(text or "")
        except UserError:
            self._templates = templates
            raise

    def edit(self, change: Callable[[Any], object]) -> None:
        """Make one change to the file and to `settings`. Other edits still wait for a reload."""
        applied, saved = self._applied or "", self._read()
        if saved is None:  # A file with this change alone would drop the rest at the next start.
            saved = applied
        new_saved, new_applied = self._changed(saved, change), self._changed(applied, change)
        if new_saved != saved:
            data = new_saved.replace("\n", self._newline).encode()
            try:
                replace_file(self.path.resolve(), data, 0o600)  # It may be a link into dotfiles.
            except OSError as error:
                raise UserError(f"cannot write {self.path}: {error.strerror}") from None
        self._apply(new_applied)

    def keys_naming(self, name: str) -> list[str]:
        """The settings that name a model by exactly this name."""
        table = self._table(self._applied or "")
        names = {"models": table.get("models", ()), "draft": [table.get("draft")]}
        names |= {f'aliases."{key}"': [each] for key, each in table.get("aliases", {}).items()}
        for model, own in table.get("model", {}).items():
            names[f'model."{model}"'] = [model]
            names |= {f'model."{model}".{key}': [own.get(key)] for key in ("base", "draft")}
        return [key for key in names if name in names[key]]

    def _changed(self, text: str, change: Callable[[Any], object]) -> str:
        self._parse(text)  # A file that is already bad is left for the user to fix.
        self._parse(text := edited(text, change))
        return text

    def _apply(self, text: str) -> Table:
        fresh = self._parse(text)
        for host in (self.settings.host, fresh.host):
            _require_key(fresh, host)
        differing = [key for key in _TYPES if getattr(fresh, key) != getattr(self.settings, key)]
        changed = [key for key in differing if key not in _NEEDS_RESTART]
        for key in changed:
            setattr(self.settings, key, getattr(fresh, key))
        self._applied = text
        return {"changed": changed, "needs_restart": [k for k in differing if k not in changed]}

    def _read(self) -> str | None:
        try:
            with self.path.open(encoding="utf-8-sig") as file:
                text = file.read((most := limits.CONFIG_CHARACTERS) + 1)
                if len(text) > most:
                    raise UserError(f"{self.path} is longer than {most:,} characters")
                self._newline = "\r\n" if file.newlines == "\r\n" else "\n"
                return text
        except FileNotFoundError:
            return None
        except OSError as error:
            raise UserError(f"cannot read {self.path}: {error.strerror}") from None
        except UnicodeDecodeError:
            raise UserError(f"cannot read {self.path}: save it as UTF-8") from None

    def _table(self, text: str) -> Table:
        try:
            table = tomllib.loads(text)
        except tomllib.TOMLDecodeError as error:
            hint = _lookalike_hint(text, str(error))
            raise UserError(f"{self.path} is not valid TOML: {error}{hint}") from None
        except (RecursionError, ValueError):
            raise UserError(f"{self.path}: a value is nested too deeply or is too long") from None
        table = _checked_table(table, _TYPES, f"{self.path}: ") | self._overrides
        if self._lora_flags:
            given = tables_of_flags(self._lora_flags, table.get("models", []))
            tables = table.setdefault("model", {})
            for name, keys in _checked("model", given, None, "--lora").items():
                tables[name] = tables.get(name, {}) | keys
        if self._cluster_flags:
            table["model"] = with_cluster_flags(table, self._cluster_flags)
        return table

    def _parse(self, text: str) -> Settings:
        table, where = self._table(text), f"{self.path}: "
        for name, own in table.get("model", {}).items():
            check_rdma_devices(own, f'{where}model."{printable_key(name)}".rdma_devices')
            if "chat_template" in own:
                label = f'{where}model."{printable_key(name)}".chat_template'
                own["chat_template"] = self._template(own["chat_template"], label)
        return Settings(**resolve_names(table, where))

    def _template(self, file: str, label: str) -> TemplateFile:
        from .template_file import read_template  # Importing Jinja would slow every command.

        if not file or "{{" in file or "{%" in file or not file.isprintable():
            raise UserError(f"{label} must name a file that holds the template")
        if file not in self._templates:
            path = self.path.parent / os.path.expanduser(file)  # noqa: PTH111
            try:
                self._templates[file] = read_template(path)
            except ValueError as error:
                raise UserError(f"{label}: cannot use {path}: {error}") from None
        return self._templates[file]


def _suggestion(word: str, choices: Iterable[str]) -> str:
    near = difflib.get_close_matches(word.lower().replace("-", "_"), list(choices), 1)
    return f"; did you mean {near[0]}?" if near else ""


def _lookalike_hint(text: str, fault: str) -> str:
    """TextEdit curls quotes, and web pages have other spaces. The line itself may hold a key."""
    place = re.search(r"at line (\d+), column", fault)
    line = text.split("\n")[int(place[1]) - 1 if place else -1]
    for each in line:
        if not each.isascii() and unicodedata.category(each) in ("Pi", "Pf", "Zs", "Cf"):
            name = f"U+{ord(each):04X} {unicodedata.name(each, '')}"
            return f"; that line has {name}, so type it again with plain quotes and spaces"
    return ""


def _require_key(settings: Settings, host: str) -> None:
    if settings.api_key is None and not is_loopback(host):
        raise UserError(
            f"other machines can reach {printable_key(host)}, so it needs an API key; "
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
            raise UserError(
                f"{where}{printable_key(key)} is not a setting{_hint(key, value, types)}"
            )
        checked[key] = _checked(key, value, types[key], where + key)
    return checked


def _hint(key: str, value: object, types: Table) -> str:
    """For a key that is not among `types`."""
    if (meant := _OTHER_NAMES.get(key.lower())) in types:
        return f"; did you mean {meant}?"
    if key in _TYPES:
        return "; move it above the first [table]"
    if key in _MODEL_TYPES:
        return ' here; put it under [model."NAME"]'
    if suggestion := _suggestion(key, types):
        return suggestion
    if isinstance(value, dict) and types is _MODEL_TYPES:
        return '; a name with a dot needs quotes, as in [model."qwen3.5"]'
    return f"; the keys here are {', '.join(types)}"


def _as_table(value: object, label: str) -> Table:
    if not isinstance(value, dict):
        raise UserError(f'{label} must be a table, [model."NAME"]; to serve one, list it in models')
    return cast(Table, value)


def _checked(key: str, value: object, kind: Any, label: str) -> Any:
    """`label` is how the user spelt `key`: as a flag, a variable or a place in the file."""
    if key == "model":
        tables = _checked("", _as_table(value, label), dict[Name, Any], label)
        return {
            name: _checked_table(own, _MODEL_TYPES, f'{label}."{printable_key(name)}".')
            for name, own in tables.items()
        }
    try:
        if isinstance(value, str):
            value = _parse_text(key, value, kind)
        if key == "chat_template_kwargs":
            value = _template_variables(value)
        value = msgspec.convert(value, kind, strict=False)
        if key == "image_hosts":
            _check_hosts(cast(list[str], value))
        return node_list(cast(list[str], value)) if key == "nodes" else value
    except (ValueError, msgspec.DecodeError) as error:
        message = str(error).replace("`", "").replace(" | null", "")
        message = re.sub("matching regex '.*'", "in UTF-8, with no control character", message)
        if choices := _CHOICES.get(key):
            message += _suggestion(str(value), choices) or f"; use {', '.join(choices)}"
        raise UserError(f"{label}: {message}") from None


def _parse_text(key: str, text: str, kind: Any) -> object:
    if kind is SizeOrZero or Size in (kind, *get_args(kind)):
        return parse_size(text)
    if kind in (bool, bool | None):
        return _BOOLEANS.get(text.lower(), text)
    if key == "gpu_share" and text.endswith("%"):
        return float(text.removesuffix("%")) / 100
    if key in (*_LISTS, "stop", "nodes"):
        return [text]
    if key == "api_key":
        return text.strip()  # As a header's value is.
    if key == "cluster_key":
        return clean_key(text)
    return text.lower() if key in ("log_level", "reasoning_effort", "split") else text


def _check_hosts(hosts: list[str]) -> None:
    """One that no URL's host can equal would be ignored."""
    for host in hosts:
        if re.search(r"[\s/*@,]|^[^:]*:[^:]*$|\]:", host):
            raise ValueError(f"{host!r} is not a host alone; leave out any scheme, port, path or *")


def _template_variables(value: object) -> Table:
    """As a request's JSON would give them. Other servers' flags take them as JSON text."""
    text = value if isinstance(value, str) else msgspec.json.encode(value)
    variables = msgspec.json.decode(text, type=Table)
    if reserved := sorted(OWN_TEMPLATE_VARIABLES & variables.keys()):
        raise ValueError(f"it cannot set {reserved[0]}")
    return variables

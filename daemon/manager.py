"""What the owner can do to a daemon and its files, apart from how the commands arrive."""

import os
import shlex
from collections.abc import Callable
from importlib import metadata
from typing import Any

import msgspec
import structlog
import tomlkit
import trio

from ..models.config import CheckpointError, Json
from ..scheduler.protocol import ClearCache
from . import metrics
from .config.addresses import model_id
from .config.load import Config
from .config.paths import Paths
from .config.settings import ModelSettings, Settings, normal_name
from .disk_cache import clear_disk, describe_disk
from .errors import RequestError, UserError
from .generation.context import RequestContext
from .hub import local, removal
from .hub.names import LATEST
from .hub.ollama_names import is_ollama_name
from .hub.suggestions import suggestions_for
from .inventory import inspect_model, list_models
from .logs import apply_log_settings
from .overview import describe_models, describe_requests
from .workers.client import LoadedModel
from .workers.registry import Registry
from .workers.tasks import Task
from .workers.upgrade import RUNNING_VERSION

_CACHE_FIELDS = (
    "kv_budget",
    "kv_bytes_allocated",
    "kv_bytes_in_use",
    "kv_bytes_cached",
    "pages_in_use",
    "prompt_tokens",
    "cached_tokens",
    "disk_restored_tokens",
    "disk_read_bytes",
    "disk_written_bytes",
    "disk_misses",
    "disk_failed_writes",
)
_log = structlog.get_logger()


class Manager:
    def __init__(self, registry: Registry, config: Config, paths: Paths, url: str) -> None:
        self._registry, self._config, self._paths, self._url = registry, config, paths, url
        self._catalog, self._settings = registry.catalog, config.settings
        self._resolver = registry.resolver
        self._version = metadata.version("treadle")

    def status(self) -> Json:
        registry, models = self._registry, self._registry.statuses()
        return {
            "pid": os.getpid(),
            "version": self._version,
            "build": RUNNING_VERSION,
            "url": self._url,
            "started_at": registry.created,
            "phase": registry.phase,
            "trouble": registry.trouble,
            "memory_budget": registry.budget,
            "reserved_bytes": sum(model["reserved_bytes"] for model in models),
            "models": models + registry.outages(),
        }

    def requests(self) -> Json:
        return {"requests": describe_requests(self._registry)}

    def activity(self) -> Json:
        """From memory alone, so it is cheap to ask for every second."""
        return {"status": self.status(), **self.requests(), "history": metrics.recent.history()}

    def cancel(self, name: str) -> Json:
        for model in self._registry.loaded.values():
            if request := model.cancel(name):
                return {"cancelled": request}
        for context, (_, scope) in self._registry.awaiting_model.items():
            if name.endswith(context.id):
                scope.cancel()
                return {"cancelled": context.id}
        raise RequestError(f"no request {name} is under way", status=404, code="request_not_found")

    async def cache(self) -> Json:
        statuses = {name: model.status() for name, model in self._registry.loaded.items()}
        models = [
            {"id": name} | {key: status[key] for key in _CACHE_FIELDS}
            for name, status in statuses.items()
        ]
        return {"models": models, "disk": await self._disk()}

    async def clear_cache(self, name: str | None) -> Json:
        # A model that has since been deleted may still have pages on disk.
        if name is not None and name not in [each["id"] for each in (await self._disk())["models"]]:
            name = await self._resolver.resolve_for_control(name)
        models = [each for each in self._registry.loaded.values() if name in (None, each.name)]
        for model in models:
            if isinstance(model, LoadedModel):
                model.processor.clear_caches()
            model.call(ClearCache())
            await model.calls_answered()
        answer = await trio.to_thread.run_sync(clear_disk, self._paths, name)
        cleared = dict.fromkeys([*(model.name for model in models), *answer["cleared"]])
        return answer | {"cleared": list(cleared)}

    async def config(self) -> Json:
        settings = msgspec.to_builtins(self._settings)
        for key in ("api_key", "cluster_key"):
            settings[key] = settings[key] and "(hidden)"
        for table in settings["model"].values():
            table["chat_template"] = table["chat_template"] and table["chat_template"]["path"]
        return {"path": str(self._config.path), "settings": settings}

    async def reload(self) -> Json:
        before = self._registry.adapter_keys()
        try:
            outcome = self._config.reload()
        except UserError as error:
            message = f"{error} (the settings are unchanged)"
            raise RequestError(message, code="bad_config") from None
        self._apply_settings()
        if refused := await self._registry.reload_adapters():
            outcome["refused_adapters"] = refused
        after = self._registry.adapter_keys()
        if loaded := [name for name, key in after.items() if key != before.get(name)]:
            outcome["loaded_adapters"] = loaded
        await self._registry.settings_applied()
        _log.info("config reloaded", **outcome)
        return outcome

    async def models(self) -> Json:
        rows = await trio.to_thread.run_sync(list_models, self._catalog.named, self._settings)
        states = {status["id"]: status["state"] for status in self._registry.statuses()}
        refused = self._registry.refused_adapters()
        for row in rows:
            row["state"] = states.get(row["base"] or row["id"], row["state"])
            if row["id"] in refused:
                row["state"] = "refused"
        return {"models": rows}

    async def detailed_models(self) -> Json:
        rows = (await self.models())["models"]
        details = await describe_models([row["id"] for row in rows], self._registry, self._settings)
        return {"models": [row | details[row["id"]] for row in rows]}

    async def suggestions(self) -> Json:
        try:
            backend, budget = await self._registry.measured_device()
        except CheckpointError as error:
            raise RequestError(f"cannot measure this machine: {error}", status=503) from None
        models = suggestions_for(budget, has_gpu=backend != "cpu")
        return {"backend": backend, "memory_bytes": budget, "models": models}

    async def resolve(self, name: str | None) -> Json:
        """The `id` of the weights that a name means, and whether they are on this machine."""
        if not name:
            name = model = await self._resolver.resolve(None)
        elif _is_hub_id(name := await self._catalog.spelling(name)) and (
            name not in await self._catalog.names()
        ):
            name = model = model_id(name)  # An alias such as "*" must not stand in for it.
        else:
            model = await self._resolver.resolve_for_control(name)
        try:
            is_here = model in self._registry.hosts or await trio.to_thread.run_sync(
                local.find, model
            )
        except CheckpointError as error:
            raise RequestError(str(error), param="model", status=404) from None
        return {"name": name, "id": model, "is_here": bool(is_here)}

    async def inspect(self, name: str) -> Json:
        budget, name = self._registry.budget, await self._without_latest(name)
        found = await trio.to_thread.run_sync(inspect_model, name, self._settings, budget)
        if reason := self._registry.refused_adapters().get(self._settings.aliases.get(name, name)):
            found |= {"supported": False, "reason": f"its adapter is refused: {reason}"}
        return found

    async def load(self, context: RequestContext, model: str, task: Task | None = None) -> Json:
        """Given a task, a model for another is refused."""
        if task:
            await self._resolver.check_task(await self._resolver.resolve_for_control(model), task)
        name = await self._resolver.resolve_for_control(model)
        await self._registry.acquire(name, context)
        self._catalog.loaded_by_control[name] = None
        status = self._registry.hosts[name].status()
        return status | {"name": await self._catalog.served_name_for_control(model)}

    async def unload(self, model: str) -> Json:
        name = await self._resolver.resolve_for_control(model)
        was_loaded = name in self._registry.hosts
        await self._registry.unload(name, "asked to")
        return {"id": name, "was_loaded": was_loaded}

    async def pin(self, context: RequestContext | None, model: str, *, pinned: bool) -> Json:
        name = await self._resolver.resolve_for_control(model)
        if pinned:  # First, so that a model that cannot be loaded is not pinned.
            await self._registry.acquire(name, context)

        is_change = self._settings.of_model(name).pinned != pinned

        def change(document: Any) -> None:
            if key := _table_key(document, name):
                document["model"][key]["pinned"] = pinned
            elif pinned or is_change:
                tables = document.setdefault("model", tomlkit.table(is_super_table=True))
                tables[name] = {"pinned": pinned}

        self._edit(change)
        return {"id": name, "pinned": pinned}

    async def alias(self, alias: str, model: str | None) -> Json:
        """No model removes the alias."""
        name = model and await self._catalog.served_name_for_control(model)
        if not name and alias not in self._settings.aliases:
            raise RequestError(f"there is no alias {alias!r}", param="alias", status=404)
        if not name and (keys := self._config.keys_naming(alias)):
            message = f"{alias!r} is used in {', '.join(keys)}; change that and reload first"
            raise RequestError(message, param="alias", status=409)
        if name and alias in (*await self._catalog.models(), *self._settings.presets):
            raise RequestError(f"{alias!r} is a model's own name", param="alias", status=409)

        def change(document: Any) -> None:
            aliases = document.setdefault("aliases", {})
            if name:
                aliases[alias] = name
            else:
                aliases.pop(alias, None)

        self._edit(change)
        return {"alias": alias, "model": name}

    async def remove(self, name: str) -> Json:
        settings, name = self._settings, await self._without_latest(name)
        if base := settings.presets.get(name):
            message = f"{name} is a preset of {base}; take its table out of config.toml and reload"
            raise RequestError(message, param="model", status=409)
        model = settings.aliases.get(name, name)
        if normal_name(model) != normal_name(name) and not await _is_stored(name):
            drop = _command("alias", name, "--remove")
            message = f"{name} is an alias of {model}; {drop} removes the alias"
            if await _is_stored(model):
                message += f", and then {_command('rm', model)} deletes the model"
            raise RequestError(message, param="model", status=409)
        known = [name, *self._catalog.named, *self._registry.hosts]
        removed = await trio.to_thread.run_sync(_removed_with, name, known)
        for each in removed:
            if steps := _steps_to_release(each, settings):
                message = f"{each} is still in the settings; first {', '.join(steps)}"
                raise RequestError(message, param="model", status=409)
        for each in removed:
            if await _is_stored(each):
                await self._registry.unload(each, "being removed")
        try:
            freed = await trio.to_thread.run_sync(removal.remove, name)
        except CheckpointError as error:
            raise RequestError(f"cannot remove {name}: {error}", param="model") from None
        _log.info("model removed", model=name, freed_bytes=freed)
        for each in removed:
            self._forget(each)
        return {"id": name, "freed_bytes": freed}

    async def _without_latest(self, name: str) -> str:
        """Ollama's listings add the tag. It stays if it names a repository's GGUF file."""
        return await self._catalog.spelling(name) if name.endswith(LATEST) else name

    def _forget(self, name: str) -> None:
        self._catalog.loaded_by_control.pop(name, None)

        def change(document: Any) -> None:
            key = _table_key(document, name)
            own = key and document["model"][key]
            if own in ({}, {"pinned": False}) and "#" not in own.as_string():  # No comment is lost.
                del document["model"][key]

        if self._settings.model.get(name) == ModelSettings():  # Left behind by `unpin`.
            self._edit(change)

    def _edit(self, change: Callable[[Any], None]) -> None:
        self._config.edit(change)
        self._apply_settings()

    def _apply_settings(self) -> None:
        apply_log_settings(self._settings)
        self._registry.apply_settings()

    async def _disk(self) -> Json:
        return await trio.to_thread.run_sync(describe_disk, self._paths, self._settings)


def _table_key(document: Any, name: str) -> str | None:
    """How config.toml spells the model's own table, if it has one."""
    keys = (key for key in document.get("model", ()) if normal_name(key) == normal_name(name))
    return next(keys, None)


def _steps_to_release(name: str, settings: Settings) -> list[str]:
    """What must be done before a model can be removed."""
    aliases = [
        alias
        for alias, model in settings.aliases.items()
        if model == name and normal_name(alias) != normal_name(name)  # Not a mere spelling.
    ]
    is_named = name in settings.at_start
    steps = ["take it out of `models` or the daemon's arguments"] if is_named else []
    presets = [preset for preset, base in settings.presets.items() if base == name]
    steps += [f"take the preset {preset} out of config.toml" for preset in presets]
    if settings.of_model(name).pinned:
        steps.append(f"run {_command('unpin', name)}")
    return steps + [f"run {_command('alias', alias, '--remove')}" for alias in aliases]


def _is_hub_id(name: str) -> bool:
    return "/" in name and not name.startswith(("/", "~")) and not is_ollama_name(name)


def _command(*words: str) -> str:
    return f"`treadle models {shlex.join(words)}`"


def _removed_with(removed: str, names: list[str]) -> list[str]:
    return [name for name in dict.fromkeys(names) if removal.is_removed_with(name, removed)]


async def _is_stored(name: str) -> bool:
    """Whether it is in the Hugging Face cache."""
    return bool(await trio.to_thread.run_sync(local.stored_path, name))

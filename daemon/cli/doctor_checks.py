"""The checks of `treadle doctor`. They are apart from the command, being slow to import."""

import sys
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

from ...launchd.job import ServiceError
from ...launchd.managers import find_manager
from ...models.child_process import ChildError
from ...models.config import CheckpointError
from ...models.verdict import Verdict, read_verdicts
from ...scheduler.probe_messages import Diagnose, Diagnosis, MemoryEstimate
from ..config.load import Config
from ..config.nodes import node_list
from ..config.paths import find_paths, socket_path_error
from ..config.settings import Settings
from ..errors import RequestError, UserError
from ..http.server import listen_on_port
from ..hub import local
from ..subprocesses import run_child
from ..units import format_size
from ..workers.budget import Reservation, admit
from ..workers.drafter import DrafterSearch
from . import client
from .client import Json
from .node import node_status

_DIAGNOSIS_SECONDS = 900  # CUDA compiles every kernel on first use.
_SLOW_LINK_SECONDS = 0.01
_KERNEL_FIX = "replies stay right but come slower; upgrade treadle and MLX, and report this line"


class Finding(NamedTuple):
    check: str
    detail: str
    fix: str | None = None  # Only a problem has one.


def run_checks(nodes: list[str]) -> tuple[list[Finding], list[Verdict]]:
    """And the verdicts that are kept, or else that of a race on a random model."""
    path = find_paths().config
    try:
        settings = Config(path).settings
        findings = [Finding("config", f"{path} is {'valid' if path.exists() else 'absent'}")]
    except UserError as error:
        settings = Settings()
        findings = [Finding("config", str(error), "correct it, then run `treadle config check`")]
    daemon = None
    try:
        daemon = client.get("/status")
    except client.NoDaemonError:
        detail, _, fix = (socket_path_error(find_paths().socket) or "not running; ").rpartition(
            "; "
        )
        findings.append(Finding("daemon", detail, fix or None))
    except UserError as error:
        findings.append(Finding("daemon", str(error), "run `treadle service restart`"))
    verdicts = read_verdicts(find_paths().verdicts)
    machine, own = _machine(settings, races=not verdicts)
    findings = [
        *findings,
        *(_daemon(daemon) if daemon else ()),
        _port(settings, daemon),
        _service(daemon or node_status()),
        *machine,
        *_models_of_other_names(settings),
        *_links(nodes, settings, daemon),
    ]
    return findings, [own] if own else verdicts


def _daemon(status: Json) -> Iterator[Finding]:
    if client.is_other_build(status):
        yield Finding("daemon", client.OTHER_BUILD, client.RESTART)
    elif status["trouble"]:
        yield Finding("daemon", status["trouble"], "if it lasts, see `treadle logs --level error`")
    else:
        yield Finding("daemon", f"healthy, pid {status['pid']}")
    for model in status["models"]:
        if model.get("warning"):
            yield Finding("kernels", f"{model['id']}: {model['warning']}", _KERNEL_FIX)


def _port(settings: Settings, daemon: Json | None) -> Finding:
    if daemon:
        return Finding("port", f"treadle has {daemon['url']}")
    try:
        listen_on_port(settings.host, settings.port).close()
    except UserError as error:
        fix = f"see what has it with `lsof -i :{settings.port}`, or set host or port in config.toml"
        return Finding("port", str(error), fix)
    return Finding("port", f"{settings.host}:{settings.port} is free")


def _service(daemon: Json | None) -> Finding:
    for system in (False, True):
        with suppress(ServiceError):
            manager, flag = find_manager(system=system), " --system" if system else ""
            if not manager.path.exists():
                continue
            if not manager.is_active():
                fix = None if daemon else f"run `treadle service start{flag}`"
                return Finding("service", "installed, but stopped", fix)
            if not daemon and not system:  # A system service may have another user's socket.
                fix = "see `treadle logs --level error`, then run `treadle service install` again"
                return Finding("service", "started, but the daemon does not answer", fix)
            return Finding("service", f"running under {manager.name}")
    return Finding("service", "not installed")


def _links(given: list[str], settings: Settings, daemon: Json | None) -> Iterator[Finding]:
    """To the nodes that are given, or else to those of config.toml and of the running daemon."""
    try:
        nodes = node_list(given)
    except ValueError as error:
        raise UserError(f"--nodes: {error}") from None
    if not nodes:
        nodes += (node for own in settings.model.values() for node in own.nodes or ())
        models: list[Json] = daemon["models"] if daemon else []
        nodes += (rank["host"] for model in models for rank in model.get("ranks", [])[1:])
    for address in dict.fromkeys(nodes):
        from ..cluster.survey import visit

        try:
            machine, speed = visit(address, settings.cluster_key, times_link=True)
        except UserError as error:
            fix = "run this version's `treadle node` there, with the same cluster_key"
            yield Finding("link", str(error), fix)
            continue
        assert speed
        detail = (
            f"{address}: {1000 * speed.round_trip_seconds:.2f} ms there and back, "
            f"{format_size(int(speed.bytes_per_second))} a second; "
            f"{machine.backend}, with a budget of {format_size(machine.budget)}"
        )
        is_slow = speed.round_trip_seconds > _SLOW_LINK_SECONDS
        yield Finding("link", detail, "use a cable, not Wi-Fi or a VPN" if is_slow else None)


def _on_nodes(name: str, estimate: MemoryEstimate, settings: Settings, budget: int) -> Finding:
    from ..cluster.survey import inspect_ranks

    try:
        found = inspect_ranks(estimate, settings.of_model(name), budget, settings.cluster_key, name)
    except UserError as error:
        return Finding("model", f"{name}: {error}", "mend its links")
    if found["fits"]:
        return Finding("model", f"{name} fits its nodes")
    return Finding("model", f"{name} does not fit its nodes", "see `treadle models inspect`")


def _machine(settings: Settings, *, races: bool) -> tuple[list[Finding], Verdict | None]:
    try:
        diagnosis = _diagnose(races=races)
    except ChildError as error:
        fix = "reinstall treadle; on a Mac, use an arm64 Python"
        return [Finding("back end", str(error), fix)], None
    return [*_back_end(diagnosis), *_memory(settings, diagnosis.memory_bytes)], diagnosis.verdict


def _back_end(diagnosis: Diagnosis) -> Iterator[Finding]:
    detail = f"MLX {diagnosis.mlx_version} runs a model on {diagnosis.backend}"
    if diagnosis.backend == "cpu" and sys.platform == "darwin":
        yield Finding("back end", detail, "run on Apple silicon, outside a virtual machine")
    else:
        yield Finding("back end", detail, diagnosis.warning)
    if not diagnosis.kernels:
        yield Finding("kernels", "none are in use")
    for layers, failure in diagnosis.kernels.items():
        result = failure or "each agrees with its plain version"
        yield Finding("kernels", f"{layers}: {result}", failure and _KERNEL_FIX)


def _diagnose(*, races: bool) -> Diagnosis:
    (diagnosis,) = run_child(
        "scheduler.worker.probe",
        Diagnose(races),
        Diagnosis,
        label="running a tiny model on MLX",
        timeout=_DIAGNOSIS_SECONDS,
    )
    return diagnosis


def _memory(settings: Settings, machine_bytes: int) -> Iterator[Finding]:
    budget = settings.memory_budget or machine_bytes
    detail = f"the budget is {format_size(budget)} of {format_size(machine_bytes)}"
    yield Finding("memory", detail, "lower memory_budget" if budget > machine_bytes else None)
    others: list[Reservation] = []
    for name in settings.resident:
        kv_cache = settings.of_model(name).kv_cache
        try:
            if not (folder := local.find(name)):
                yield _missing(name)
                continue
            if (estimate := DrafterSearch(name, folder, settings).choose().estimate).reason:
                raise CheckpointError(estimate.reason)
            if settings.of_model(name).nodes:
                yield _on_nodes(name, estimate, settings, budget)
                continue
            admit(budget, own := Reservation.of(name, estimate, kv_cache), others)
        except CheckpointError as error:
            yield _unusable(name, error)
        except RequestError as error:
            detail, _, fix = str(error).rpartition("; ")
            yield Finding("memory", detail, fix)
        else:
            others.append(replace(own, obstacle="named at start"))
            yield Finding("model", f"{name} fits")


def _models_of_other_names(settings: Settings) -> Iterator[Finding]:
    """Those of presets and aliases, which nothing else opens until a request does."""
    for name in dict.fromkeys(map(settings.base_of, (*settings.presets, *settings.aliases))):
        try:
            if name not in settings.resident and not local.find(name):
                yield _missing(name)
        except CheckpointError as error:
            yield _unusable(name, error)


def _missing(name: str) -> Finding:
    return Finding("model", f"{name} is not here", local.advice_if_missing(name))


def _unusable(name: str, error: CheckpointError) -> Finding:
    return Finding("model", f"{name}: {error}", "correct or remove it in config.toml")

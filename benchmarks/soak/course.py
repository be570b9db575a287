"""The soak from start to verdict."""

import random
import shutil
import tempfile
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import trio
from cases import MODELS, Case, Model, lay_out_models, make_cases, model_settings
from census import Census, growth, take_census
from faults import Faults
from traffic import Ledger, keep_asking
from verdict import judge, replies_by_case

from support.daemons import Daemon, logged, serving
from treadle.cache.layout import Layout
from treadle.models.load import load_model

PROBE = {"PYTHONPATH": str(Path(__file__).with_name("probe"))}
SETTINGS = """
stall_seconds = 6
disk_cache_size = "24MiB"
disk_free_floor = "1MiB"
log_size = "1GiB"
"""
LONGEST_TOKENS = 512


@dataclass(frozen=True)
class Phase:
    share: float
    ends_workers: bool


# A new worker hides what the last one leaked. So the daemon's level is taken after the first phase,
# and the workers' after the third, from when on they stay.
PHASES = (Phase(0.2, True), Phase(0.4, True), Phase(0.15, False), Phase(0.25, False))


def soak(seconds: float, clients: int, seed: int, keep: Path | None) -> list[str]:
    chance, ledger = random.Random(seed), Ledger()
    cases = make_cases(max(48, int(seconds / 3)), chance)
    with tempfile.TemporaryDirectory() as name:
        lay_out_models(folder := Path(name))
        pools = {model: _small_pool(folder, model, seconds) for model in MODELS}
        config = SETTINGS + model_settings(folder, pools)
        with serving(None, config=config, env=PROBE) as daemon:
            try:
                complaints = _strain(daemon, cases, seconds, clients, chance, ledger)
                replies = replies_by_case(daemon.home, ledger)
            finally:
                if keep:
                    shutil.copytree(daemon.home / "logs", keep, dirs_exist_ok=True)
        config = "disk_cache = false\n" + model_settings(folder)
        with serving(None, config=config, env=PROBE) as solitary:
            counts, wrong = judge(solitary, replies)
    _show("replies", counts + ledger.counts)
    if (judged := sum(len(ids) for case in replies.values() for ids in case.values())) != len(
        ledger.replies
    ):
        complaints.append(f"only {judged} of {len(ledger.replies)} replies were recorded")
    return ledger.complaints + wrong + complaints


def _small_pool(folder: Path, model: Model, seconds: float) -> int:
    """A short run needs a tighter one to be sure of preempting."""
    layout = Layout(load_model(folder / model.checkpoint).states)
    return (2 if seconds < 300 else 3) * layout.peak_bytes(LONGEST_TOKENS)


def _strain(
    daemon: Daemon,
    cases: list[Case],
    seconds: float,
    clients: int,
    chance: random.Random,
    ledger: Ledger,
) -> list[str]:
    faults = Faults(daemon, chance)

    async def run(phase: Phase) -> None:
        until = trio.current_time() + phase.share * seconds
        async with trio.open_nursery() as nursery:
            for number in range(clients):
                # Otherwise they would all end up waiting for the slowest model.
                own = [case for case in cases if case.model is MODELS[number % len(MODELS)]]
                luck = random.Random(chance.random())
                nursery.start_soon(keep_asking, daemon.port, own, until, luck, ledger)
            nursery.start_soon(faults.repeat, faults.mild, 2, until)
            if phase.ends_workers:
                nursery.start_soon(faults.repeat, faults.fatal, min(20, seconds / 15), until)

    censuses: list[Census] = []
    for number, phase in enumerate(PHASES, 1):
        trio.run(run, phase)
        censuses.append(take_census(daemon))
        print(f"phase {number} of {len(PHASES)}: {len(ledger.replies):,} replies", flush=True)
    warm, last = censuses[2] | {"daemon": censuses[0]["daemon"]}, censuses[-1]
    for process, holdings in warm.items():
        _show(process, {key: f"{n:,} to {last[process][key]:,}" for key, n in holdings.items()})
    exercised = _exercised(daemon) | {
        f.__name__: faults.struck[f.__name__] for f in faults.fatal + faults.mild
    }
    _show("exercised", exercised)
    return [
        *growth(warm, last),
        *(f"the soak never exercised {what}" for what, times in exercised.items() if not times),
        *(f"{name} holds pages at rest" for name, own in last.items() if own.get("pages_in_use")),
        *_logged_faults(daemon, faults.struck),
    ]


def _exercised(daemon: Daemon) -> dict[str, int]:
    models = daemon.control.get("/status").json()["models"]
    keys = ("preemptions", "cached_tokens", "drafted_tokens", "accepted_tokens")
    events = ("disk cache hit", "disk cache miss", "disk cache cannot write")
    return {key: sum(model[key] for model in models) for key in keys} | {
        event: len(logged(daemon.home, event)) for event in events
    }


def _logged_faults(daemon: Daemon, struck: Counter[str]) -> list[str]:
    """A worker that crashes costs no reply, so only the log shows it."""
    deaths = logged(daemon.home, "worker died")
    errors = [each for each in logged(daemon.home, level="error") if each not in deaths]
    complaints = [f"logged: {each}" for each in errors]
    if len(deaths) > struck["kill_worker"] + struck["freeze_worker"]:
        complaints.append(f"workers died unprovoked: {Counter(each['cause'] for each in deaths)}")
    return complaints


def _show(title: str, figures: dict) -> None:
    print(f"{title}: {'; '.join(f'{key} {value}' for key, value in figures.items())}", flush=True)

"""Several models under one memory budget."""

import threading
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
import trio

from support.checkpoints import copy_checkpoint
from support.daemons import INSTALLED, eventually, is_gone, logged, serving
from treadle.daemon.errors import RequestError, UserError
from treadle.daemon.serving import hub, slot
from treadle.daemon.serving.budget import Admission, Tenant, admit
from treadle.daemon.serving.inspection import Needs
from treadle.daemon.serving.registry import Registry
from treadle.daemon.settings import Settings

pytestmark = pytest.mark.xdist_group("residence")
# The weights are small beside these, so two models fit and three do not.
BUDGET = 'memory_budget = "100 MiB"\nkv_cache = "40MiB"\n'
ENDLESS = {"max_tokens": 20_000, "stream": True, "extra_body": {"ignore_eos": True}}


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    root = tmp_path_factory.mktemp("residence")
    options = {"max_position_embeddings": 30_000}
    return {name: str(copy_checkpoint("llama", root / name, **options)) for name in "abc"}


@pytest.fixture(scope="module")
def module_daemon(faults):
    with serving(None, command=[INSTALLED], env=faults) as daemon:
        yield daemon


@pytest.fixture
def daemon(module_daemon, folders):
    module_daemon.settings = BUDGET + "".join(f'aliases.{k} = "{v}"\n' for k, v in folders.items())
    module_daemon.configure(module_daemon.settings)
    yield module_daemon
    module_daemon.configure("")
    for folder in folders.values():
        module_daemon.control.post("/models/unload", json={"model": folder}).raise_for_status()


def ask(daemon, model, **options):
    return daemon.client.completions.create(model=model, prompt="a", **{"max_tokens": 2} | options)


def loaded(daemon):
    return {model["id"][-1]: model for model in daemon.control.get("/status").json()["models"]}


def test_many_requests_load_a_model_once_and_the_least_recent_is_evicted(daemon, folders):
    loads = len(logged(daemon.home, "model ready"))
    with ThreadPoolExecutor(6) as threads:
        assert len(list(threads.map(lambda name: ask(daemon, name), "ababab"))) == 6
    assert len(logged(daemon.home, "model ready")) == loads + 2
    before = loaded(daemon)
    assert before["a"]["worker_pid"] != before["b"]["worker_pid"]
    ask(daemon, "a")
    ask(daemon, "c")
    assert loaded(daemon).keys() == {"a", "c"}
    assert is_gone(before["b"]["worker_pid"])
    assert logged(daemon.home, "model unloaded", reason=f"evicted for {folders['c']}")
    status = daemon.ask("status")
    assert 80 * 2**20 < status["reserved_bytes"] <= status["memory_budget"] == 100 * 2**20


def test_pinned_and_busy_models_stay(daemon, folders):
    assert daemon.ask("models", "pin", "a") == {"id": folders["a"], "pinned": True}
    pinning = (daemon.home / "config.toml").read_text()
    with ask(daemon, "b", **ENDLESS):
        eventually(lambda: loaded(daemon)["b"]["running"])
        daemon.configure("idle_seconds = 0.01\n" + pinning)
        with pytest.raises(openai.InternalServerError, match=r"100\.0 MiB") as refusal:
            ask(daemon, "c")
        assert f"{folders['a']} is pinned and holds 4" in refusal.value.message
        assert f"{folders['b']} is busy and holds 4" in refusal.value.message
    eventually(lambda: loaded(daemon).keys() == {"a"})
    # Even so short a time-out does not end between a model's loading and its request.
    assert ask(daemon, "b").usage.completion_tokens
    daemon.run("models", "unpin", "a")
    eventually(lambda: not loaded(daemon))


def test_a_model_that_cannot_fit_is_refused_before_loading(daemon, folders):
    daemon.configure(daemon.settings + f'[model."{folders["a"]}"]\nkv_cache = "1GiB"')
    loads = len(logged(daemon.home, "model ready"))
    complaint = daemon.run("models", "load", "a", status=1).stderr
    assert "1.0 GiB of cache), and the memory budget is 100.0 MiB" in complaint
    assert len(logged(daemon.home, "model ready")) == loads
    assert daemon.http.get("/health").status_code == 200


def test_unloading_waits_for_streams_but_not_for_requests_that_never_began(daemon, folders):
    worker = daemon.ask("models", "load", folders["a"])["worker_pid"]
    with pytest.raises(openai.BadRequestError):
        ask(daemon, "a", logit_bias={"99999": 1})
    for _ in range(20):
        daemon.send_raw("/v1/completions", {"model": "a", "prompt": "a", "stream": True}).close()
    eventually(lambda: not daemon.control.get("/requests").json()["requests"])
    (daemon.home / "slow").touch()
    stream = ask(daemon, "a", **ENDLESS | {"max_tokens": 200})
    with ThreadPoolExecutor() as threads:
        unloading = threads.submit(daemon.ask, "models", "unload", "a")
        eventually(lambda: loaded(daemon)["a"]["state"] == "unloading")
        (daemon.home / "slow").unlink()
        assert list(stream)[-1].choices[0].finish_reason == "length"
        assert unloading.result()["was_loaded"]
    assert is_gone(worker)


def test_aliases_are_kept_in_the_config_with_its_comments(daemon, folders):
    daemon.configure("# Mine.\n" + daemon.settings)
    daemon.run("models", "alias", "claude-*", "a")
    daemon.run("models", "alias", "claude-haiku-*", "./b", cwd=folders["b"][:-1])
    assert (daemon.home / "config.toml").read_text().startswith("# Mine.\n")
    assert ask(daemon, "claude-haiku-9").model == "claude-haiku-9"
    assert loaded(daemon).keys() == {"b"}
    rows = {row["id"]: row for row in daemon.ask("models", "list")["models"]}
    assert rows[folders["a"]]["aliases"] == ["a", "claude-*"]
    assert (rows[folders["a"]]["state"], rows[folders["b"]]["state"]) == ("on disk", "ready")
    assert daemon.client.models.retrieve("claude-opus").id == "claude-opus"
    daemon.run("models", "alias", "claude-*", "--remove")
    with pytest.raises(openai.NotFoundError):
        ask(daemon, "claude-opus")


def test_unpinning_finds_a_table_under_another_spelling(daemon, folders):
    daemon.configure(f'models = ["{folders["a"]}"]\n[model."{folders["a"]}/"]\npinned = true')
    ask(daemon, folders["a"] + "/")
    assert [(name, model["pinned"]) for name, model in loaded(daemon).items()] == [("a", True)]
    daemon.run("models", "unpin", folders["a"])
    assert not loaded(daemon)["a"]["pinned"]


def test_a_client_that_leaves_during_a_load_is_in_the_log(daemon):
    def departures():
        return len(logged(daemon.home, "request", outcome="cancelled"))

    before = departures()
    (daemon.home / "hold-loading").touch()
    try:
        with daemon.send_raw("/v1/completions", {"model": "a", "prompt": "a"}):
            eventually(lambda: loaded(daemon))
        eventually(lambda: departures() == before + 1)
    finally:
        (daemon.home / "hold-loading").unlink()


def test_a_folder_that_does_not_answer_ends_the_start(monkeypatch):
    released = threading.Event()
    monkeypatch.setattr(hub, "find", lambda _: released.wait(60))
    monkeypatch.setattr(slot, "_READ_SECONDS", 0.01)

    async def start():
        async with trio.open_nursery() as nursery:
            with pytest.raises(UserError, match="macOS keeps services out"):
                await Registry(Settings(models=["/Volumes/disk/m"]), nursery).start()

    monkeypatch.setattr(slot.Slot, "examine", None)  # The first look at the folder comes before it.
    trio.run(start)
    released.set()


def test_models_named_at_start_share_the_memory_evenly_and_pinned_ones_follow(folders):
    pinning = f'[model."{folders["c"]}"]\npinned = true\nkv_cache = "1MiB"'
    with serving(folders["a"], folders["b"], "--memory-budget=90MiB", config=pinning) as daemon:
        eventually(lambda: loaded(daemon).get("c", {}).get("state") == "ready")
        first, second, _ = loaded(daemon).values()
        assert first["kv_budget"] == pytest.approx(second["kv_budget"], abs=2)
        assert first["kv_budget"] == pytest.approx(30 * 2**20, rel=0.05)


NEEDS = Needs(True, None, 1000, 1, 100, "cpu", 0, 0)


@pytest.mark.parametrize(
    ("kv_cache", "budget", "admission"),
    [
        (None, 5000, Admission(1000, [])),
        (None, 3199, Admission(599, ["old"])),
        (None, 1100, Admission(100, ["old", "new"])),
        (500, 3500, Admission(500, [])),
        (500, 3499, Admission(500, ["old"])),
    ],
)
def test_no_more_is_evicted_than_is_needed(kv_cache, budget, admission):
    tenants = [Tenant("old", 1000, None), Tenant("new", 1000, None)]
    assert admit("m", NEEDS, kv_cache, budget, tenants) == admission


@pytest.mark.parametrize(("obstacle", "status"), [("busy", 503), ("pinned", 400)])
def test_only_a_refusal_that_may_pass_invites_a_retry(obstacle, status):
    with pytest.raises(RequestError) as refusal:
        admit("m", NEEDS, None, 2000, [Tenant("other", 1000, obstacle)])
    assert refusal.value.status == status

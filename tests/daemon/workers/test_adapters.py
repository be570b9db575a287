"""LoRA adapters in a running daemon: reloads, refusals, caches and a worker's death."""

import os
import shutil
import signal

import openai
import pytest

from support.adapters import adapter_folder, adapter_reference, random_factors, write_adapter
from support.checkpoints import change_json
from support.daemons import eventually, serving
from support.hub import mock_hub
from treadle.daemon.cli.options import with_full_path
from treadle.daemon.hub import local
from treadle.models.config import CheckpointError

PROMPT = adapter_reference("llama")["prompt"]


def tables(daemon, **adapters):
    return "".join(
        f'[model.{name}]\nbase = "{daemon.model}"\nlora = "{source}"\n'
        for name, source in adapters.items()
    )


def scores(daemon, model):
    options = {"max_tokens": 0, "echo": True, "logprobs": 0}
    reply = daemon.client.completions.create(model=model, prompt=PROMPT, **options)
    return reply.choices[0].logprobs.token_logprobs[1:]


def merged(name):
    return pytest.approx(adapter_reference(name)["prompt_logprobs"], abs=2e-4)


def complete(daemon, model, max_tokens=1, **options):
    return daemon.client.completions.create(
        model=model,
        prompt=PROMPT,
        max_tokens=max_tokens,
        temperature=0,
        extra_body={"ignore_eos": True},
        **options,
    )


def cached(daemon, model):
    return complete(daemon, model).usage.prompt_tokens_details.cached_tokens


def copies(daemon):
    return len(list(daemon.home.glob("cache/adapters/*")))


def test_a_reload_adds_adapters_whose_caches_follow_their_content(treadled, tmp_path):
    before = treadled.status()
    same, scaled = (shutil.copytree(adapter_folder("llama"), tmp_path / n) for n in "ab")
    change_json(scaled / "adapter_config.json", lora_alpha=1)
    treadled.configure(tables(treadled, one=adapter_folder("llama"), same=same, scaled=scaled))
    complete(treadled, treadled.model)
    assert [cached(treadled, name) for name in ("one", "same", "scaled")] == [0, 64, 0]
    assert scores(treadled, "same") == merged("llama")
    assert scores(treadled, "scaled") != merged("llama")
    status = treadled.status()
    assert [(a["state"], a["rank"]) for a in status["adapters"]] == [("ready", 4)] * 3
    size = status["adapters"][0]["weight_bytes"]
    assert status["reserved_bytes"] - before["reserved_bytes"] == 2 * size > 0
    card = treadled.http.get("/v1/models/one").json()
    assert (card["parent"], card["lora"]) == (treadled.model, True)
    treadled.configure("")
    after = treadled.status()
    assert (after["reserved_bytes"], copies(treadled)) == (before["reserved_bytes"], 0)
    assert after["worker_pid"] == before["worker_pid"]


def test_a_stream_keeps_its_adapter_through_a_change_and_a_crash(treadled, tmp_path):
    folder = shutil.copytree(adapter_folder("llama"), tmp_path / "tuned")
    treadled.configure(config := tables(treadled, tuned=folder))
    expected = complete(treadled, "tuned", 60).choices[0].text
    treadled.hold_replies(2)
    stream = complete(treadled, "tuned", 60, stream=True)
    text = next(stream).choices[0].text
    shutil.copytree(adapter_folder("llama-patterns"), folder, dirs_exist_ok=True)
    treadled.configure(config)
    assert (copies(treadled), treadled.status()["running"]) == (2, 1)
    os.kill(treadled.status()["worker_pid"], signal.SIGKILL)
    treadled.release_replies()
    assert text + "".join(each.choices[0].text for each in stream) == expected
    assert scores(treadled, "tuned") == merged("llama-patterns")
    eventually(lambda: copies(treadled) == 1)


def test_a_refused_adapter_takes_nothing_else_down(treadled, tmp_path):
    wide = write_adapter(tmp_path, random_factors({"model.layers.0.mlp.up_proj": (128, 96)}))
    config = tables(treadled, wide=wide, good=adapter_folder("llama"), gone="./nowhere")
    (treadled.home / "config.toml").write_text(config)
    said = treadled.run("config", "reload").stdout
    assert "The adapter of wide is refused: it was made for another base" in said
    assert f"gone is refused: {treadled.home}/nowhere does not exist" in said
    with pytest.raises(openai.BadRequestError, match=r"cannot serve wide.* is 128 x 96"):
        complete(treadled, "wide")
    assert scores(treadled, "good") == merged("llama")
    assert [each["state"] for each in treadled.status()["adapters"]] == [
        "refused",
        "ready",
        "refused",
    ]
    assert (treadled.http.get("/health").status_code, copies(treadled)) == (200, 1)
    rows = {row["id"]: row["state"] for row in treadled.control.get("/models").json()["models"]}
    assert (rows["wide"], rows["good"]) == ("refused", "ready")
    assert "not supported: its adapter is refused: it was" in treadled.run("show", "wide").stdout
    assert f"Adapter: {adapter_folder('llama')}" in treadled.run("show", "good").stdout
    for name in "llama", "llama-patterns":
        shutil.copytree(adapter_folder(name), wide, dirs_exist_ok=True)
        assert treadled.run("config", "reload").stdout.startswith("Changed: the adapter of wide.")
        assert scores(treadled, "wide") == merged(name)
    assert treadled.run("config", "reload").stdout.startswith("Changed: nothing.")


def test_a_missing_folder_that_reads_as_a_hub_id_is_named_as_both(treadled):
    treadled.configure(tables(treadled, tuned="adapters/sql"))
    both = f"{treadled.home}/adapters/sql does not exist, so adapters/sql was taken for a Hugging"
    with pytest.raises(openai.BadRequestError, match=both):
        complete(treadled, "tuned")


def test_one_that_could_not_be_copied_is_served_once_it_can_be(treadled):
    treadled.configure("")
    eventually(lambda: not copies(treadled))
    shutil.rmtree(in_the_way := treadled.home / "cache" / "adapters", ignore_errors=True)
    in_the_way.parent.mkdir(exist_ok=True)
    in_the_way.touch()
    treadled.configure(tables(treadled, tuned=adapter_folder("llama")))
    with pytest.raises(openai.InternalServerError, match=str(in_the_way)) as refusal:
        complete(treadled, "tuned")
    assert refusal.value.status_code == 503
    in_the_way.unlink()
    assert scores(treadled, "tuned") == merged("llama")


def test_an_adapters_folder_is_not_taken_for_a_model(monkeypatch):
    monkeypatch.chdir(adapter_folder("llama").parent)
    assert with_full_path("llama") == "llama"
    with pytest.raises(CheckpointError, match="it is a LoRA adapter; serve it with"):
        local.find(with_full_path("./llama"))


def test_one_that_the_memory_budget_cannot_hold_is_refused(treadled, tmp_path):
    huge = write_adapter(
        tmp_path, random_factors({"model.layers.0.mlp.up_proj": (4096, 4096)}, 256)
    )
    treadled.configure('memory_budget = "6MiB"\n' + tables(treadled, huge=huge))
    with pytest.raises(openai.BadRequestError, match="raise memory_budget"):
        complete(treadled, "huge")
    assert complete(treadled, treadled.model).usage.completion_tokens == 1


def test_the_flag_takes_a_hub_id_and_pages_come_back_from_disk(tiny):
    with (
        mock_hub({"owner/tuned": adapter_folder("llama")}) as hub,
        serving(tiny, "--lora", "tuned=owner/tuned", "--kv-cache", "64MiB", env=hub.env) as daemon,
    ):
        assert daemon.status()["adapters"][0]["state"] == "ready"
        first, requests = complete(daemon, "tuned", 8), hub.requests
        daemon.control.post("/models/unload", json={"model": daemon.model}).raise_for_status()
        again = complete(daemon, "tuned", 8)
        assert again.choices[0].text == first.choices[0].text
        assert (again.usage.prompt_tokens_details.cached_tokens, hub.requests) == (64, requests)
        assert (cached(daemon, daemon.model), scores(daemon, "tuned")) == (0, merged("llama"))

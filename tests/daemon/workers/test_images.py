"""Images through a real daemon and its workers: crashes, restarts and the memory budget."""

import base64
import io
import json
import os
import re
import shutil
import signal

import numpy as np
import openai
import pytest
from PIL import Image

from support.checkpoints import FIXTURES, change_json, copy_checkpoint
from support.daemons import eventually, logged, serving

pytestmark = pytest.mark.xdist_group("worker-images")
WORDS = "look at this one and that picture " * 4
ROOM = 2**20  # For one small cache, but not for another model as well.


@pytest.fixture(scope="module")
def daemon(tmp_path_factory, faults):
    folder = tmp_path_factory.mktemp("images") / "model"
    shutil.copytree(FIXTURES / "towers" / "qwen3_5", folder)
    text = json.loads((folder / "config.json").read_text())["text_config"]
    change_json(folder / "config.json", text_config=text | {"max_position_embeddings": 30_000})
    with serving(folder, config='disk_free_floor = "0"', env=faults) as daemon:
        yield daemon


def turn(seed):
    pixels = np.random.default_rng(seed).integers(256, size=(48, 64, 3), dtype=np.uint8)
    Image.fromarray(pixels).save(file := io.BytesIO(), "png")
    url = f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"
    parts = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": WORDS}]
    return {"role": "user", "content": parts}


def ask(daemon, *messages, salt="", **fields):
    own = {"ignore_eos": True, "cache_salt": salt, "return_token_ids": True}
    return daemon.chat(messages=list(messages), seed=0, extra_body=own, **fields)


def tokens_in(chunks):
    return [token for each in chunks for choice in each.choices for token in ids_of(choice)]


def ids_of(choice):
    return getattr(choice, "token_ids", None) or []


def test_the_tower_has_memory_only_from_the_first_image_and_shortens_no_context(daemon):
    daemon.chat()
    before = daemon.status()
    assert before["tower_bytes"] == before["encoded_images"] == 0
    ask(daemon, turn(0))
    after = daemon.status()
    assert after["reserved_bytes"] - before["reserved_bytes"] == after["tower_bytes"] > 0
    assert after["kv_bytes_granted"] < before["kv_bytes_granted"]
    assert (after["context_limit"], after["encoded_images"]) == (before["context_limit"], 1)
    assert logged(daemon.home, "request")[-1]["image_tokens"] == 48
    assert (
        f'treadle_encoded_images_total{{model="{daemon.model}"}} 1'
        in daemon.http.get("/metrics").text
    )


def test_a_conversation_encodes_each_image_once_whatever_the_number_of_choices(daemon):
    before, messages = daemon.status()["encoded_images"], []
    for seed in (1, 2, 3):
        ask(daemon, *messages, turn(seed), n=2)
        messages += turn(seed), {"role": "assistant", "content": "a picture"}
        assert daemon.status()["encoded_images"] == before + seed
    ask(daemon, turn(4))
    assert logged(daemon.home, "request")[-1]["cache_miss"].startswith("another image at token")


def test_after_a_reload_old_images_come_from_disk_without_their_pixels(daemon):
    messages = [turn(10), {"role": "assistant", "content": "yes"}, turn(11)]
    ask(daemon, *messages)
    daemon.control.post("/models/unload", json={"model": daemon.model}).raise_for_status()
    messages += {"role": "assistant", "content": "no"}, {"role": "user", "content": "and now"}
    restored, status = ask(daemon, *messages), daemon.status()
    assert restored.usage.prompt_tokens_details.image_tokens == 96
    assert status["tower_bytes"] == status["encoded_images"] == 0  # Any pixels would take room.
    assert tokens_in([restored]) == tokens_in([ask(daemon, *messages, salt="cold")])


def test_an_image_at_a_prompts_end_is_not_encoded_again_after_a_reload(daemon):
    message = turn(14)
    message["content"] = [message["content"][1], message["content"][0]]
    first = ask(daemon, message)
    daemon.control.post("/models/unload", json={"model": daemon.model}).raise_for_status()
    again, status = ask(daemon, message), daemon.status()
    assert tokens_in([again]) == tokens_in([first])
    assert status["tower_bytes"] == status["encoded_images"] == 0
    ask(daemon, message, salt="other")
    assert daemon.status()["encoded_images"] == 1


def test_a_workers_death_in_mid_stream_changes_no_token(daemon):
    daemon.configure("disk_cache = false")
    messages, length = [turn(5), {"role": "assistant", "content": "yes"}, turn(6)], 600
    expected = tokens_in([ask(daemon, *messages, salt="whole", max_tokens=length)])
    daemon.hold_replies(50)
    stream, pid = (
        ask(daemon, *messages, max_tokens=length, stream=True),
        daemon.status()["worker_pid"],
    )
    chunks = [next(stream) for _ in range(3)]
    os.kill(pid, signal.SIGKILL)
    daemon.release_replies()
    assert tokens_in([*chunks, *stream]) == expected
    assert len(expected) == length
    assert logged(daemon.home, "request")[-1]["resumptions"] == 1
    assert daemon.status()["encoded_images"] == 2  # The new worker had to ask for both.


def test_the_tower_gives_way_to_a_long_request_and_is_refused_without_room(daemon):
    ask(daemon, turn(7))
    status = daemon.status()
    daemon.configure(f"memory_budget = {status['reserved_bytes'] + ROOM}")
    assert daemon.status()["tower_bytes"] > 0
    daemon.complete([7] * (daemon.status()["context_limit"] - 1), max_tokens=1)
    assert daemon.status()["tower_bytes"] == 0
    ask(daemon, turn(8))
    daemon.configure(f"memory_budget = {status['reserved_bytes']}")
    eventually(lambda: not daemon.status()["tower_bytes"])
    with pytest.raises(openai.BadRequestError, match="no room for its vision tower"):
        ask(daemon, turn(9))
    later = {"role": "assistant", "content": "yes"}, {"role": "user", "content": "and now"}
    assert ask(daemon, turn(9), *later).usage.completion_tokens
    assert not daemon.status()["sees"]
    daemon.configure(f"memory_budget = {status['reserved_bytes'] + ROOM}")
    long = {"role": "system", "content": WORDS * 60}  # Most of the context.
    # A new image is refused before a stream begins, and a known one once it is asked for.
    for seed, stream in (15, True), (15, False):
        with pytest.raises(openai.BadRequestError) as refusal:
            ask(daemon, long, turn(seed), stream=stream)
        assert refusal.value.code == "context_length_exceeded"
    most, sent = map(int, re.findall(r"(\d+) tokens", refusal.value.body["message"]))
    assert most < sent < daemon.status()["context_limit"]
    repeats = 60 * most // sent - 8
    fitting = ask(daemon, {"role": "system", "content": WORDS * repeats}, turn(15))
    assert most - sent // 5 < fitting.usage.prompt_tokens <= most
    assert daemon.chat().usage.completion_tokens


def test_a_tower_gives_way_to_another_model_and_then_evicts_it(daemon, tmp_path):
    def loaded():
        return {each["id"]: each for each in daemon.control.get("/status").json()["models"]}

    other = str(copy_checkpoint("qwen3_5", tmp_path / "other"))
    settings = f'aliases.other = "{other}"\nmodel."{daemon.model}".pinned = true\n'
    daemon.configure(settings)
    ask(daemon, turn(12))
    daemon.configure(f"memory_budget = {daemon.status()['reserved_bytes'] + ROOM}\n{settings}")
    assert daemon.status()["tower_bytes"] > 0
    daemon.client.completions.create(model="other", prompt="a", max_tokens=1)
    assert [each["tower_bytes"] for each in loaded().values()] == [0, 0]
    ask(daemon, turn(13))
    assert list(loaded()) == [daemon.model]


def test_a_reply_that_needs_its_image_again_waits_for_a_busy_model_to_make_way(daemon, tmp_path):
    def status():
        models = daemon.control.get("/status").json()["models"]
        return next(each for each in models if each["id"] == daemon.model)

    other = str(copy_checkpoint("qwen3_5", tmp_path / "other"))
    settings = (
        f'disk_cache = false\naliases.other = "{other}"\nmodel."{daemon.model}".pinned = true'
    )
    daemon.configure(settings)
    expected = tokens_in([ask(daemon, turn(16), salt="whole", max_tokens=100)])
    daemon.configure(f"memory_budget = {status()['reserved_bytes'] + ROOM}\n{settings}")
    daemon.hold_replies(20)
    stream = ask(daemon, turn(16), max_tokens=100, stream=True)
    chunks = [next(stream) for _ in range(3)]
    endless = {"max_tokens": 100, "stream": True, "extra_body": {"ignore_eos": True}}
    next(busy := daemon.client.completions.create(model="other", prompt="a", **endless))
    assert not status()["tower_bytes"]
    os.kill(status()["worker_pid"], signal.SIGKILL)
    eventually(lambda: logged(daemon.home, "waiting for the vision tower's memory"), 30)
    with pytest.raises(openai.InternalServerError, match="try again"):
        ask(daemon, turn(17))  # One that has not begun can be sent again.
    daemon.release_replies()
    assert tokens_in([*chunks, *stream]) == expected
    assert list(busy)[-1].choices[0].finish_reason == "length"
    assert logged(daemon.home, "model unloaded", model=other)[-1]["reason"].startswith("evicted")

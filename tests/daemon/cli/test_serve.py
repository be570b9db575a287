"""`treadle serve` starting, refusing to start, and stopping."""

import shlex
import signal
import subprocess
import sys
import time

import httpx
import openai
import pytest

from support.checkpoints import change_json, copy_checkpoint
from support.daemons import COMMAND, environment, eventually, is_gone, logged, serving, short_home

DEEP_LOOPS = "{% for a in b %}a" * 25 + "{% endfor %}" * 25
# The tests themselves may run under nohup.
UNDO_NOHUP = """
import os, signal, sys
signal.signal(signal.SIGHUP, signal.SIG_DFL)
os.execvp(sys.argv[1], sys.argv[1:])
"""


def refusal(*arguments, home=None):
    with short_home() as own_home:
        result = subprocess.run(
            [*COMMAND, "serve", "--port", "0", *map(str, arguments)],
            env=environment(home or own_home),
            capture_output=True,
            text=True,
            timeout=120,
        )
    (line,) = result.stderr.splitlines()
    assert (result.returncode, result.stdout) == (1, "")
    return line


def truncate(path):
    path.write_bytes(path.read_bytes()[:-100])


@pytest.mark.parametrize(
    ("damage", "complaint"),
    [
        (lambda folder: (folder / "config.json").unlink(), "has no config.json"),
        (lambda folder: truncate(folder / "config.json"), "cannot read"),
        (lambda folder: truncate(folder / "model.safetensors"), "model.safetensors is truncated"),
        (lambda folder: (folder / "model.safetensors").unlink(), "has no model.safetensors"),
        (lambda folder: truncate(folder / "tokenizer.json"), "tokenizer.json"),
        (lambda folder: (folder / "chat_template.jinja").write_text("{% if"), "not valid Jinja"),
        (lambda folder: (folder / "chat_template.jinja").write_text("{{" + "(" * 3000), "nested"),
        (lambda folder: (folder / "chat_template.jinja").write_text(DEEP_LOOPS), "nested"),
        (lambda folder: change_json(folder / "config.json", model_type="t5"), "'t5' is not"),
        (lambda folder: change_json(folder / "config.json", head_dim=8), "has shape"),
    ],
)
def test_a_broken_checkpoint_gets_one_line(tmp_path, damage, complaint):
    damage(copy_checkpoint("qwen3", tmp_path / "model"))
    assert complaint in refusal(tmp_path / "model")


def test_a_missing_model_gets_one_line(tmp_path):
    assert "does not exist" in refusal(tmp_path / "absent")
    assert "not downloaded" in refusal("nobody/nothing")


def test_a_bad_cache_size_gets_one_line(tiny):
    assert "'lots' is not a size" in refusal(tiny, "--kv-cache", "lots")
    assert "raise --kv-cache" in refusal(tiny, "--kv-cache", "1KiB")


def test_a_second_daemon_takes_neither_port_nor_socket(daemon, tiny):
    same_port = (tiny, "--port", httpx.URL(daemon.url).port)
    assert "port is in use" in refusal(*same_port)
    assert "another treadle is running" in refusal(*same_port, home=daemon.home)
    assert daemon.status()["id"] == daemon.model


def test_the_printed_curl_line_works(tmp_path):
    with serving(copy_checkpoint("qwen3", tmp_path / "it's $HOME")) as daemon:
        (line,) = (line for line in daemon.output.splitlines() if line.startswith("  curl"))
        _, url, _, _, _, data = shlex.split(line)
        assert daemon.http.post(url, content=data).json()["model"] == daemon.model


@pytest.mark.parametrize("stop", [signal.SIGTERM, signal.SIGINT, signal.SIGKILL])
def test_no_worker_outlives_the_daemon(tiny, stop):
    with serving(tiny, "--kv-cache", "64MiB") as daemon:
        worker = daemon.status()["worker_pid"]
        stream = daemon.chat(stream=True, max_tokens=29_000, extra_body={"ignore_eos": True})
        daemon.process.send_signal(stop)
        while stop == signal.SIGINT and daemon.process.poll() is None:  # Ctrl-C, held down.
            daemon.process.send_signal(stop)
            time.sleep(0.005)
        if stop != signal.SIGKILL:
            with pytest.raises(openai.APIError, match="shutting down"):
                list(stream)
            assert daemon.process.wait(30) == 0
            assert "Traceback" not in daemon.output
        eventually(lambda: is_gone(worker))


@pytest.mark.parametrize(("before", "stopped_by"), [([], "SIGHUP"), (["nohup"], "SIGTERM")])
def test_a_hang_up_stops_it_in_order_unless_under_nohup(tiny, before, stopped_by):
    with serving(tiny, command=[sys.executable, "-c", UNDO_NOHUP, *before, *COMMAND]) as daemon:
        stream = daemon.chat(stream=True, max_tokens=29_000, extra_body={"ignore_eos": True})
        daemon.process.send_signal(signal.SIGHUP)
        if before:
            daemon.status()
            daemon.process.terminate()
        with pytest.raises(openai.APIError, match="shutting down"):
            list(stream)
        assert daemon.process.wait(30) == 0
        assert [each["signal"] for each in logged(daemon.home, "stopping")] == [stopped_by]

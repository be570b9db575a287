"""The commands that show and control a running daemon, and `treadle doctor`."""

import json
import os
import pty
import re
import socket
import subprocess
import sys
from importlib import metadata
from pathlib import Path

import openai
import pytest

from support.daemons import INSTALLED, eventually, logged, treadle
from support.scripted import script
from treadle.daemon.control import routes

ENDLESS = {"max_tokens": 29_000, "stream": True, "extra_body": {"ignore_eos": True}}


def test_a_home_too_long_for_a_socket_stops_only_what_needs_a_daemon(env, home):
    env["TREADLE_HOME"] = str(home / ("long" * 30))
    assert json.loads(treadle(env, "models", "list", "--json").stdout) == {"models": []}
    assert "Cleared: nothing" in treadle(env, "cache", "clear").stdout
    assert "set TREADLE_HOME to a shorter path" in treadle(env, "status", status=1).stderr


@pytest.mark.parametrize(
    "command", ["status", "requests", "config reload", "models load x", "top", "chat"]
)
def test_with_no_daemon_a_command_says_how_to_start_one(env, command):
    (line,) = treadle(env, *command.split(), status=1).stderr.splitlines()
    assert "no daemon is running" in line
    assert "treadle serve" in line


def test_the_command_gives_its_version_and_help(env):
    assert treadle(env, "--version").stdout == f"treadle {metadata.version('treadle')}\n"
    assert "Download a model" in treadle(env, "models", "pull", "-h").stdout


def test_socket_commands_import_nothing_heavy(treadled):
    command = [sys.executable, "-X", "importtime", INSTALLED, "status"]
    done = subprocess.run(command, env=treadled.env, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "typer" in imported
    assert not imported & {"mlx", "trio", "quart", "numpy", "rich", "msgspec", "huggingface_hub"}


def test_status_is_the_sockets_answer(treadled):
    # Its counts move for a while after a request, as the worker saves its pages.
    eventually(lambda: treadled.ask("status") == treadled.control.get("/status").json(), 30)
    text = treadled.run("status").stdout
    assert treadled.url in text
    assert re.search(rf"{treadled.model} +ready +{treadled.status()['worker_pid']} ", text)


def test_every_route_is_in_the_manual():
    manual = (Path(__file__).parents[3] / "docs" / "control.md").read_text()
    source = Path(routes.__file__).read_text()
    found = re.findall(r'"(GET|POST|DELETE) (/[^"<]+)', source)
    assert len(found) > 10
    for method, path in found:
        assert f"`{method} {path}" in manual


def test_a_request_is_listed_watched_and_cancelled(treadled):
    (treadled.home / "slow").touch()
    stream = treadled.complete([5, 6], **ENDLESS)
    reply_id, request = next(stream).id, stream.response.headers["x-request-id"]
    (listed,) = treadled.ask("requests", "list")["requests"]
    assert (listed["id"], listed["prompt_tokens"]) == (request, 2)
    assert request in treadled.run("top", "--interval", "0.05").stdout
    eventually(lambda: treadled.ask("top", "--interval", "0.3")["models"][0]["tokens_per_second"])

    assert treadled.ask("requests", "cancel", reply_id) == {"cancelled": request}
    with pytest.raises(openai.APIError, match="cancelled"):
        list(stream)
    assert logged(treadled.home, "request", request=request, outcome="cancelled")
    eventually(lambda: treadled.status()["pages_in_use"] == 0)
    assert "no request" in treadled.run("requests", "cancel", request, status=1).stderr


def test_top_draws_on_a_terminal(treadled):
    ours, theirs = pty.openpty()
    command = [INSTALLED, "top", "--count", "2", "--interval", "0.05"]
    env = treadled.env | {"TERM": "xterm", "COLUMNS": "200"}
    subprocess.run(command, env=env, stdout=theirs, check=True, timeout=120)
    screen = os.read(ours, 2**16).decode()
    os.close(ours)
    os.close(theirs)
    assert screen.count("TOKENS/S") >= 2
    assert "\x1b[2K" in screen  # It erases what it drew before.


def test_a_bad_config_leaves_the_old_one(treadled):
    path = treadled.home / "config.toml"
    path.write_text("idle_seconds = 5\nhost = 'localhost'")
    outcome = treadled.ask("config", "reload")
    assert outcome == {"changed": ["idle_seconds"], "needs_restart": ["host"]}
    path.write_text("idle_seconds = 6\nkernals = false")
    for command in ("reload", "check"):
        assert "did you mean kernels?" in treadled.run("config", command, status=1).stderr
    assert treadled.ask("config", "show")["settings"]["idle_seconds"] == 5


def test_chat_keeps_the_conversation(treadled):
    options = {"temperature": 0, "max_tokens": 8}
    first = treadled.chat("One.", **options).choices[0].message.content
    turns = [("user", "One."), ("assistant", first), ("user", "Two.")]
    messages = [{"role": role, "content": content} for role, content in turns]
    second = treadled.chat(messages=messages, **options).choices[0].message.content
    assert second != treadled.chat("Two.", **options).choices[0].message.content

    treadled.configure('api_key = "not needed on the socket"')
    command = ["chat", "--temperature", "0", "--max-tokens", "8"]
    replies = treadled.run(*command, "--json", input="One.\nTwo.\n/clear\nOne.\n").stdout
    assert [json.loads(line)["content"] for line in replies.splitlines()] == [first, second, first]
    shown = treadled.run(*command, input="One.\n").stdout
    assert all(character in shown for character in first if character.isprintable())


def test_run_can_turn_reasoning_off(actor):
    actor.configure("log_text = true")
    try:
        done = actor.run("run", actor.model, "--no-think", input=script("Brief."))
    finally:
        actor.configure("")
    assert done.stdout == "Brief.\n"
    assert "<think></think>" in str(logged(actor.home, "request")[-1])


def test_doctor_finds_nothing_wrong_with_a_healthy_daemon(treadled, home):
    found = treadle(treadled.env | {"PATH": str(home)}, "doctor").stdout.split("\n\nRace: ")[0]
    checks = {"config", "daemon", "port", "service", "back end", "kernels", "memory"}
    assert {line[6:14].strip() for line in found.splitlines()} == checks


def test_doctor_gives_a_fix_for_each_problem(env, home, tiny):
    with socket.create_server(("127.0.0.1", 0)) as other_server:
        config = f"models = ['{tiny}', 'acme/absent']\nmemory_budget = '1kB'\n"
        (home / "config.toml").write_text(f"{config}port = {other_server.getsockname()[1]}")
        checks = json.loads(treadle(env, "doctor", "--json", status=1).stdout)["checks"]
    fixes = {each["check"]: each["fix"] for each in checks if not each["ok"]}
    assert fixes.keys() == {"port", "memory", "model"}
    assert fixes["model"] == "run `treadle models pull acme/absent`"


def test_doctor_finds_a_preset_or_an_alias_that_leads_nowhere(env, home, tiny):
    config = f"port = 0\naliases = {{local = '{tiny}', moved = '/no/folder'}}\n"
    (home / "config.toml").write_text(f"{config}model.good.base = 'local'\nmodel.bad.base = 'locl'")
    checks = json.loads(treadle(env, "doctor", "--json", status=1).stdout)["checks"]
    assert [each["fix"] for each in checks if not each["ok"]] == [
        "correct that name in config.toml, or run `treadle models pull locl`",
        "correct or remove it in config.toml",
    ]

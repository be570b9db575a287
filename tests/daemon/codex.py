"""The real Codex CLI with a scripted model. It takes minutes, so it runs only when named.

Put `codex` on the PATH (`npm install @openai/codex`), then: pytest tests/daemon/codex.py
"""

import json
import os
import subprocess

from support.scripted import call, script

CONFIG = """\
model_provider = "treadle"
check_for_update_on_startup = false
analytics.enabled = false
feedback.enabled = false
otel = {{ exporter = "none", metrics_exporter = "none" }}
features = {{ plugins = false, apps = false }}

[model_providers.treadle]
name = "treadle"
base_url = "{url}/v1"
wire_api = "responses"
"""


def codex(actor, folder, model, *replies):
    """The items that Codex completed, and its count of tokens."""
    home, project = folder / "home", folder / "project"
    home.mkdir()
    project.mkdir()
    (home / "config.toml").write_text(CONFIG.format(url=actor.url))
    actor.configure(f'aliases = {{ "{model}" = {json.dumps(actor.model)} }}')
    flags = "--json", "--skip-git-repo-check", "--sandbox", "workspace-write", "--model", model
    done = subprocess.run(
        ["codex", "exec", *flags, script(*replies)],
        cwd=project,
        env={"PATH": os.environ["PATH"], "HOME": str(home), "CODEX_HOME": str(home)},
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=280,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    events = [json.loads(line) for line in done.stdout.splitlines()]
    items = {e["item"]["type"]: e["item"] for e in events if e["type"] == "item.completed"}
    return items, events[-1]["usage"]


def test_codex_runs_a_command_and_reads_the_answer(actor, tmp_path):
    command = "<think>Compute it.</think>" + call("exec_command", cmd="echo $((6 * 7))")
    items, usage = codex(actor, tmp_path, "local", command, call("goals__get_goal"), "It is 42.")
    assert items["command_execution"]["aggregated_output"].strip() == "42"
    assert items["agent_message"]["text"] == "It is 42."
    assert usage["cached_input_tokens"] > 0.6 * usage["input_tokens"]


def test_codex_applies_a_patch_from_its_custom_tool(actor, tmp_path):
    patch = '*** Begin Patch\n*** Add File: note.txt\n+oats "é"\n*** End Patch\n'
    replies = call("tool_search", query="goal"), call("apply_patch", input=patch), "Done."
    items, _ = codex(actor, tmp_path, "gpt-5.5", *replies)
    assert (tmp_path / "project" / "note.txt").read_text() == 'oats "é"\n'
    assert items["agent_message"]["text"] == "Done."

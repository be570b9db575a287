"""Getting, loading and removing models, and connecting clients to them."""

import shlex

import pytest
from playwright.sync_api import expect

from support.browser import (
    PHONE,
    button,
    card,
    configure,
    ended,
    field,
    fits_its_window,
    log_in,
    send,
    show,
)
from support.checkpoints import copy_checkpoint
from support.daemons import serving
from support.hub import mock_hub

HUGE = {
    "hidden_size": 2**15,
    "intermediate_size": 2**17,
    "num_hidden_layers": 64,
    "layer_types": None,
}


@pytest.fixture(scope="module")
def hub(tmp_path_factory):
    folder = tmp_path_factory.mktemp("hub")
    repositories = {
        "acme/small": copy_checkpoint("qwen3", folder / "small"),
        "acme/slow": copy_checkpoint("qwen3", folder / "slow"),
        "acme/huge": copy_checkpoint("qwen3", folder / "huge", **HUGE),
        "acme/alien": copy_checkpoint("qwen3", folder / "alien", model_type="<b>alien</b>"),
    }
    with mock_hub(repositories) as hub:
        yield hub


@pytest.fixture(scope="module")
def empty(hub):
    """A daemon with no model. Each test leaves it so."""
    with serving(None, "--kv-cache", "64MiB", env=hub.env) as daemon:
        yield daemon
        assert "Traceback" not in daemon.output


def row(page, name, within="Get a model"):
    return card(page, within).get_by_role("listitem", name=name, exact=True)


def check(page, model):
    field(page, "Model id").fill(model)
    page.keyboard.press("Enter")


def listed(daemon):
    rows = daemon.control.get("/models").json()["models"]
    return [(each["id"], each["state"], each["pinned"]) for each in rows]


def test_with_no_model_the_chat_leads_to_some_that_fit(page, empty):
    log_in(page, empty, "Chat")
    page.get_by_role("link", name="Choose a model").click()
    suggestion = row(page, "SmolLM2-135M-Instruct", "These fit this machine")
    button(suggestion, "Pull").click()
    download = row(page, "Download of SmolLM2-135M-Instruct")
    expect(download.get_by_role("alert")).to_contain_text("no such model")
    page.set_viewport_size(PHONE)
    assert fits_its_window(page)
    button(download, "Dismiss").click()
    expect(download).to_have_count(0)


def test_a_check_says_why_a_model_will_not_do(page, empty):
    log_in(page, empty, "Models")
    check(page, "acme/huge")
    expect(row(page, "huge")).to_contain_text("Does not fit")
    check(page, "acme/alien")
    expect(row(page, "alien")).to_contain_text("<b>alien</b>")
    expect(button(row(page, "alien"), "Pull")).to_have_count(0)
    check(page, "acme/absent")
    expect(page.get_by_role("alert")).to_contain_text("no such model")
    expect(field(page, "Model id")).to_have_value("acme/absent")


def test_a_pull_outlasts_a_reload_and_can_be_cancelled(page, empty, hub, monkeypatch):
    monkeypatch.setattr(hub, "stalls", "model.safetensors")
    log_in(page, empty, "Models")
    check(page, "acme/slow")
    button(row(page, "slow"), "Pull").click()
    download = row(page, "Download of slow")
    expect(download).to_contain_text("model.safetensors")
    page.reload()
    expect(download.get_by_role("progressbar")).to_be_visible()
    button(download, "Cancel").click()
    expect(download).to_have_count(0)
    assert hub.hung_up.wait(60)
    assert listed(empty) == []


def test_a_model_is_pulled_used_pinned_and_removed(page, empty):
    log_in(page, empty, "Models")
    check(page, " acme/small ")
    expect(row(page, "small")).to_contain_text("Fits")
    button(row(page, "small"), "Pull").click()
    model = row(page, "small", "On this machine")
    expect(model).to_contain_text("context · chat")
    expect(card(page, "These fit this machine")).to_have_count(0)
    button(model, "Load").click()
    expect(model).to_contain_text("Loaded")
    button(model, "Pin, to keep it loaded").click()
    expect(model).to_contain_text("Pinned")
    assert listed(empty) == [("acme/small", "ready", True)]

    show(page, "Chat")
    configure(page, max_tokens="2")
    assert send(page, "Hi")["model"] == "acme/small"
    expect(ended(page)).to_contain_text("Cut off")

    show(page, "Models")
    button(model, "Remove").click()
    button(page.get_by_role("dialog"), "Remove").click()
    expect(model.get_by_role("alert")).to_contain_text("first run treadle models unpin")
    button(model, "Unpin").click()
    button(model, "Unload").click()
    expect(button(model, "Load")).to_be_enabled()
    button(model, "Remove").click()
    button(page, "Cancel").click()
    assert listed(empty) == [("acme/small", "on disk", False)]
    button(model, "Remove").click()
    button(page.get_by_role("dialog"), "Remove").click()
    expect(card(page, "On this machine")).to_contain_text("No model yet")
    assert listed(empty) == []


def test_each_clients_settings_are_copied_with_the_address_and_the_model(page, actor):
    log_in(page, actor, "Connect")
    page.set_viewport_size(PHONE)
    expect(page.get_by_role("radio").first).to_be_checked()
    for client in page.get_by_role("radio").all():
        client.press("Space")
        button(page, "Copy code").last.click()
        copied = page.evaluate("navigator.clipboard.readText()")
        assert f":{actor.port}" in copied
        assert fits_its_window(page)
    page.get_by_text("Codex CLI").click()
    expect(card(page, "Clients")).to_contain_text(f'model = "{actor.model}"')
    models = page.get_by_label("Model", exact=True)
    (other,) = models.select_option(index=1)
    assert other != actor.model
    expect(card(page, "Clients")).to_contain_text(f'model = "{other}"')


def test_no_other_models_settings_are_offered_after_a_failure(page, actor):
    log_in(page, actor, "Connect")
    expect(card(page, "Clients")).to_be_visible()
    page.route("**/ui/api/connect?*", lambda route: route.abort(), times=1)
    (other,) = page.get_by_label("Model", exact=True).select_option(index=1)
    expect(page.get_by_role("alert")).to_contain_text("does not answer")
    expect(card(page, "Clients")).to_have_count(0)
    button(page, "Try again").click()
    expect(card(page, "Clients")).to_contain_text(other)


def test_a_folder_is_listed_once_it_has_loaded_with_its_refused_adapter(page, tmp_path):
    name = "my  <i>odd' $(name)"
    folder = copy_checkpoint("qwen3", tmp_path / name)
    with serving(None, "--kv-cache", "64MiB") as daemon:
        log_in(page, daemon, "Models")
        check(page, str(folder))
        button(card(page, "Get a model"), "Load").click()
        expect(row(page, name, "On this machine")).to_contain_text(f"{name}Loaded")

        daemon.configure(f'model.tuned = {{ base = "{folder}", lora = "{tmp_path}" }}')
        page.reload()
        expect(row(page, "tuned", "On this machine")).to_contain_text("Adapter refused")
        show(page, "Connect")
        page.get_by_label("Model", exact=True).select_option(str(folder))
        button(page, "Copy code").first.click()
        assert shlex.split(page.evaluate("navigator.clipboard.readText()"))[-1] == str(folder)

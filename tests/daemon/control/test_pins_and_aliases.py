"""Pinning, aliasing and removing models through the control socket."""

import shutil

import pytest


def test_pin_and_alias_leave_other_edits_for_a_reload(treadled):
    def post(route, **body):
        treadled.control.post(route, json=body).raise_for_status()
        return treadled.control.get("/config").json()["settings"]

    treadled.configure('api_key = "k"')
    (treadled.home / "config.toml").write_text("log_text = true\n")
    post("/models/alias", alias="fast", model=treadled.model)
    settings = post("/models/pin", model="fast")
    assert (settings["api_key"], settings["log_text"]) == ("(hidden)", False)
    assert settings["model"][treadled.model]["pinned"]
    assert post("/config/reload") == settings | {"api_key": None, "log_text": True}


def test_a_table_under_an_alias_takes_effect_and_keeps_its_alias(treadled):
    treadled.configure(f'aliases.fast = "{treadled.model}"\n[model.fast]\npinned = true')
    assert treadled.status()["pinned"]
    assert treadled.control.post("/models/alias", json={"alias": "fast"}).status_code == 409
    treadled.control.post("/models/pin", json={"model": "fast", "pinned": False})
    assert not treadled.status()["pinned"]


def test_the_steps_before_a_removal_name_only_aliases_that_were_written(treadled):
    treadled.configure('aliases.fast = "https://huggingface.co/acme/m"')
    error = treadled.control.post("/models/rm", json={"model": "acme/m"}).json()["error"]
    assert error["message"].endswith("; first run `treadle models alias fast --remove`")


def test_removing_an_alias_as_a_model_says_what_it_is(treadled):
    treadled.configure(f'aliases."my model" = "{treadled.model}"')
    error = treadled.control.post("/models/rm", json={"model": "my model"}).json()["error"]
    assert error["message"] == (
        f"my model is an alias of {treadled.model}; "
        "`treadle models alias 'my model' --remove` removes the alias"
    )


def test_an_alias_that_is_in_use_says_where(treadled):
    treadled.configure(f'aliases = {{a = "{treadled.model}", b = "a"}}\nmodel.terse.base = "a"')
    error = treadled.control.post("/models/alias", json={"alias": "a"}).json()["error"]
    assert error["message"].startswith("""'a' is used in aliases."b", model."terse".base; """)


@pytest.mark.parametrize(
    ("table", "is_kept"),
    [
        ('[model."acme/m"]\npinned = false\n', False),
        ('model."acme/m".pinned = false\n', False),
        ('model = {"acme/m" = {}}\n', False),
        ('[model."acme/m"]\npinned = false\n\n# Names\n\n', True),
    ],
)
def test_a_removal_takes_what_unpin_left_but_no_comment(treadled, tiny, table, is_kept):
    shutil.copytree(tiny, treadled.home / "hub/models--acme--m/snapshots/0")
    treadled.configure(f"{table}# Mine.\n[aliases]\n")
    treadled.run("rm", "acme/m")
    text = (treadled.home / "config.toml").read_text()
    assert text.endswith("# Mine.\n[aliases]\n")
    assert (table in text, "acme/m" in text) == (is_kept, is_kept)

"""config.toml as people type it."""

import re
import tomllib
from pathlib import Path
from typing import get_args

import msgspec
import pytest

from treadle.daemon.config import Config
from treadle.daemon.errors import UserError
from treadle.daemon.settings import ModelSettings, Settings, ToolFormatName
from treadle.daemon.text.formats.detection import FORMATS

MANUAL = (Path(__file__).parents[2] / "docs" / "configuration.md").read_text()


@pytest.fixture
def read(tmp_path):
    def read(text, encoding="utf-8", flags=None, **environment):
        (tmp_path / "config.toml").write_bytes(text.encode(encoding))
        return Config(tmp_path / "config.toml", flags, environment)

    return read


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_any_editor_will_do(read, encoding, newline):
    settings = read(f'port = 1{newline}models = ["~/é"]{newline}', encoding).settings
    assert (settings.port, settings.models) == (1, ["~/é"])


@pytest.mark.parametrize(
    ("text", "size"),
    [
        ('"8GB"', 8 * 10**9),
        ('"8 GiB"', 2**33),
        ('"8\xa0GiB"', 2**33),
        ('"1.5g"', 15 * 10**8),
        ("4096", 4096),
    ],
)
def test_sizes(read, text, size):
    settings = read(f"log_size = {text}\n[model.m]\nkv_cache = {text}").settings
    assert settings.log_size == settings.of_model("m").kv_cache == size


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("kv-cache = 1", "kv-cache is not a setting; did you mean kv_cache?"),
        ("prot = 1", "did you mean port?"),
        ("[model.m]\npined = true", 'model."m".pined is not a setting; did you mean pinned?'),
        ("[model.m]\nport = 1", "move it above the first [table]"),
        ('model = "a/b"', "list it in models"),
        ("port = 70000", "port: Expected int <= 65535"),
        ('kernels = "perhaps"', "kernels: Expected bool"),
        ('kv_cache = "lots"', "kv_cache: 'lots' is not a size; write it like 8GiB"),
        ("kv_cache = 8GB", "if kv_cache is text or a size, put it in quotes"),
        ("host = \u201clocalhost\u201d", "use straight quotes"),
        ("[aliases]\nclaude-* = 'm'", "put a name that has / or * in quotes"),
        ('log_level = "warn"', "did you mean warning?"),
        ('model.m.tool_format = "qwen_xml"', "did you mean qwen-xml?"),
        ("idle_seconds = nan", "idle_seconds: Expected float"),
        ('host = "0.0.0.0"', "needs an API key"),
    ],
)
def test_a_mistake_is_named(read, text, complaint):
    with pytest.raises(UserError, match=re.escape(complaint)):
        read(text)


def test_every_tool_format_can_be_named():
    assert set(get_args(ToolFormatName)) == set(FORMATS)


def test_flags_beat_the_environment_which_beats_the_file(read):
    text, variables = "port = 1\nkernels = true", {"TREADLE_PORT": "2", "TREADLE_KERNELS": "off"}
    assert read(text, flags={"port": 0}, **variables).settings.port == 0
    settings = read(text, flags={"port": None}, **variables).settings
    assert (settings.port, settings.kernels) == (2, False)
    with pytest.raises(UserError, match="TREADLE_PORT: Expected int"):
        read("", TREADLE_PORT="x")


def test_a_models_own_table_beats_the_top_level(read):
    text = 'models = ["named"]\nkv_cache = 5\nidle_seconds = 7\n[model.own]\nkv_cache = 6'
    of_model = read(text).settings.of_model
    assert [of_model(name).kv_cache for name in ("own", "other")] == [6, 5]
    assert [of_model(name).idle_seconds for name in ("named", "other")] == [0, 7]


def test_a_folder_is_one_model_however_it_is_spelt(read, monkeypatch):
    monkeypatch.setenv("HOME", "/home/a")
    text = 'aliases.x = "/home/a/m"\n[model."~/m"]\nkv_cache = 6\npinned = true\n'
    settings = read(text, flags={"models": ["/home/a/m/"]}).settings
    assert settings.resident == settings.named == ["/home/a/m/"]
    assert settings.of_model("/home/a/m/").kv_cache == 6
    assert settings.aliases == dict.fromkeys(["x", "~/m", "/home/a/m"], "/home/a/m/")
    with pytest.raises(UserError, match="a second table for that folder"):
        read(text + '[model."/home/a/m"]')


def test_a_reload_cannot_take_the_key_from_an_open_port(read):
    config = read('host = "0.0.0.0"\napi_key = "k"')
    config.path.write_text("")
    with pytest.raises(UserError, match="needs an API key"):
        config.reload()
    assert config.settings.api_key == "k"


def test_the_manual_has_every_key_and_a_valid_example(read):
    for field in (*msgspec.structs.fields(Settings), *msgspec.structs.fields(ModelSettings)):
        assert f"| `{field.name}` |" in MANUAL
    example = re.search(r"```toml\n(.*?)```", MANUAL, re.DOTALL)[1]
    assert read(example).settings.models == tomllib.loads(example)["models"]

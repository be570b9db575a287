"""GGUF models by file and by `repository:TAG`, from a hub on loopback to their removal."""

import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from support.daemons import INSTALLED, logged, serving
from support.engines import ON_GPU
from support.gguf_files import GGUF, file_of, llama_cpp_reference
from support.hub import mock_hub
from treadle.daemon.cli.options import with_full_path
from treadle.daemon.hub.local import own_path
from treadle.models.config import CheckpointError


def test_a_relative_file_keeps_its_own_name(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "link.gguf").symlink_to(file_of("llama"))
    assert with_full_path("link.gguf") == str(tmp_path.resolve() / "link.gguf")
    assert with_full_path("acme/tiny:Q4_0") == "acme/tiny:Q4_0"


def test_a_folder_of_gguf_files_is_refused_with_a_model_among_them(tmp_path):
    for name in ("mmproj-F16.gguf", "qwen-Q8_0.gguf"):
        (tmp_path / name).touch()
    with pytest.raises(CheckpointError, match=r"such as .*/qwen-Q8_0\.gguf"):
        own_path(str(tmp_path))


@pytest.fixture
def hub(tmp_path):
    (tmp_path / "Q5_0").mkdir()
    for part in GGUF.glob("qwen3moe-*"):
        shutil.copy(part, tmp_path / "Q5_0" / part.name.replace("qwen3moe", "tiny-Q5_0"))
    for name in ("tiny-IQ4_NL.gguf", "tiny-Q8_0.gguf"):
        shutil.copy(file_of("llama-widened"), tmp_path / name)
    with mock_hub({"acme/tiny": tmp_path}) as hub:
        yield hub


def test_a_gguf_models_life_from_pull_to_removal(hub):
    split, single = "acme/tiny:q5_0", "acme/tiny:IQ4_NL"
    with serving(None, "--kv-cache", "8MiB", command=[INSTALLED], env=hub.env) as daemon:

        def ask(action, model, **fields):
            return daemon.control.post(f"/models/{action}", json={"model": model, **fields})

        def listed():
            return {
                m["id"]: m["disk_bytes"] for m in daemon.control.get("/models").json()["models"]
            }

        assert "TAG among IQ4_NL, Q5_0, Q8_0" in ask("pull", "acme/tiny").text
        assert "no GGUF model with the tag 'Q2_K'" in ask("pull", "acme/tiny:Q2_K").text
        assert ask("inspect", single).json()["kv_bytes_per_token"] in (64, 128)
        assert not (daemon.home / "hub").exists()

        ask("pull", split)
        hub.revision = "later"  # What was pulled before must stay in sight.
        ask("pull", single)
        assert not any("Q8_0" in name for name, _ in hub.downloads)
        sizes = sum(part.stat().st_size for part in GGUF.glob("qwen3moe-*"))
        widened = file_of("llama-widened").stat().st_size
        assert listed() == {single: widened, "acme/tiny:Q5_0": sizes}

        hub.requests, daemon.model, reference = 0, "small", llama_cpp_reference("llama-widened")
        ask("alias", single, alias="small")
        assert daemon.chat().usage.completion_tokens
        echo = daemon.complete(reference["prompt"], max_tokens=0, echo=True, logprobs=0)
        errors = np.subtract(
            echo.choices[0].logprobs.token_logprobs[1:], reference["prompt_logprobs"]
        )
        assert ON_GPU or np.abs(errors).max() < 5e-2
        (event,) = logged(daemon.home, "matrices widened to 8 bits")
        assert (event["count_by_type"], hub.requests) == ({"IQ4_NL": 7}, 0)

        for daemon.model in ("Acme/Tiny:iq4_nl", "acme/tiny:tiny-IQ4_NL.gguf"):
            assert daemon.chat().usage.completion_tokens
        assert [each["id"] for each in daemon.control.get("/status").json()["models"]] == [single]
        assert ask("unload", "ACME/tiny:q5_0").json()["id"] == "acme/tiny:Q5_0"

        for name in ("acme/tiny", "Acme/Tiny", single.lower()):
            assert f"{single} is still in the settings" in ask("rm", name).text
        assert ask("rm", split).json()["freed_bytes"] == sizes
        assert listed() == {single: widened}
        ask("alias", None, alias="small")
        assert ask("rm", single).json()["freed_bytes"] >= widened
        assert (listed(), daemon.control.get("/status").json()["models"]) == ({}, [])
        assert not (daemon.home / "hub" / "models--acme--tiny").exists()
        assert not any((daemon.home / "cache" / "gguf").iterdir())


def test_a_model_named_by_file_and_by_tag_is_loaded_once(hub):
    by_file, by_tag = "acme/tiny:tiny-Q8_0.gguf", "acme/tiny:Q8_0"
    with serving(None, "--kv-cache", "8MiB", env=hub.env) as daemon:

        def complete(model):
            body = {"model": model, "prompt": [5], "max_tokens": 1}
            daemon.http.post("/v1/completions", json=body).raise_for_status()

        def loaded():
            return [each["id"] for each in daemon.control.get("/status").json()["models"]]

        daemon.control.post("/models/pull", json={"model": by_tag})
        with ThreadPoolExecutor() as pool:
            list(pool.map(complete, [by_file, by_tag] * 2))
        (name,) = loaded()
        other = by_tag if name == by_file else by_file
        assert daemon.control.post("/models/unload", json={"model": other}).json()["was_loaded"]
        assert not loaded()

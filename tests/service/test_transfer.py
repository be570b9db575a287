"""Names, and the hub's errors, through the real huggingface_hub and a hub on loopback."""

import shutil
import socket
from types import SimpleNamespace

import pytest
from huggingface_hub import constants

from support.checkpoints import copy_checkpoint
from support.gguf_files import file_of, rewrite
from support.hub import mock_hub
from treadle.daemon.serving import download, removal, transfer
from treadle.daemon.serving import hub as models
from treadle.models.checkpoint.folder import CheckpointError, weight_files

INFO, HEAD, GET = "GET /api/models/", "HEAD /acme/tiny/resolve", "gguf?stored"
NAME = "acme/tiny:Q4_0"


def point_at(endpoint, monkeypatch):
    template = endpoint + "/{repo_id}/resolve/{revision}/{filename}"
    monkeypatch.setattr(constants, "ENDPOINT", endpoint)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
    monkeypatch.setattr("huggingface_hub.hf_api.api.endpoint", endpoint)


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """Its `pauses` are the seconds that a download would have slept."""
    folder = copy_checkpoint("qwen2", tmp_path / "tiny")
    shutil.copy(file_of("llama"), folder / "tiny-Q4_0.gguf")
    with mock_hub({"acme/tiny": folder}) as hub:
        hub.pauses = []
        point_at(hub.env["HF_ENDPOINT"], monkeypatch)
        monkeypatch.setenv("no_proxy", hub.env["no_proxy"])
        monkeypatch.setenv("TREADLE_HOME", str(tmp_path / "home"))
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setattr(transfer, "time", SimpleNamespace(sleep=hub.pauses.append))
        yield hub


def assert_whole():
    (file,) = weight_files(models.locate(NAME))
    assert file.read_bytes() == file_of("llama").read_bytes()


def refusal(name=NAME):
    with pytest.raises(CheckpointError) as caught:
        models.locate(name)
    return str(caught.value)


def test_passing_errors_are_waited_out_for_as_long_as_the_hub_asks(hub):
    hub.failures = [(INFO, 503, {}), (INFO, 502, {}), (HEAD, 429, {"Retry-After": 7})]
    hub.failures += [(GET, 429, {"RateLimit": '"resolvers";r=0;t=55'}), (GET, 500, {})]
    assert_whole()
    assert hub.pauses == [1, 2, 7, 55, 2]


@pytest.mark.parametrize(
    ("failures", "pauses", "said"),
    [
        ([(INFO, 401, {"X-Error-Code": "RepoNotFound"})], [], "a private one needs"),
        (
            [(INFO, 401, {"X-Error-Message": "Invalid credentials in Authorization header"})],
            [],
            "HF_TOKEN",
        ),
        (
            [(INFO, 403, {"X-Error-Message": "Access to this resource is disabled."})],
            [],
            "disabled",
        ),
        ([(HEAD, 401, {"X-Error-Code": "GatedRepo"})], [], "accept its licence"),
        ([(HEAD, 200, {})], [], "no ETag"),
        ([(GET, 403, {})], [], "refused access (403)"),
        ([(GET, 429, {"Retry-After": 3600})], [], "limiting requests"),
        ([(GET, 503, {})] * 6, [1, 2, 4, 8, 8], "(status 503); trying again resumes"),
    ],
)
def test_errors_are_named(hub, failures, pauses, said):
    hub.failures = list(failures)
    assert said in refusal()
    assert hub.pauses == pauses


def test_the_cause_behind_the_librarys_own_error_is_named(hub):
    hub.failures = [(HEAD, 403, {})]
    assert "refused access (403)" in refusal("acme/tiny")


def test_a_silent_hub_is_given_up_on(hub, monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        point_at(f"http://127.0.0.1:{silent.getsockname()[1]}", monkeypatch)
        monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", 0.01)
        assert "timed out" in refusal()
    assert len(hub.pauses) == 5


def test_offline_nothing_is_asked_and_the_cache_serves(hub, monkeypatch):
    assert_whole()
    hub.requests = 0
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert_whole()
    assert "HF_HUB_OFFLINE is set" in refusal("acme/tiny")
    assert (hub.requests, hub.pauses) == (0, [])


@pytest.mark.parametrize("ignores_ranges", [False, True])
def test_a_large_file_comes_in_ranges(hub, monkeypatch, ignores_ranges):
    monkeypatch.setattr(transfer, "_RANGE_BYTES", 30_000)
    hub.ignores_ranges = ignores_ranges
    assert_whole()
    starts = [start for _, start in hub.downloads[-3:]]
    assert starts == ([0, 0, 0] if ignores_ranges else [0, 30_000, 60_000])


@pytest.mark.filterwarnings("ignore:Not enough free disk space")
def test_a_full_disk_is_found_first(hub, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=1024))
    assert "is free" in refusal("acme/tiny")
    assert not any(name.endswith(".safetensors") for name, _ in hub.downloads)


def test_a_foreign_file_is_refused_from_its_header(hub, monkeypatch):
    monkeypatch.setattr(transfer, "_CHUNK_BYTES", 4096)
    file = hub.repositories["acme/tiny"] / "tiny-Q4_0.gguf"
    rewrite("llama", file, {"general.architecture": "phi3"})
    assert "'phi3' is not supported" in refusal()
    assert max(start for _, start in hub.downloads) < file.stat().st_size / 4


def test_one_repository_serves_both_formats_at_different_revisions(hub):
    folder = models.locate("acme/tiny")
    hub.revision = "later"
    list(download.pull(NAME))
    assert models.cached_models() == ["acme/tiny", NAME]
    assert removal.remove(NAME) == file_of("llama").stat().st_size
    assert (models.cached_models(), models.find("acme/tiny")) == (["acme/tiny"], folder)


def test_removing_one_type_frees_what_the_library_stored_for_all_repositories(hub):
    store = pytest.importorskip("huggingface_hub.utils._shared_blobs")
    models.locate("acme/tiny")
    (blob,) = weight_files(models.locate(NAME))
    shared = {"xet_hash": "a" * 64, "cache_dir": constants.HF_HUB_CACHE}
    store.publish_blob_to_shared_store(
        blob_path=str(blob), expected_size=blob.stat().st_size, **shared
    )
    assert store.shared_blob_path(**shared).exists()
    assert_whole()
    removal.remove(NAME)
    assert not store.shared_blob_path(**shared).exists()


def test_a_file_is_known_by_its_contents_and_a_folder_of_them_says_what_to_name(hub, tmp_path):
    blob = shutil.copy(file_of("llama"), tmp_path / "sha256-0123")
    assert weight_files(models.locate(str(blob))) == [blob]
    assert "such as" in refusal(str(file_of("llama").parent))
    assert refusal("absent.gguf") == "the file absent.gguf does not exist"
    assert hub.requests == 0

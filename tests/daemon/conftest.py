import os

import pytest
import tokenizers

from support import scripted
from support.checkpoints import FIXTURES, copy_checkpoint
from support.daemons import serving
from support.replies import ADDED_MARKERS, write_tokenizer


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models") / "tiny"
    return copy_checkpoint("llama", folder, max_position_embeddings=30_000)


@pytest.fixture(scope="session")
def daemon(checkpoint):
    with serving(checkpoint, "--kv-cache", "64MiB", "--heartbeat-seconds", "0.05") as daemon:
        yield daemon
        assert "Traceback" not in daemon.output


@pytest.fixture(scope="session")
def library_tokenizer():
    return tokenizers.Tokenizer.from_file(str(FIXTURES / "tokenizer" / "tokenizer.json"))


@pytest.fixture(scope="session")
def actor(tmp_path_factory):
    """A daemon whose model reasons and calls tools, by script or at random."""
    folder = tmp_path_factory.mktemp("models") / "actor"
    copy_checkpoint("llama", folder, max_position_embeddings=60_000)
    write_tokenizer(folder, added=ADDED_MARKERS)
    (folder / "chat_template.jinja").write_text(scripted.TEMPLATE)
    flags = "--kv-cache", "128MiB", "--heartbeat-seconds", "0.05"
    paths = str(FIXTURES.parent / "support" / "faults"), os.environ.get("PYTHONPATH")
    env = {"PYTHONPATH": os.pathsep.join(filter(None, paths))}
    with serving(folder, *flags, command=scripted.COMMAND, env=env) as daemon:
        yield daemon
        assert "Traceback" not in daemon.output

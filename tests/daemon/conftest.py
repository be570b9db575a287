import pytest
import tokenizers

from support.checkpoints import FIXTURES, copy_checkpoint
from support.daemons import serving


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

import shutil

import mlx.core as mx
import pytest

from support.checkpoints import NAMES, copy_checkpoint, folder_of
from support.engines import DEVICE
from treadle.cache.layout import Layout
from treadle.daemon.config.settings import Settings
from treadle.daemon.inventory import inspect_model
from treadle.models.load import load_model
from treadle.models.ops.rope import Rope
from treadle.scheduler.worker.probe import inspect


def bytes_held_by(root):
    """Of every array that can be reached from `root`. A transposed view has none of its own."""
    seen, waiting, total = set(), [root], 0
    while waiting:
        each = waiting.pop()
        if id(each) in seen:
            continue
        seen.add(id(each))
        if isinstance(each, mx.array):
            total += each.nbytes
        elif isinstance(each, list | tuple):
            waiting += each
        elif type(each).__module__.startswith("treadle.") and not isinstance(each, Rope):
            fields = getattr(each, "__dict__", {})
            waiting += [value for key, value in fields.items() if "transposed" not in key]
    return total


@pytest.mark.parametrize("name", NAMES)
def test_the_figures_are_those_of_the_loaded_model(name):
    found = inspect(folder_of(name), DEVICE)
    model = load_model(folder_of(name), method := DEVICE.linear_method())
    # mlx-lm left one matrix of this checkpoint whole, and its config does not say so.
    unlisted = 64 * (64 - 8 - 2) * 4 if name == "qwen3-quantized" else 0
    assert found.weight_bytes == bytes_held_by(model) + method.held_bytes - unlisted
    layout = Layout(model.states)
    assert found.max_positions == model.max_positions
    assert found.footprint == layout.footprint
    growth = layout.footprint.peak_bytes(2048) - layout.footprint.peak_bytes(1024)
    assert found.footprint.bytes_per_token == growth / 1024


def test_the_command_needs_only_the_config(tmp_path):
    shutil.copy(folder_of("qwen3") / "config.json", tmp_path)
    found = inspect_model(str(tmp_path), Settings(kv_cache=65536))
    assert found.pop("weight_bytes") > 500_000
    assert found.pop("memory_bytes") > 0
    assert found == {
        "id": str(tmp_path),
        "draft": "ngram",
        "draft_to_pull": None,
        "supported": True,
        "reason": None,
        "kv_bytes_per_token": 1024,
        "max_positions": 512,
        "backend": DEVICE.name,
        "context_that_fits": 64,
        "context_limit": 64,
        "lora": None,
        "task": "generate",
        "sees": False,
        "image_problem": "it has no vision tower",
    }


def test_a_refusal_gives_its_reason(tmp_path):
    found = inspect(copy_checkpoint("qwen3", tmp_path / "model", model_type="mamba"), DEVICE)
    assert "'mamba' is not supported" in found.reason

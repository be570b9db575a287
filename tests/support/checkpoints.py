"""The tiny checkpoints, and what transformers computed from them."""

import json
import shutil
from pathlib import Path

import mlx.core as mx

FIXTURES = Path(__file__).parents[1] / "fixtures"
PUBLISHED = Path(__file__).parents[3] / "shared" / "published"
NAMES = sorted(folder.name for folder in (FIXTURES / "checkpoints").iterdir())
CHATS = json.loads((FIXTURES / "chats.json").read_text())
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"


def folder_of(name):
    return FIXTURES / "checkpoints" / name


def reference_of(name):
    return json.loads((folder_of(name) / "reference.json").read_text())


def copy_checkpoint(name, to, **config):
    """A complete checkpoint with a tokenizer, and with these config fields changed."""
    shutil.copytree(folder_of(name), to)
    shutil.copytree(FIXTURES / "tokenizer", to, dirs_exist_ok=True)
    change_json(to / "config.json", **config)
    return to


def published_config(name):
    return json.loads((PUBLISHED / "configs" / f"{name}.json").read_text())


def change_json(path, **fields):
    path.write_text(json.dumps(json.loads(path.read_text()) | fields))


def rewrite_tensors(folder, change):
    tensors = mx.load(str(folder / "model.safetensors"))
    mx.eval(tensors)
    mx.save_safetensors(str(folder / "model.safetensors"), change(tensors))

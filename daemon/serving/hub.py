"""From a model's name to its folder, downloading it if need be."""

from pathlib import Path
from typing import Any

import huggingface_hub
from huggingface_hub import errors

from ...models.checkpoint.folder import CheckpointError, read_json, weight_files
from ...models.families import module_for

_hub: Any = huggingface_hub  # Its download functions are only partly typed.
_NEEDED_FILES = [
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "chat_template.json",
    "model.safetensors.index.json",
    "model*.safetensors",
]


def locate(name: str) -> Path:
    """A folder is used as it is. A Hugging Face id is fetched unless it is cached whole."""
    path = Path(name).expanduser()
    if path.is_dir():
        return path.absolute()
    if path.exists():
        raise CheckpointError(f"{name} is a file; name the folder that holds config.json")
    if name.startswith(("/", ".", "~")) or name.count("/") > 1:
        raise CheckpointError(f"the folder {name} does not exist")
    return _cached(name) or _download(name)


def _cached(repository: str) -> Path | None:
    try:
        config = huggingface_hub.try_to_load_from_cache(repository, "config.json")
        if not isinstance(config, str):
            return None
        folder = Path(config).parent
        weight_files(folder)
    except (CheckpointError, errors.HFValidationError):
        return None
    return folder if (folder / "tokenizer.json").exists() else None


def _download(repository: str) -> Path:
    try:
        # The config first: an unsupported model should not cost gigabytes to discover.
        module_for(read_json(Path(_hub.hf_hub_download(repository, "config.json"))))
        return Path(_hub.snapshot_download(repository, allow_patterns=_NEEDED_FILES))
    except CheckpointError:
        raise
    except errors.GatedRepoError:
        reason = "it is gated; accept its licence on Hugging Face and run `hf auth login`"
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        reason = "there is no such folder, and no such model on Hugging Face"
    except errors.LocalEntryNotFoundError:
        reason = "it is not downloaded, and Hugging Face cannot be reached"
    except errors.EntryNotFoundError:
        reason = "its repository has no config.json"
    except Exception as error:  # The client's transports share no base class.
        reason = f"the download failed: {str(error).strip().partition(chr(10))[0]}"
    raise CheckpointError(reason)

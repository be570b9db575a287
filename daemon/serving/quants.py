"""Names of the form `repository:Q4_K_M`, which choose one GGUF model among a repository's files."""

import re
from collections.abc import Iterable
from pathlib import PurePosixPath

from ...models.checkpoint.folder import CheckpointError, gguf_parts

_TYPE = re.compile(
    r"(?:^|[-._])((?:UD-)?(?:[IT]?Q[0-9]|B?FP?16|FP?32|MXFP4|NVFP4)(?:_[A-Z0-9]+)*)(?=[-.])", re.I
)
# Image encoders, draft heads and what macOS leaves on other systems' disks lie beside the models.
_NO_MODEL = re.compile(r"mmproj|^mtp-|^\._", re.I)


def split_name(name: str) -> tuple[str, str | None]:
    repository, colon, tag = name.partition(":")
    return repository, tag if colon else None


def models_among(files: Iterable[str]) -> dict[str, list[str]]:
    """Each whole model's parts, by its tag: its type, or else its first file's name."""
    present, by_type = dict.fromkeys(files), dict[str, list[list[str]]]()
    for file in present:
        if (
            _is_model(file)
            and (parts := gguf_parts(file))[0] == file
            and present.keys() >= {*parts}
        ):
            if len(parts) > 1 and f"{file.rsplit('-', 3)[0]}.gguf" in present:
                continue  # Qwen publishes some models both split and whole.
            by_type.setdefault(_type_of(file), []).append(parts)
    return {
        kind if kind and len(models) == 1 else PurePosixPath(parts[0]).name: parts
        for kind, models in sorted(by_type.items())
        for parts in models
    }


def choose(files: Iterable[str], tag: str) -> list[str] | None:
    """The parts of the model that has this tag, in any case, or this file name."""
    for own, parts in models_among(files).items():
        if tag.upper() in (own.upper(), PurePosixPath(parts[0]).name.upper()):
            return parts
    return None


def refusal(repository: str, files: Iterable[str], lacking: str) -> CheckpointError:
    tags = ", ".join(models_among(files))
    advice = f"; name one of its GGUF files as {repository}:TAG, with TAG among {tags}"
    return CheckpointError(f"its repository has no {lacking}{advice if tags else ''}")


def _is_model(file: str) -> bool:
    name = PurePosixPath(file).name
    # Beside a type, the word only says how the model was quantized.
    is_importance_matrix = "imatrix" in name.lower() and not _type_of(file)
    return name.endswith(".gguf") and not _NO_MODEL.search(name) and not is_importance_matrix


def _type_of(file: str) -> str:
    return ["", *_TYPE.findall(PurePosixPath(file).name)][-1].upper()

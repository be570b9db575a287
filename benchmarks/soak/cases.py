"""The models and the requests. Requests repeat, so that a few solitary runs can judge them all."""

import json
import random
import shutil
from dataclasses import dataclass
from pathlib import Path

from protocols import PROTOCOLS, Protocol

from support.checkpoints import copy_checkpoint
from support.drafters import DRAFTERS, drafter_folder

WORDS = ("shelf", "jar", "oat", "fig", "tide", "lock", "canal", "heron", "north", "rain", "3", "12")
SCHEMAS = (
    {"type": "object", "properties": {"wet": {"type": "boolean"}}, "required": ["wet"]},
    {"type": "object", "properties": {"jars": {"type": "array", "items": {"enum": [1, 20, 300]}}}},
    {"type": "object", "properties": {"note": {"type": "string"}}, "required": ["note"]},
)


@dataclass(frozen=True)
class Model:
    checkpoint: str
    draft: str
    draft_depth: int | None = None  # Left to itself, a busy machine soon stops drafting.
    kv_bits: int = 16

    @property
    def near_tie(self) -> float:
        """The logit gap that rounding can close. In 8 bits it can move a key by a whole step."""
        return 0.05 if self.kv_bits == 8 else 0.001


MODELS = (
    Model("qwen3", draft="qwen3-quantized", draft_depth=2, kv_bits=8),  # Full attention.
    Model("gemma4-shared", draft="assistant-centroids"),  # Windows and shared keys.
    Model("qwen3_5", draft="mtp", draft_depth=1),  # Recurrent state.
    Model("deepseek_v4", draft="ngram", draft_depth=3),  # Compressed state.
)


@dataclass(frozen=True, eq=False)
class Case:
    model: Model
    protocol: Protocol
    system: str
    turns: tuple[str, ...]  # The user's and the assistant's by turns.
    max_tokens: int
    temperature: float
    seed: int
    schema: dict | None

    @property
    def sampling(self) -> dict:
        return {"model": self.model.checkpoint, "temperature": self.temperature, "seed": self.seed}

    def body(self, salt: str, *, stream: bool) -> dict:
        roles = ("user", "assistant")
        messages = [{"role": roles[n % 2], "content": text} for n, text in enumerate(self.turns)]
        own = self.protocol.body(self.system, messages, self.max_tokens, self.schema)
        return own | self.sampling | {"cache_salt": salt, "stream": stream}


def make_cases(count: int, chance: random.Random) -> list[Case]:
    """Stages of a few conversations, so that prompts extend, share and leave each other."""

    def text(most_words: int) -> str:
        return " ".join(chance.choices(WORDS, k=chance.randint(1, most_words)))

    systems = [text(30) for _ in range(3)]
    chats = [(chance.choice(systems), [text(8) for _ in range(5)]) for _ in range(6)]
    cases = []
    for number in range(count):
        system, turns = chance.choice(chats)
        case = Case(
            model=MODELS[number % len(MODELS)],
            protocol=PROTOCOLS[number % len(PROTOCOLS)],
            system=system,
            turns=tuple(turns[: chance.choice([1, 3, 5])]),
            max_tokens=chance.choice([1, 8, 24, 48, 96]),
            temperature=chance.choice([0, 0.7, 1]),
            seed=chance.randrange(2**31),
            schema=chance.choice(SCHEMAS) if chance.random() < 0.25 else None,
        )
        cases.append(case)
    return cases


def lay_out_models(folder: Path) -> None:
    for name in {name for model in MODELS for name in (model.checkpoint, model.draft)} - {"ngram"}:
        if name in DRAFTERS:
            shutil.copytree(drafter_folder(name), folder / name)
        else:
            copy_checkpoint(name, folder / name)


def model_settings(folder: Path, pools: dict[Model, int] | None = None) -> str:
    """The end of a config.toml. Without `pools` it is the solitary run's: roomy, and no drafts."""

    def path(name: str) -> str:
        return json.dumps(name if name == "ngram" else str(folder / name))

    lines = [f"models = [{', '.join(path(model.checkpoint) for model in MODELS)}]", "[aliases]"]
    lines += [f"{model.checkpoint} = {path(model.checkpoint)}" for model in MODELS]
    for model in MODELS:
        lines += [f"[model.{path(model.checkpoint)}]", f"kv_bits = {model.kv_bits}"]
        if pools:
            lines += [f"kv_cache = {pools[model]}", f"draft = {path(model.draft)}"]
            lines += [f"draft_depth = {model.draft_depth}"] * (model.draft_depth is not None)
        else:
            lines += ['kv_cache = "64MiB"', 'draft = "off"']
    return "\n".join(lines)

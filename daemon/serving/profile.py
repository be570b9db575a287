"""What the daemon reads from a checkpoint: everything but the weights."""

from dataclasses import dataclass
from pathlib import Path

import structlog
from msgspec import Struct

from ...models.checkpoint.folder import Json, parse, read_json, weight_files
from ...models.families import module_for
from ...models.plan import Sampling
from ..text.formats.deepseek import deepseek_v4_template
from ..text.formats.detection import choose_format
from ..text.infill import Infill
from ..text.prompting import Prompter
from ..text.template import ChatTemplate, special_token_names
from ..text.tokenizer import Tokenizer

_log = structlog.get_logger()


class _Gguf(Struct):
    widened: dict[str, int] = {}


class _Ending(Struct):
    eos_token_id: int | list[int] = []


class _GenerationConfig(Struct):
    do_sample: bool = True
    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    max_new_tokens: int | None = None


@dataclass(frozen=True)
class Profile:
    tokenizer: Tokenizer
    template: ChatTemplate | None
    end_tokens: frozenset[int]
    sampling: Sampling
    max_tokens: int | None
    tool_format: str
    prompter: Prompter | None  # There is one if there is a template.
    infill: Infill | None


def read_profile(folder: Path, tool_format: str | None = None) -> Profile:
    """`tool_format` overrides the syntax of calls that is detected from the checkpoint."""
    config = read_json(folder / "config.json")
    module_for(config)
    files = weight_files(folder)
    if widened := parse(config.get("gguf") or {}, _Gguf).widened:
        _log.info("matrices widened to 8 bits", file=str(files[0]), count_by_type=widened)
    tokenizer = Tokenizer(folder)
    generation = read_json(folder / "generation_config.json", required=False)
    defaults = parse(generation, _GenerationConfig, "generation_config.json")
    # These sources often disagree, and a reply that runs past its end is the worse mistake.
    end_tokens = _end_tokens(config, "config.json")
    end_tokens |= _end_tokens(config.get("text_config") or {}, "config.json, text_config")
    end_tokens |= _end_tokens(generation, "generation_config.json")
    special_tokens = special_token_names(folder)
    template = ChatTemplate.load(folder, tokenizer)
    if template is None and config.get("model_type") == "deepseek_v4":
        template = ChatTemplate(deepseek_v4_template(), special_tokens, tokenizer)
    tool_template = ChatTemplate.load(folder, tokenizer, "tool_use") or template
    syntax = choose_format(tool_template, tool_format)
    end_tokens |= tokenizer.token_ids([special_tokens.get("eos_token", ""), *syntax.end_markers])
    return Profile(
        tokenizer=tokenizer,
        template=template,
        end_tokens=end_tokens,
        sampling=Sampling(
            temperature=defaults.temperature if defaults.do_sample else 0.0,
            top_k=max(0, defaults.top_k),
            top_p=defaults.top_p,
            min_p=defaults.min_p,
            repetition_penalty=defaults.repetition_penalty,
        ),
        max_tokens=defaults.max_new_tokens,
        tool_format=syntax.name,
        prompter=template and Prompter(tokenizer, template, tool_template or template, syntax),
        infill=Infill.detect(tokenizer),
    )


def _end_tokens(fields: Json, source: str) -> frozenset[int]:
    tokens = parse(fields, _Ending, source).eos_token_id
    return frozenset([tokens] if isinstance(tokens, int) else tokens)

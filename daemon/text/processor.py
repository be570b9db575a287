"""Loads the text side of a checkpoint: its tokenizer, templates, end tokens and defaults."""

from dataclasses import dataclass, field
from pathlib import Path

import structlog
from msgspec import Struct

from ...models.checkpoint.folder import weight_files
from ...models.checkpoint.tekken import read_tekken_settings
from ...models.config import CheckpointError, Json, parse, read_json
from ...models.families import supported_family
from ...models.image_processing import ImageProcessor, image_processor_of
from ...models.plan import Sampling
from ...models.towers import read_vision
from ..images.reader import ImageReader
from .infill import Infill
from .probing.replies import completed_source, probe_end_of_turn, probe_tool_format
from .prompt_builder import PromptBuilder
from .sampling_defaults import default_sampling
from .template import ChatTemplate, special_token_names
from .tokenizer import Tokenizer
from .tools.formats.bundled import bundled_template
from .tools.formats.detection import FORMATS, TURN_MARKERS
from .tools.formats.qwen import Generic, QwenJson
from .tools.grammar.tool_format import ToolFormat

_UNREADABLE_CALLS = (
    "the model's chat template writes tool calls in a syntax that no tool format reads; set "
    f'tool_format = "{Generic.name}" for this model in config.toml to ask it for JSON calls instead'
)
_log = structlog.get_logger()


class _Gguf(Struct):
    widened: dict[str, int] = {}


class _EndTokens(Struct):
    eos_token_id: int | list[int] = []


class _GenerationConfig(Struct):
    max_new_tokens: int | None = None


@dataclass(frozen=True)
class _Parts:
    """What a checkpoint gives whichever chat template is used."""

    folder: Path
    config: Json
    generation: Json
    tokenizer: Tokenizer
    special_tokens: dict[str, str]
    infill: Infill | None
    image_processor: ImageProcessor | None
    image_reader: ImageReader | None
    image_problem: str | None


@dataclass(frozen=True)
class Processor:
    """All that the daemon reads from a checkpoint. Only the worker reads the weights."""

    tokenizer: Tokenizer
    template: ChatTemplate | None
    end_tokens: frozenset[int]
    sampling: Sampling
    max_tokens: int | None
    tool_format: str | None  # None if no format reads the calls that its template writes.
    tool_problem: str | None  # Why requests with tools are refused, if they are.
    prompt_builder: PromptBuilder | None  # None without a chat template.
    infill: Infill | None
    image_reader: ImageReader | None  # None if the model does not see.
    image_problem: str | None  # Why it does not.
    chat_format: tuple[str | None, str | None]  # The template and tool format that were asked for.
    parts: _Parts = field(repr=False)

    def with_template(self, source: str | None, tool_format: str | None) -> "Processor":
        """It shares this one's tokenizer and caches. None is for the checkpoint's own."""
        return _processor(self.parts, source, tool_format)

    def clear_caches(self) -> None:
        """Forgets past prompts' tokens and images."""
        self.tokenizer.clear_cache()
        if self.image_reader:
            self.image_reader.forget()


def load_processor(
    folder: Path, tool_format: str | None = None, template: str | None = None
) -> Processor:
    """`tool_format` overrides the one that is detected, and `template` the checkpoint's own."""
    config = read_json(folder / "config.json")
    supported_family(config)  # Refuses an unsupported model before a worker starts.
    files = weight_files(folder)
    if widened := parse(config.get("gguf") or {}, _Gguf).widened:
        kept = [kind for kind in widened if kind.endswith("_K")]
        details = {"count_by_type": widened} | ({"not_by_cpu_kernels": kept} if kept else {})
        _log.info("matrices widened to 8 bits", file=str(files[0]), **details)
    image_processor, stamp, image_problem = _read_image_processor(folder)
    image_tokens = image_processor.special_tokens if image_processor else ()
    tokenizer = Tokenizer(folder, also_special=(*image_tokens, *TURN_MARKERS))
    if missing := [each for each in image_tokens if not tokenizer.token_ids([each])]:
        image_processor, image_problem = None, f"its tokenizer lacks {missing[0]}"
    parts = _Parts(
        folder=folder,
        config=config,
        generation=read_json(folder / "generation_config.json", required=False),
        tokenizer=tokenizer,
        special_tokens=special_token_names(folder),
        infill=Infill.detect(tokenizer),
        image_processor=image_processor,
        image_reader=image_processor and ImageReader(image_processor, stamp),
        image_problem=image_problem,
    )
    return _processor(parts, template, tool_format)


def _processor(parts: _Parts, source: str | None, tool_format: str | None) -> Processor:
    config, generation, tokenizer = parts.config, parts.generation, parts.tokenizer
    defaults = parse(generation, _GenerationConfig, "generation_config.json")
    # These sources often disagree, and a reply that runs past its end is the worse mistake.
    end_tokens = _end_tokens(config, "config.json")
    end_tokens |= _end_tokens(config.get("text_config") or {}, "config.json, text_config")
    end_tokens |= _end_tokens(generation, "generation_config.json")
    template, tool_template = _templates(parts, source)
    if tool_template and (completed := completed_source(tool_template, tool_format)):
        tool_template = ChatTemplate(completed, parts.special_tokens, tokenizer)
    chosen = _choose_format(tool_template, tool_format)
    call_format, tool_problem = (chosen, None) if chosen else (Generic(), _UNREADABLE_CALLS)
    prompt_builder = None
    if template and tool_template:
        prompt_builder = PromptBuilder(
            tokenizer, template, tool_template, call_format, tool_problem, parts.image_processor
        )
        end_tokens |= probe_end_of_turn(template, call_format, tokenizer)
    end_tokens |= tokenizer.token_ids(
        [parts.special_tokens.get("eos_token", ""), *call_format.end_markers]
    )
    return Processor(
        tokenizer=tokenizer,
        template=template,
        end_tokens=end_tokens,
        sampling=default_sampling(
            generation, config, reasons=bool(prompt_builder and prompt_builder.reasons)
        ),
        max_tokens=defaults.max_new_tokens,
        tool_format=chosen.name if chosen else None,
        tool_problem=tool_problem,
        prompt_builder=prompt_builder,
        infill=parts.infill,
        image_reader=parts.image_reader,
        image_problem=parts.image_problem,
        chat_format=(source, tool_format),
        parts=parts,
    )


def _templates(
    parts: _Parts, source: str | None
) -> tuple[ChatTemplate | None, ChatTemplate | None]:
    """For chats without tools, and with them."""
    folder, tokenizer = parts.folder, parts.tokenizer
    if source is not None:
        template = ChatTemplate(source, parts.special_tokens, tokenizer)
        return template, template
    template = ChatTemplate.load(folder, tokenizer)
    if template is None and (own := _own_template(folder, parts.config)):
        template = ChatTemplate(own, parts.special_tokens, tokenizer)
    tool_template = ChatTemplate.load(folder, tokenizer, "tool_use") or template
    return template or tool_template, tool_template


def _own_template(folder: Path, config: Json) -> str | None:
    """For a checkpoint that has none, where its family or its tokenizer says which it needs."""
    if name := supported_family(config).template:
        return bundled_template(name)
    tekken = read_tekken_settings(folder)
    if not tekken or tekken.config.version not in ("v7", "v11", "v13"):
        return None
    think = ["[THINK]", "[/THINK]"] if "[THINK]" in tekken.special else []
    settings = f"{{% set version, think = {tekken.config.version[1:]}, {think} %}}"
    return settings + bundled_template("tekken.jinja")


def _read_image_processor(folder: Path) -> tuple[ImageProcessor | None, bytes, str | None]:
    """With its tower's stamp, or else why there is none. Text is served either way."""
    try:
        vision = read_vision(folder)
        return image_processor_of(vision), vision.stamp, None
    except CheckpointError as error:
        return None, b"", str(error)


def _choose_format(template: ChatTemplate | None, name: str | None) -> ToolFormat | None:
    """None if the template writes calls in a syntax that no format reads."""
    if name is not None and name not in FORMATS:
        known = ", ".join(sorted(FORMATS))
        raise CheckpointError(f"there is no tool format {name!r}; choose one of: {known}")
    if template and template.shows_tools:
        return FORMATS[name] if name else probe_tool_format(template)
    if name not in (None, Generic.name, QwenJson.name):  # These two write calls alike.
        raise CheckpointError(
            f"the tool format {name!r} needs a chat template that shows the model its tools, and "
            f"this checkpoint has none; choose {Generic.name!r}"
        )
    return FORMATS[Generic.name]


def _end_tokens(fields: Json, source: str) -> frozenset[int]:
    tokens = parse(fields, _EndTokens, source).eos_token_id
    return frozenset([tokens] if isinstance(tokens, int) else tokens)

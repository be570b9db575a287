"""The parameters that OpenAI's two completion routes share."""

from typing import Annotated, Literal

import msgspec
from msgspec import Meta, Struct

from ....models.checkpoint.folder import Json
from ... import limits
from ...errors import RequestError
from ...exchange import measure_embedded
from ...text.chat import Shape
from ..content import required
from ..controls import Controls, Stop, Stops, Unhonoured

TopCount = Annotated[int, Meta(ge=0, le=limits.TOP_LOGPROBS)]
_Choices = Annotated[list[str], Meta(min_length=1)]

# From OpenAI, vLLM and llama.cpp.
_NOT_HONOURED: Unhonoured = {
    "add_generation_prompt": (True,),
    "allowed_token_ids": (),
    "audio": (),
    "bad_words": ([],),
    "best_of": (1,),
    "chat_template": (),
    "continue_final_message": (False,),
    "documents": ([],),
    "dry_multiplier": (0,),
    "enable_thinking": (),
    "function_call": ("none", "auto"),
    "functions": ([],),
    "grammar": ("",),
    "guided_grammar": (),
    "include_stop_str_in_output": (False,),
    "json_schema": (),
    "length_penalty": (1,),
    "min_tokens": (0,),
    "mirostat": (0,),
    "modalities": (["text"],),
    "moderation": (),
    "prompt_logprobs": (),
    "repeat_penalty": (1,),
    "skip_special_tokens": (True,),
    "stop_token_ids": ([],),
    "top_a": (0,),
    "truncate_prompt_tokens": (),
    "typical_p": (1,),
    "use_beam_search": (False,),
    "web_search_options": (),
    "xtc_probability": (0,),
}
UNHONOURED_IN_CHATS = _NOT_HONOURED | {
    "add_special_tokens": (False,),
    "echo": (False,),
    "suffix": ("",),
}
UNHONOURED_IN_COMPLETIONS: Unhonoured = {
    **_NOT_HONOURED,
    "add_special_tokens": (True,),
    "reasoning_effort": (),
    "thinking_token_budget": (),
    "tool_choice": ("none", "auto"),
    "tools": ([],),
    "top_logprobs": (0,),
}


class _StreamOptions(Struct):
    include_usage: bool | None = None


class _NamedSchema(Struct):
    schema: Json = msgspec.field(default_factory=Json)


class _ResponseFormat(Struct):
    type: Literal["text", "json_object", "json_schema"] = "text"
    json_schema: _NamedSchema | None = None


class _StructuredOutputs(Struct, forbid_unknown_fields=True):
    json: Json | str | None = None
    json_object: bool | None = None
    regex: str | None = None
    choice: _Choices | None = None


class Options(Controls, kw_only=True):
    stream_options: _StreamOptions = msgspec.field(default_factory=_StreamOptions)
    n: Annotated[int, Meta(ge=1, le=limits.CHOICES)] = 1
    stop: Stop | Stops = ""
    return_token_ids: bool = False
    response_format: _ResponseFormat = msgspec.field(default_factory=_ResponseFormat)
    structured_outputs: _StructuredOutputs = msgspec.field(default_factory=_StructuredOutputs)
    guided_json: Json | str | None = None
    guided_regex: str | None = None
    guided_choice: _Choices | None = None

    @property
    def stops(self) -> list[str]:
        return [self.stop] if isinstance(self.stop, str) else self.stop

    def shape(self) -> Shape | None:
        kind, outputs = self.response_format.type, self.structured_outputs
        schema = {"type": "object"} if kind == "json_object" else None
        if kind == "json_schema":
            schema = required(
                self.response_format.json_schema, "response_format.json_schema"
            ).schema
        shapes = [
            Shape("response_format", schema),
            _schema_shape("structured_outputs.json", outputs.json),
            Shape("structured_outputs", {"type": "object"} if outputs.json_object else None),
            Shape("structured_outputs.regex", regex=outputs.regex),
            Shape("structured_outputs.choice", choices=outputs.choice),
            _schema_shape("guided_json", self.guided_json),
            Shape("guided_regex", regex=self.guided_regex),
            Shape("guided_choice", choices=self.guided_choice),
        ]
        given = [shape for shape in shapes if shape != Shape(shape.field)]
        if len(given) > 1:
            first, second = given[0].field, given[1].field
            raise RequestError(f"{second} cannot be combined with {first}", param=second)
        return given[0] if given else None


def _schema_shape(field: str, schema: Json | str | None) -> Shape:
    if not isinstance(schema, str):
        return Shape(field, schema)
    measure_embedded(schema, field)
    try:
        return Shape(field, msgspec.json.decode(schema, type=Json))
    except msgspec.DecodeError as error:
        raise RequestError(f"{field} is not a JSON schema: {error}", param=field) from None

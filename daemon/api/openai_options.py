"""The parameters that OpenAI's two completion routes share."""

import secrets
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct

from ...models.checkpoint.folder import Json
from ...models.plan import Sampling
from ..errors import RequestError
from ..serving.generation import Request
from ..serving.profile import Profile
from ..web.app import request_id

MOST_CHOICES = 128
Int32 = Annotated[int, Meta(ge=-(2**31), lt=2**31)]
TopCount = Annotated[int, Meta(ge=0, le=20)]
_Fraction = Annotated[float, Meta(ge=0, le=1)]
_Penalty = Annotated[float, Meta(ge=-2, le=2)]
_Stop = Annotated[str, Meta(max_length=1024)]

# Parameters of OpenAI, vLLM and llama.cpp that would change the reply and that we do not honour,
# each with the values that ask for nothing.
_NOT_HONOURED: dict[str, tuple[object, ...]] = {
    "add_generation_prompt": (True,),
    "allowed_token_ids": (),
    "audio": (),
    "bad_words": ([],),
    "best_of": (1,),
    "chat_template": (),
    "continue_final_message": (False,),
    "documents": ([],),
    "function_call": ("none", "auto"),
    "functions": ([],),
    "grammar": ("",),
    "guided_choice": (),
    "guided_grammar": (),
    "guided_json": (),
    "guided_regex": (),
    "include_stop_str_in_output": (False,),
    "json_schema": (),
    "length_penalty": (1,),
    "min_tokens": (0,),
    "mirostat": (0,),
    "modalities": (["text"],),
    "prompt_logprobs": (),
    "reasoning_effort": (),
    "repeat_penalty": (1,),
    "response_format": ({"type": "text"},),
    "skip_special_tokens": (True,),
    "stop_token_ids": ([],),
    "structured_outputs": (),
    "suffix": ("",),
    "tool_choice": ("none", "auto"),
    "tools": ([],),
    "truncate_prompt_tokens": (),
    "typical_p": (1,),
    "use_beam_search": (False,),
    "verbosity": ("medium",),
    "web_search_options": (),
}


class StreamOptions(Struct):
    include_usage: bool | None = None


class Options(Struct, kw_only=True):
    model: str | None = None
    stream: bool = False
    stream_options: StreamOptions = msgspec.field(default_factory=StreamOptions)
    n: Annotated[int, Meta(ge=1, le=MOST_CHOICES)] = 1
    stop: _Stop | Annotated[list[_Stop], Meta(max_length=64)] = []
    temperature: Annotated[float, Meta(ge=0, le=100)] | None = None
    top_p: _Fraction | None = None
    top_k: Annotated[int, Meta(ge=-1, lt=2**31)] | None = None
    min_p: _Fraction | None = None
    repetition_penalty: Annotated[float, Meta(ge=0.01, le=100)] | None = None
    presence_penalty: _Penalty | None = None
    frequency_penalty: _Penalty | None = None
    logit_bias: dict[int, Annotated[float, Meta(ge=-100, le=100)]] = {}
    seed: int | None = None
    ignore_eos: bool = False
    return_token_ids: bool = False
    priority: Int32 = 0
    cache_salt: str = ""

    def request(self, profile: Profile, prompts: list[list[int]], **rest: Any) -> Request:
        stops = [self.stop] if isinstance(self.stop, str) else self.stop
        return Request(
            id=request_id(),
            prompts=prompts,
            copies=self.n,
            sampling=self._sampling(profile.sampling),
            stops=[stop for stop in stops if stop],
            ignore_eos=self.ignore_eos,
            priority=self.priority,
            cache_salt=self.cache_salt,
            **rest,
        )

    def _sampling(self, defaults: Sampling) -> Sampling:
        given = {name: getattr(self, name) for name in Sampling.__struct_fields__}
        given["top_k"] = self.top_k and max(self.top_k, 0)  # -1, like 0, keeps every token.
        given["seed"] = secrets.randbits(64) if self.seed is None else self.seed
        return msgspec.structs.replace(
            defaults, **{name: value for name, value in given.items() if value is not None}
        )


def refuse_unhonoured(fields: Json, *also: str) -> None:
    """`also` names parameters that only the other route honours."""
    for name, harmless in (_NOT_HONOURED | dict.fromkeys(also, (False,))).items():
        if name in fields and fields[name] not in harmless:
            raise RequestError(
                f"{name} is not supported here; leave it out",
                param=name,
                code="unsupported_parameter",
            )

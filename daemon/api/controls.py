"""The parameters that every protocol takes, and the request that they make."""

import secrets
from collections.abc import Iterable
from typing import Annotated, Any

import msgspec
import trio
from msgspec import Meta, Struct

from ...models.checkpoint.folder import Json
from ...models.plan import Sampling
from ..errors import RequestError
from ..serving.generation import Request
from ..serving.model import LoadedModel
from ..text.chat import Chat
from ..text.prompting import Prompter
from ..web.app import request_id

Count = Annotated[int, Meta(ge=0)]
Positive = Annotated[int, Meta(ge=1)]
Budget = Annotated[int, Meta(ge=0, le=2**24)]
Stop = Annotated[str, Meta(max_length=1024)]
Stops = Annotated[list[Stop], Meta(max_length=64)]
ToolName = Annotated[str, Meta(pattern=r'\A[^\s"<>{}\[\]]{1,256}\Z')]  # Safe in every syntax.
# Parameters that would change the reply and that we do not honour, each with its harmless values.
Unhonoured = dict[str, tuple[object, ...]]
_Fraction = Annotated[float, Meta(ge=0, le=1)]
_Penalty = Annotated[float, Meta(ge=-2, le=2)]


class Controls(Struct, kw_only=True):
    model: str | None = None
    stream: bool = False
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
    priority: Annotated[int, Meta(ge=-(2**31), lt=2**31)] = 0
    cache_salt: str = ""
    chat_template_kwargs: Json = msgspec.field(default_factory=Json)
    thinking_token_budget: Budget | None = None

    def request(
        self,
        model: LoadedModel,
        prompts: list[list[int]],
        prompt_field: str,
        *,
        stops: Iterable[str] = (),
        **rest: Any,
    ) -> Request:
        """One that has passed the model's check."""
        request = Request(
            id=request_id(),
            prompts=prompts,
            sampling=self._sampling(model.profile.sampling),
            stops=[stop for stop in stops if stop],
            ignore_eos=self.ignore_eos,
            priority=self.priority,
            cache_salt=self.cache_salt,
            **rest,
        )
        if request.grammar and not model.profile.end_tokens:
            raise RequestError(
                f"the model {model.name} has no end token, which a reply with a set format needs",
                param="model",
            )
        model.check(request, prompt_field)
        return request

    async def chat_request(
        self, model: LoadedModel, chat: Chat, prompt_field: str, max_tokens: int | None, **rest: Any
    ) -> Request:
        prompt = await trio.to_thread.run_sync(prompter(model).prompt, chat, abandon_on_cancel=True)
        return self.request(
            model,
            [prompt.tokens],
            prompt_field,
            max_tokens=max_tokens or model.profile.max_tokens,
            starts_text=not chat.prefill,
            expectation=prompt.expectation,
            grammar=prompt.grammar,
            **rest,
        )

    def _sampling(self, defaults: Sampling) -> Sampling:
        given = {name: getattr(self, name) for name in Sampling.__struct_fields__}
        given["top_k"] = self.top_k and max(self.top_k, 0)  # -1, like 0, keeps every token.
        given["seed"] = secrets.randbits(64) if self.seed is None else self.seed
        return msgspec.structs.replace(
            defaults, **{name: value for name, value in given.items() if value is not None}
        )


def prompter(model: LoadedModel) -> Prompter:
    if model.profile.prompter is None:
        raise RequestError(
            f"{model.name} has no chat template; send it a prompt at /v1/completions", param="model"
        )
    return model.profile.prompter


async def chat_tokens(model: LoadedModel, chat: Chat) -> list[int]:
    return await trio.to_thread.run_sync(prompter(model).tokens, chat, abandon_on_cancel=True)


def refuse_unhonoured(fields: Json, unhonoured: Unhonoured) -> None:
    for name, harmless in unhonoured.items():
        if name in fields and fields[name] not in harmless:
            raise RequestError(
                f"{name} is not supported here; leave it out",
                param=name,
                code="unsupported_parameter",
            )

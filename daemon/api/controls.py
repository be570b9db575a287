"""The parameters that every protocol takes, and the request that they make."""

import secrets
from collections.abc import Iterable
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct

from ...models.checkpoint.folder import Json
from ...models.plan import Sampling
from .. import limits
from ..errors import RequestError
from ..quota import Share
from ..serving.generation import Request
from ..serving.model import LoadedModel
from ..text.chat import Chat
from ..text.encoding import Terms
from ..text.prompting import Prompter
from ..web.app import request_id
from ..web.connections import current_connection
from ..web.threads import off_loop

Count = Annotated[int, Meta(ge=0)]
Positive = Annotated[int, Meta(ge=1)]
Budget = Annotated[int, Meta(ge=0, le=2**24)]
Stop = Annotated[str, Meta(max_length=limits.STOP_CHARACTERS)]
Stops = Annotated[list[Stop], Meta(max_length=limits.STOP_STRINGS)]
Name = Annotated[str, Meta(max_length=limits.NAME_CHARACTERS)]
# For lists.
FEW_MESSAGES = Meta(min_length=1, max_length=limits.MESSAGES)
FEW_TOOLS = Meta(max_length=limits.TOOLS)
ToolName = Annotated[str, Meta(pattern=r'\A[^\s"<>{}\[\]]{1,256}\Z')]  # Safe in every syntax.
# Parameters that would change the reply and that we do not honour, each with its harmless values.
Unhonoured = dict[str, tuple[object, ...]]
_Fraction = Annotated[float, Meta(ge=0, le=1)]
_Penalty = Annotated[float, Meta(ge=-2, le=2)]
_Bias = Annotated[float, Meta(ge=-100, le=100)]


class Controls(Struct, kw_only=True):
    model: Name | None = None
    stream: bool = False
    temperature: Annotated[float, Meta(ge=0, le=100)] | None = None
    top_p: _Fraction | None = None
    top_k: Annotated[int, Meta(ge=-1, lt=2**31)] | None = None
    min_p: _Fraction | None = None
    repetition_penalty: Annotated[float, Meta(ge=0.01, le=100)] | None = None
    presence_penalty: _Penalty | None = None
    frequency_penalty: _Penalty | None = None
    logit_bias: Annotated[dict[int, _Bias], Meta(max_length=limits.BIASED_TOKENS)] = {}
    seed: int | None = None
    ignore_eos: bool = False
    priority: Annotated[int, Meta(ge=-(2**31), lt=2**31)] = 0
    cache_salt: Name = ""
    chat_template_kwargs: Json = msgspec.field(default_factory=Json)
    thinking_token_budget: Budget | None = None

    def terms(self, model: LoadedModel, prompt_field: str) -> Terms:
        limit = model.ready.context_limit
        return Terms(field=prompt_field, salt=self.cache_salt, context_limit=limit)

    def request(
        self,
        model: LoadedModel,
        prompts: list[list[int]],
        prompt_field: str,
        *,
        stops: Iterable[str] = (),
        **rest: Any,
    ) -> Request:
        """One that has passed the model's check, and has its place in the queue."""
        capacity = current_connection.get().capacity
        request = Request(
            id=request_id(),
            prompts=prompts,
            sampling=self._sampling(model.profile.sampling),
            stops=[stop for stop in stops if stop],
            ignore_eos=self.ignore_eos,
            priority=self.priority,
            cache_salt=self.cache_salt,
            unread=Share(capacity.reply_values, limits.FREE_REPLY_VALUES),
            **rest,
        )
        if request.grammar and not model.profile.end_tokens:
            raise RequestError(
                f"the model {model.name} has no end token, which a reply with a set format needs",
                param="model",
            )
        model.check(request, prompt_field)
        tokens = sum(map(len, prompts))
        check_all_choices(tokens, request.copies, prompt_field)
        if request.room_for_replies < (request.max_tokens != 0):
            raise RequestError(
                f"echoing {prompt_field} makes more than {limits.REPLY_VALUES:,} tokens and "
                "log-probabilities over all choices; lower logprobs or n, or send fewer prompts",
                param="logprobs",
                code="limit_exceeded",
            )
        capacity.choices.take(len(prompts) * request.copies)
        capacity.tokens.take(tokens * request.copies)
        return request

    async def chat_request(
        self, model: LoadedModel, chat: Chat, prompt_field: str, max_tokens: int | None, **rest: Any
    ) -> Request:
        prompt = await off_loop(prompter(model).prompt, chat, self.terms(model, prompt_field))
        return self.request(
            model,
            [prompt.tokens],
            prompt_field,
            max_tokens=model.profile.max_tokens if max_tokens is None else max_tokens,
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


async def chat_tokens(model: LoadedModel, chat: Chat, salt: str) -> list[int]:
    return await off_loop(prompter(model).tokens, chat, Terms(field="messages", salt=salt))


def check_all_choices(prompt_tokens: int, copies: int, field: str) -> None:
    if prompt_tokens * copies > limits.TOKENS_OF_ALL_CHOICES:
        raise RequestError(
            f"{field} with n = {copies} makes more than {limits.TOKENS_OF_ALL_CHOICES:,} prompt "
            "tokens over all choices",
            param=field,
            code="limit_exceeded",
        )


def refuse_unhonoured(fields: Json, unhonoured: Unhonoured) -> None:
    for name, harmless in unhonoured.items():
        if name in fields and fields[name] not in harmless:
            raise unsupported(name)


def unsupported(field: str, what: str = "") -> RequestError:
    message = f"{field}{what and f' with {what}'} is not supported here; leave it out"
    return RequestError(message, param=field, code="unsupported_parameter")

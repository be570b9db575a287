"""POST /tokenize and /detokenize, in vLLM's spelling."""

from typing import Annotated

import trio
from msgspec import Meta, Struct

from ...models.checkpoint.folder import Json
from ..errors import RequestError
from ..serving.model import LoadedModel
from ..web.body import convert
from .content import required
from .controls import chat_tokens
from .openai.chat import ChatOptions


class TokenizeOptions(Struct):
    model: str | None = None
    prompt: str | None = None
    add_special_tokens: bool = True
    return_token_strs: bool = False


class DetokenizeOptions(Struct):
    tokens: list[Annotated[int, Meta(ge=0)]]
    model: str | None = None


async def tokenize(options: TokenizeOptions, fields: Json, model: LoadedModel) -> Json:
    """With `messages`, the other fields are a chat completion's."""
    tokenizer = model.profile.tokenizer
    if "messages" in fields:
        tokens = await chat_tokens(model, convert(fields, ChatOptions).chat())
    else:
        encode = tokenizer.encode if options.add_special_tokens else tokenizer.encode_markup
        prompt = required(options.prompt, "prompt")
        tokens = await trio.to_thread.run_sync(encode, prompt, abandon_on_cancel=True)
    body: Json = {
        "count": len(tokens),
        "max_model_len": model.ready.context_limit,
        "tokens": tokens,
    }
    if options.return_token_strs:
        body["token_strs"] = [tokenizer.token_bytes(t).decode(errors="replace") for t in tokens]
    return body


async def detokenize(options: DetokenizeOptions, model: LoadedModel) -> Json:
    tokenizer, size = model.profile.tokenizer, model.ready.vocab_size
    if (highest := max(options.tokens, default=0)) >= size:
        message = f"tokens has token {highest}; this model's run from 0 to {size - 1}"
        raise RequestError(message, param="tokens")
    return {"prompt": await trio.to_thread.run_sync(tokenizer.decode, options.tokens)}

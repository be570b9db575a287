"""POST /tokenize and /detokenize, in vLLM's spelling."""

from typing import Annotated

from msgspec import Meta, Struct

from ...models.checkpoint.folder import Json
from .. import limits
from ..errors import RequestError
from ..serving.model import LoadedModel
from ..text.encoding import Terms
from ..web.body import convert
from ..web.threads import off_loop
from .content import required
from .controls import Count, Name, chat_tokens
from .openai.chat import ChatOptions


class TokenizeOptions(Struct):
    model: Name | None = None
    cache_salt: Name = ""
    prompt: str | None = None
    add_special_tokens: bool = True
    return_token_strs: bool = False


class DetokenizeOptions(Struct):
    tokens: Annotated[list[Count], Meta(max_length=limits.PROMPT_TOKENS)]
    model: Name | None = None


async def tokenize(options: TokenizeOptions, fields: Json, model: LoadedModel) -> Json:
    """With `messages`, the other fields are a chat completion's."""
    tokenizer = model.profile.tokenizer
    if "messages" in fields:
        chat = await off_loop(convert(fields, ChatOptions).chat)
        tokens = await chat_tokens(model, chat, options.cache_salt)
    else:
        encode = tokenizer.encode if options.add_special_tokens else tokenizer.encode_markup
        prompt = required(options.prompt, "prompt")
        tokens = await off_loop(encode, prompt, Terms(salt=options.cache_salt))
    body: Json = {
        "count": len(tokens),
        "max_model_len": model.ready.context_limit,
        "tokens": tokens,
    }
    if options.return_token_strs:
        body["token_strs"] = await off_loop(
            lambda: [tokenizer.token_bytes(token).decode(errors="replace") for token in tokens]
        )
    return body


async def detokenize(options: DetokenizeOptions, model: LoadedModel) -> Json:
    tokenizer, size = model.profile.tokenizer, model.ready.vocab_size
    if (highest := max(options.tokens, default=0)) >= size:
        message = f"tokens has token {highest}; this model's run from 0 to {size - 1}"
        raise RequestError(message, param="tokens")
    return {"prompt": await off_loop(tokenizer.decode, options.tokens)}

"""A checkpoint's tokenizer: text to tokens, and tokens to bytes."""

import json
import re
import secrets
from collections import defaultdict
from collections.abc import Callable, Collection, Container, Iterable
from functools import cached_property
from itertools import compress, takewhile
from pathlib import Path
from typing import Any, cast

import msgspec
import tokenizers

from ...models.checkpoint.tekken import BYTE_SPELLINGS
from ...models.checkpoint.tokenizer import open_tokenizer
from ...models.config import parse, read_json
from ..config import limits
from .literals import any_of
from .token_cache import NO_LIMITS, EncodeLimits, TokenCache

_BYTE_TOKEN = re.compile(r"<0x([0-9A-F]{2})>")
_BYTE_OF = {spelling: byte for byte, spelling in BYTE_SPELLINGS.items()}


class _DeclaredToken(msgspec.Struct):
    content: str
    special: bool = False
    lstrip: bool = False
    rstrip: bool = False
    normalized: bool = False


class _Config(msgspec.Struct):
    added_tokens_decoder: dict[str, _DeclaredToken] = {}


class Tokenizer:
    def __init__(self, folder: Path, also_special: Collection[str] = ()) -> None:
        """Tokens in `also_special` are special, whatever the checkpoint says."""
        self._folder, self._also_special = folder, also_special
        self._inner = self._open()
        added = self._inner.get_added_tokens_decoder()
        self._added: dict[int, str] = {number: token.content for number, token in added.items()}
        self._special: dict[int, Any] = {n: token for n, token in added.items() if token.special}
        self._special_ids = {token.content: number for number, token in self._special.items()}
        self._special_pattern = re.compile(f"({any_of(self._special_ids)})")
        self._opener_pattern = _special_token_starts(self._special_ids)
        # llguidance matches these by id alone: the special tokens, and added ones in <brackets>.
        self._control_ids = self._special_ids | {
            text: number for number, text in self._added.items() if text[:1] + text[-1:] == "<>"
        }
        self._control_pattern = re.compile(f"({any_of(self._control_ids)})")
        decoder = json.loads(self._inner.decoder.__getstate__() if self._inner.decoder else "{}")
        steps = {step.get("type") for step in decoder.get("decoders", [decoder])}
        self._is_byte_level = "ByteLevel" in steps
        # SentencePiece puts a space before a text's first word, and decoding takes it off.
        self.adds_leading_space = bool(steps & {"Strip", "Metaspace"})
        self._bytes: dict[int, bytes] = {}
        self._cache = TokenCache(self._inner, self._special_ids)
        self._leading, self._trailing = _bos_and_eos(self._inner)
        self._nonce = new_nonce()

    def token_ids(self, texts: Iterable[str]) -> frozenset[int]:
        """The ids of those `texts` that are single tokens."""
        found = map(self._inner.token_to_id, texts)
        return frozenset(token for token in found if token is not None)

    def split_controls(self, text: str) -> list[str | int]:
        """Runs of text, which may be empty, with a control token's id between each two."""
        parts = self._control_pattern.split(text)
        return [self._control_ids[part] if at % 2 else part for at, part in enumerate(parts)]

    def is_special(self, token: int) -> bool:
        return token in self._special

    def encode(self, text: str, encode_limits: EncodeLimits = NO_LIMITS) -> list[int]:
        """A raw prompt: special tokens in it count, and the tokenizer adds its own, such as BOS."""
        return self.with_special_tokens(self.encode_markup(text, encode_limits))

    def with_special_tokens(self, tokens: list[int]) -> list[int]:
        """Adds BOS and the like unless they are there already: a double BOS harms a model."""
        leading, trailing = self._leading, self._trailing
        if tokens[: len(leading)] != leading:
            tokens = leading + tokens
        return tokens if tokens[len(tokens) - len(trailing) :] == trailing else tokens + trailing

    def encode_markup(self, text: str, encode_limits: EncodeLimits = NO_LIMITS) -> list[int]:
        """Part of a prompt: special tokens in it count, and none is added."""
        return self._cache.encode(text, encode_limits)

    def encode_as_text(
        self, text: str, also_special: Container[int], encode_limits: EncodeLimits = NO_LIMITS
    ) -> list[int]:
        """Encodes special tokens in `text`, and those in `also_special`, as ordinary text."""
        tokens = self.encode_markup(text, encode_limits)
        spelled = {
            token: self.encode_markup(spelling[:1], encode_limits)
            + self.encode_markup(spelling[1:], encode_limits)
            for token in self._added.keys() & tokens
            if (spelling := self._added[token])
            and (token in self._special or token in also_special)
        }
        return [each for token in tokens for each in spelled.get(token, (token,))]

    def leading_tokens(self) -> list[int]:
        """What the tokenizer puts before a raw prompt, such as BOS."""
        return list(self._leading)

    def encode_rendered(
        self, render: Callable[[Any], str], data: object, encode_limits: EncodeLimits = NO_LIMITS
    ) -> list[int]:
        """Encodes `render(data)`. Special tokens typed in `data` stay text; `render`'s count."""
        escaper = _SpecialTokenEscaper(self._opener_pattern, self._nonce, encode_limits)
        # Text, one of `render`'s special tokens, text, and so on.
        parts = self._special_pattern.split(render(escaper.escape(data)))
        parts[::2] = map(escaper.unescape, parts[::2])
        if self._special_pattern.split(text := "".join(parts)) == parts:
            return self.encode_markup(text, encode_limits)
        # The request contains a special token's text, so the template's own get placeholders.
        literal, real_ids = self._literal_cache
        parts[1::2] = [self._placeholder(self._special_ids[part]) for part in parts[1::2]]
        return [
            real_ids.get(token, token) for token in literal.encode("".join(parts), encode_limits)
        ]

    def clear_cache(self) -> None:
        self._cache.clear()
        if "_literal_cache" in vars(self):  # Making one takes as long as loading the tokenizer.
            self._literal_cache[0].clear()

    def decode(self, tokens: list[int]) -> str:
        """Special tokens included."""
        return self._inner.decode_batch([tokens], skip_special_tokens=False)[0]

    def token_bytes(self, token: int) -> bytes:
        """What the token adds in the middle of a text. Ids past the vocabulary add nothing."""
        if token not in self._bytes:
            self._bytes[token] = self._bytes_of(token)
        return self._bytes[token]

    def _bytes_of(self, token: int) -> bytes:
        if token in self._added:
            return self._added[token].encode()
        piece: str = self._inner.id_to_token(token) or ""
        if self._is_byte_level:
            return b"".join(bytes([_BYTE_OF[c]]) if c in _BYTE_OF else c.encode() for c in piece)
        if match := _BYTE_TOKEN.fullmatch(piece):
            return bytes.fromhex(match[1])
        if self._inner.decoder is None:
            return f" {piece}".encode() if piece else b""
        return self._inner.decoder.decode(["a", piece]).removeprefix("a").encode()

    def _placeholder(self, token: int) -> str:
        return f"<{self._nonce}:{token}>"

    @cached_property
    def _literal_cache(self) -> tuple[TokenCache, dict[int, int]]:
        """Encodes special tokens as text. Comes with a map from placeholder ids to real ids."""
        literal = self._open()
        literal.encode_special_tokens = True
        literal.add_tokens(
            [
                tokenizers.AddedToken(
                    self._placeholder(number),
                    lstrip=token.lstrip,
                    rstrip=token.rstrip,
                    normalized=token.normalized,
                )
                for number, token in self._special.items()
            ]
        )
        placeholders = {self._placeholder(number): number for number in self._special}
        real_ids = {literal.token_to_id(text): number for text, number in placeholders.items()}
        return TokenCache(literal, placeholders), real_ids

    def _open(self) -> Any:
        inner = open_tokenizer(self._folder)
        self._add_declared_tokens(inner)
        special = {
            each.content for each in inner.get_added_tokens_decoder().values() if each.special
        }
        known = (each for each in self._also_special if inner.token_to_id(each) is not None)
        inner.add_special_tokens([each for each in known if each not in special])
        return inner

    def _add_declared_tokens(self, inner: Any) -> None:
        """Some fine-tunes list their new tokens in tokenizer_config.json alone."""
        path = self._folder / "tokenizer_config.json"
        declared = parse(read_json(path, required=False), _Config, path.name).added_tokens_decoder
        known = inner.get_added_tokens_decoder()
        for number, token in sorted(
            (int(key), declared[key]) for key in declared if key.isdecimal()
        ):
            if number in known:
                continue
            if (found := inner.token_to_id(token.content)) is None:
                found = inner.get_vocab_size()
            if found == number:  # The library chooses the id, so only that one can be declared.
                inner.add_tokens([tokenizers.AddedToken(**msgspec.structs.asdict(token))])


def new_nonce() -> str:
    """Nobody can type it, and digits pass unchanged through whatever a template does."""
    return str(secrets.randbelow(9 * 10**19) + 10**19)


class _SpecialTokenEscaper:
    """Replaces with digits each character in a request that could start a special token."""

    def __init__(self, openers: re.Pattern[str], nonce: str, encode_limits: EncodeLimits) -> None:
        self._openers, self._nonce, self._limits = openers, nonce, encode_limits
        self._characters_left = limits.PROMPT_CHARACTERS
        self._digits: dict[str, str] = {}

    def escape(self, data: object) -> object:
        if isinstance(data, str):
            self._spend(len(data))
            return self._openers.sub(self._escape_match, data)
        if isinstance(data, list):
            return [self.escape(item) for item in cast(list[object], data)]
        if isinstance(data, dict):
            items = cast(dict[object, object], data).items()
            return {self.escape(key): self.escape(value) for key, value in items}
        return data

    def unescape(self, text: str) -> str:
        for character, digits in self._digits.items():
            text = text.replace(digits, character)
        return text

    def _escape_match(self, match: re.Match[str]) -> str:
        digits = self._digits[match[0]] = f"{self._nonce}{ord(match[0]):07}"
        self._spend(len(digits))
        return digits

    def _spend(self, characters: int) -> None:
        self._characters_left -= characters
        if self._characters_left < 0:
            raise self._limits.overflow(f"{limits.PROMPT_CHARACTERS} characters")


def _special_token_starts(specials: Collection[str]) -> re.Pattern[str]:
    """Matches the first character of a special token, or of what a template could edit into one.

    Tags such as </think> are left alone, since templates look for them in messages.
    """
    also_before = {"<": r"(?!/?\w+>)|", "[": "|"}
    rests = defaultdict[str, list[str]](list)
    for special in specials:
        rests[special[0]].append(special[1:])
    # Each branch starts with a plain character, which lets a search skip all others quickly.
    branches = (
        f"{re.escape(first)}(?={also_before.get(first, '')}{any_of(rest)})"
        for first, rest in rests.items()
    )
    return re.compile("|".join(branches) or "(?!)")


def _bos_and_eos(inner: Any) -> tuple[list[int], list[int]]:
    """The tokens that the library puts before and after a text."""
    framed = inner.encode("a", add_special_tokens=True)
    mask: list[int] = framed.special_tokens_mask
    added: list[int] = list(compress(framed.ids, mask))
    leading = len(list(takewhile(bool, mask)))
    return added[:leading], added[leading:]

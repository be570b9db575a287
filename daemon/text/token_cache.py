"""Tokenizes a text in pieces, and caches their tokens, so a conversation is tokenized only once.

A text is split only where its pieces, encoded separately, give the tokens of the whole. Encoding
stops as soon as the text is known to be too long.
"""

import re
import threading
from array import array
from collections import OrderedDict
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from hashlib import sha256
from itertools import product
from typing import Any, NamedTuple

from tokenizers import models

from ...models.checkpoint.tokenizer import is_panic
from ..config import limits
from ..errors import RequestError
from .literals import any_of

_SEARCH_WINDOW = 2**16  # A search holds the GIL.
_PROBE_WORDS = "a", "It's", "42", "é", "鱻", "x_"
_PROBE_EDGES = "", " ", "\n\n", ".\n"


class _Gap(NamedTuple):
    """A kind of split point in plain text."""

    place: str
    crossing: str  # Finds a token that lies across one.
    before: str
    after: str


_GAPS = (
    _Gap(r"(?<=\w)(?= \w)", r"\w ", "", " "),  # Between two words.
    _Gap(r"(?<=\S\n)(?=\w)", r"\n\w", "\n", ""),  # Between two lines, for scripts without spaces.
)


class SplitPoints:
    """Uses each kind of split point only if trying it on this tokenizer changes no token."""

    def __init__(self, inner: Any, markers: Collection[str], min_piece: int) -> None:
        """`markers` are the added tokens that the tokenizer `inner` matches."""
        self._inner, self._min_piece = inner, min_piece
        self._added: list[Any] = list(inner.get_added_tokens_decoder().values())
        places: list[str] = []
        # Whether such a token matches depends on its neighbours, which a split would hide.
        if not any(token.single_word for token in self._added):
            places += [gap.place for gap in _GAPS if self._allows(gap)]
            if safe := self._safe_markers(markers):  # First characters rule most places out.
                firsts = re.escape("".join({marker[0] for marker in safe}))
                places.append(f"(?=[{firsts}])(?={any_of(safe)})")
        self._pattern = re.compile("|".join(places) or "(?!)")

    def pieces(self, text: str) -> Iterator[str]:
        """Texts with a common prefix have the same pieces, up to the last one in that prefix."""
        start, searched = 0, self._min_piece
        while searched < min(len(text), start + limits.UNBROKEN_CHARACTERS):
            if found := self._pattern.search(text, searched, searched + _SEARCH_WINDOW):
                yield text[start : found.start()]
                start, searched = found.start(), found.start() + self._min_piece
            else:
                searched += _SEARCH_WINDOW
        yield text[start:]

    def _safe_markers(self, markers: Collection[str]) -> list[str]:
        """Those that a text can be split before, as the library itself does with added tokens."""
        spoiled = {character for token in self._added for character in token.content[1:]}
        spoiled |= {token.content[:1] for token in self._added if token.lstrip}
        edited = {token.content for token in self._added if token.normalized}
        safe = (each for each in markers if each[:1] not in spoiled and each not in edited)
        return [each for each in safe if each[:1].strip()]

    def _allows(self, gap: _Gap) -> bool:
        crossing = re.compile(gap.crossing)
        for token in self._added:
            # The white space that it swallows counts as part of it.
            if crossing.search("\n" * token.lstrip + token.content + " " * token.rstrip):
                return False
        if not self._splits_words_at(gap) and (
            not self._merges_plain_text or any(map(crossing.search, self._spellings))
        ):
            return False
        return all(
            self._encode(left) + self._encode(right) == self._encode(left + right)
            for left, right in _probes(gap)
        )

    def _splits_words_at(self, gap: _Gap) -> bool:
        """Whether the pre-tokenizer splits there, so that no merge can join the two sides."""
        return all(
            self._words(left) + self._words(right) == self._words(left + right)
            for left, right in _probes(gap)
        )

    @property
    def _merges_plain_text(self) -> bool:
        """As SentencePiece's BPE does, in which only a token of the vocabulary joins two sides."""
        model = self._inner.model
        return (
            isinstance(model, models.BPE)
            and not (model.ignore_merges or model.end_of_word_suffix)
            and not model.continuing_subword_prefix
            and "".join(self._words("a b\né")).replace("▁", " ").strip() == "a b\né"
        )

    @cached_property
    def _spellings(self) -> list[str]:
        pieces = map(self._inner.id_to_token, range(self._inner.get_vocab_size(False)))
        return [piece.replace("▁", " ") for piece in pieces if piece and not piece.isalnum()]

    def _words(self, text: str) -> list[str]:
        normalizer, splitter = self._inner.normalizer, self._inner.pre_tokenizer
        text = normalizer.normalize_str(text) if normalizer else text
        return [word for word, _ in splitter.pre_tokenize_str(text)] if splitter else [text]

    def _encode(self, text: str) -> list[int]:
        return self._inner.encode(text, add_special_tokens=False).ids


def _probes(gap: _Gap) -> Iterator[tuple[str, str]]:
    endings = _PROBE_WORDS + ((".", "。") if gap.before else ())
    for left, right, edge in product(endings, _PROBE_WORDS, _PROBE_EDGES):
        yield edge + left + gap.before, gap.after + right + edge


_BATCH_CHARACTERS = 2**16
_SLICING_ERROR = 1024  # Tokens; far more than slicing the longest piece can add.
_BYTES_PER_ENTRY = 256  # Beside its tokens.


@dataclass(frozen=True, kw_only=True)
class EncodeLimits:
    """The request field and cache salt of a text, and how many tokens it may have."""

    field: str = "prompt"
    salt: str = ""  # Pieces are shared only within a salt, or timing would leak others' text.
    context_limit: int | None = None

    @property
    def max_tokens(self) -> int:
        limit = self.context_limit
        return limits.PROMPT_TOKENS if limit is None else limit + limits.TOKENS_PAST_CONTEXT

    def overflow(self, amount: str) -> RequestError:
        message = f"your {self.field} resulted in more than {amount}"
        if self.context_limit is not None:
            limit = f"This model's maximum context length is {self.context_limit} tokens"
            message = f"{limit}, reply included. However, {message}."
        return RequestError(message, param=self.field, code="context_length_exceeded")


NO_LIMITS = EncodeLimits()


class _LruCache:
    """The tokens of the pieces that were used last."""

    def __init__(self, max_bytes: int) -> None:
        self._tokens: OrderedDict[bytes, array[int]] = OrderedDict()
        self._bytes, self._max_bytes = 0, max_bytes
        self._lock = threading.Lock()

    def get(self, key: bytes) -> "array[int] | None":
        with self._lock:
            if key in self._tokens:
                self._tokens.move_to_end(key)
            return self._tokens.get(key)

    def put(self, key: bytes, tokens: "array[int]") -> None:
        with self._lock:
            if key not in self._tokens:
                self._tokens[key] = tokens
                self._bytes += _cost(tokens)
            while self._bytes > self._max_bytes:
                self._bytes -= _cost(self._tokens.popitem(last=False)[1])

    def clear(self) -> None:
        with self._lock:
            self._tokens.clear()
            self._bytes = 0


class TokenCache:
    """Gives what `inner` gives for the whole text, with no token added. Threads may share it."""

    def __init__(
        self, inner: Any, markers: Collection[str], min_piece: int = 1024, max_bytes: int = 2**24
    ) -> None:
        self._inner, self._recent = inner, _LruCache(max_bytes)
        self._split_points = SplitPoints(inner, markers, min_piece)

    def encode(self, text: str, encode_limits: EncodeLimits) -> list[int]:
        if len(text) > limits.PROMPT_CHARACTERS:
            raise encode_limits.overflow(f"{limits.PROMPT_CHARACTERS} characters")
        salt, tokens = sha256(encode_limits.salt.encode()).digest(), array("i")
        for batch in batches(self._split_points.pieces(text)):
            keys = [sha256(salt + piece.encode()).digest() for piece in batch]
            known = {key: self._recent.get(key) for key in keys}
            new = {key: piece for key, piece in zip(keys, batch, strict=True) if known[key] is None}
            for piece in new.values():
                self._check_long(piece, len(tokens), encode_limits)
            for key, encoded in zip(new, encode_batch(self._inner, [*new.values()]), strict=True):
                known[key] = fresh = array("i", encoded)
                self._recent.put(key, fresh)
            for key in keys:
                tokens.extend(known[key] or ())
            if len(tokens) > encode_limits.max_tokens:
                raise encode_limits.overflow(f"{encode_limits.max_tokens} tokens")
        return tokens.tolist()

    def clear(self) -> None:
        self._recent.clear()

    def _check_long(self, piece: str, earlier_tokens: int, encode_limits: EncodeLimits) -> None:
        """Refuses a piece far too long, counting its tokens in slices to bound the memory."""
        if len(piece) > limits.UNBROKEN_CHARACTERS:
            raise encode_limits.overflow(f"{limits.UNBROKEN_CHARACTERS} characters without a break")
        most = encode_limits.context_limit or encode_limits.max_tokens
        room = most - earlier_tokens
        if len(piece) > max(room, _BATCH_CHARACTERS):
            for start in range(0, len(piece), _BATCH_CHARACTERS):
                room -= len(
                    encode_batch(self._inner, [piece[start : start + _BATCH_CHARACTERS]])[0]
                )
                if room < -_SLICING_ERROR:
                    raise encode_limits.overflow(f"{most} tokens")


def encode_batch(inner: Any, texts: list[str]) -> list[list[int]]:
    # The batch form releases the GIL; `encode` would freeze the event loop even from a thread.
    try:
        encodings = inner.encode_batch_fast(texts, add_special_tokens=False)
    except BaseException as error:
        # The library panics when its regular expressions give up, as on megabytes of spaces.
        if not is_panic(error):
            raise
        raise RequestError(f"the model's tokenizer cannot read this prompt: {error}") from None
    return [each.ids for each in encodings]


def batches(pieces: Iterable[str]) -> Iterator[list[str]]:
    batch, size = list[str](), 0
    for piece in pieces:
        batch.append(piece)
        if (size := size + len(piece)) >= _BATCH_CHARACTERS:
            yield batch
            batch, size = [], 0
    yield batch


def _cost(tokens: "array[int]") -> int:
    return _BYTES_PER_ENTRY + len(tokens) * tokens.itemsize

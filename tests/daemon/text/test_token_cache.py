"""Encoding piece by piece, against the library's tokens for the whole text."""

import itertools
import random
import string
import tracemalloc
from functools import cache

import pytest
import tokenizers
from tokenizers import AddedToken, Regex, models, normalizers, processors, trainers
from tokenizers import pre_tokenizers as splitters

from treadle.daemon.errors import RequestError
from treadle.daemon.text import token_cache
from treadle.daemon.text.token_cache import EncodeLimits, TokenCache
from treadle.daemon.text.tokenizer import Tokenizer

ATOMS = [
    *("the", "The", "tide", "it's", "'s", "of the", "7", "2026", "_", "é", "e\u0301", "鱻", "²"),
    *(
        " ",
        " ",
        " ",
        " ",
        "  ",
        "\n",
        "\n",
        "\n\n",
        "\r\n",
        "\t",
        "\xa0",
        ".",
        "。",
        "/",
        "🦦",
        "▁",
    ),
    *("<s>", "</s>", "<", ">", "[X]", "END"),
]
# How Llama 3 and Qwen, and gpt-oss, find words.
WORDS = (
    r"(?i:'s|'t)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
CASED_WORDS = WORDS.replace(r"\p{L}+", r"\p{Lu}*[\p{Ll}\p{Lo}\p{M}]+(?i:'s)?").replace(
    "n]*", "n/]*"
)
BYTES = splitters.ByteLevel(add_prefix_space=False)
ONLY_BYTES = splitters.ByteLevel(add_prefix_space=False, use_regex=False)
SPACES = normalizers.Replace(" ", "▁")


def by_regex(pattern):
    return splitters.Sequence([splitters.Split(Regex(pattern), "isolated"), ONLY_BYTES])


KINDS = {
    "gpt2": {"splitter": BYTES},
    "prefix-space": {"splitter": splitters.ByteLevel(add_prefix_space=True)},
    "qwen": {"normalizer": normalizers.NFC(), "splitter": by_regex(WORDS)},
    "gpt-oss": {"splitter": by_regex(CASED_WORDS)},
    "gemma": {"normalizer": SPACES, "learns_words": True},
    "mistral": {"splitter": splitters.Metaspace("▁", "first", False), "learns_words": True},
    "llama2": {"normalizer": normalizers.Sequence([normalizers.Prepend("▁"), SPACES])},
    "phrases": {"normalizer": SPACES},
    "phrases-in-bytes": {"splitter": ONLY_BYTES},
    "stripped": {"normalizer": normalizers.Strip(), "splitter": BYTES},
    "lstrip": {"splitter": BYTES, "added": [AddedToken("<s>", lstrip=True, special=True)]},
    "rstrip": {"splitter": BYTES, "added": [AddedToken("END", rstrip=True)]},
    "single-word": {"splitter": BYTES, "added": [AddedToken(" the", single_word=True)]},
    "overlapping": {"splitter": BYTES, "added": [AddedToken(">[", normalized=False), "e t"]},
}


def text_of(rng, atoms):
    return "".join(rng.choices(ATOMS, k=atoms))


@cache
def library(kind):
    recipe = KINDS[kind]
    inner = tokenizers.Tokenizer(models.BPE())
    inner.normalizer = recipe.get("normalizer")
    words = splitters.Split(Regex(r"▁?[^▁ \n]+| |\n"), "isolated")
    inner.pre_tokenizer = words if "learns_words" in recipe else recipe.get("splitter")
    rng = random.Random(0)
    trainer = trainers.BpeTrainer(
        vocab_size=450, show_progress=False, initial_alphabet=list(string.printable)
    )
    inner.train_from_iterator([text_of(rng, 30) for _ in range(100)], trainer)
    inner.pre_tokenizer = recipe.get("splitter")
    inner.add_special_tokens(["<s>", "</s>", "[X]"])
    inner.add_tokens(recipe.get("added", []))
    return inner


class Counting:
    """The library, and how many characters it has been given."""

    def __init__(self, kind):
        self._inner, self.characters = library(kind), 0

    def __getattr__(self, name):
        return getattr(self._inner, name)

    def encode_batch_fast(self, texts, **options):
        self.characters += sum(map(len, texts))
        return self._inner.encode_batch_fast(texts, **options)


@pytest.mark.parametrize("kind", KINDS)
def test_pieces_give_the_tokens_of_the_whole(kind):
    inner, rng = library(kind), random.Random(1)
    encoder, text = TokenCache(inner, ["<s>", "</s>", "[X]"], min_piece=1), ""  # Every cut.
    for _ in range(60):
        text = text[: rng.randrange(60)] + text_of(rng, 40)
        assert encoder.encode(text, EncodeLimits()) == inner.encode(text).ids, text


@pytest.mark.parametrize(
    ("kind", "joint"),
    [
        *itertools.product(["gpt2", "qwen", "gpt-oss", "gemma"], [" ", "。\n", "<s>"]),
        ("mistral", " "),
        ("llama2", "<s>"),
    ],
)
def test_only_the_new_end_is_encoded_and_only_under_the_same_salt(kind, joint):
    inner = Counting(kind)
    encoder, text = TokenCache(inner, ["<s>"]), joint.join(map(str, range(1500)))
    encoder.encode(text, EncodeLimits(salt="a"))
    for salt, expected in ("a", range(1, 1100)), ("b", [len(text) + 4]):
        inner.characters = 0
        assert (
            encoder.encode(f"{text} new", EncodeLimits(salt=salt))
            == inner.encode(f"{text} new").ids
        )
        assert inner.characters in expected


def test_memory_of_past_texts_is_bounded():
    encoder, rng = TokenCache(library("gpt2"), [], max_bytes=50_000), random.Random(2)
    tracemalloc.start()
    for _ in range(300):
        encoder.encode(text_of(rng, 30), EncodeLimits())
    kept = tracemalloc.take_snapshot().filter_traces(
        [tracemalloc.Filter(True, token_cache.__file__)]
    )
    tracemalloc.stop()
    assert 20_000 < sum(trace.size for trace in kept.traces) < 75_000


@pytest.mark.parametrize("joint", [" ", ""], ids=["words", "unbroken"])
def test_a_text_far_beyond_the_context_is_refused_after_its_start(joint):
    inner, text = Counting("gpt2"), joint.join(map(str, range(300_000)))
    with pytest.raises(RequestError, match=r"length is 100 tokens.* more than") as refusal:
        TokenCache(inner, []).encode(text, EncodeLimits(context_limit=100))
    assert refusal.value.code == "context_length_exceeded"
    assert inner.characters < len(text) / 5


def test_a_raw_prompt_gets_the_tokens_that_frame_it(tmp_path):
    inner = tokenizers.Tokenizer.from_str(library("gpt2").to_str())
    frame = [(name, inner.token_to_id(name)) for name in ("<s>", "</s>")]
    inner.post_processor = processors.TemplateProcessing("<s> $A </s>", special_tokens=frame)
    inner.save(str(tmp_path / "tokenizer.json"))
    tokenizer = Tokenizer(tmp_path)
    for text in "", "the<s>", f"a{text_of(random.Random(3), 3000)}a":
        assert tokenizer.encode(text) == inner.encode(text).ids
    assert tokenizer.encode("<s>the") == tokenizer.encode("<s>the</s>") == inner.encode("the").ids


@pytest.mark.parametrize("typed", ["", "<s>"], ids=["plain", "with a special token's text"])
def test_clearing_leaves_nothing_of_past_prompts(tmp_path, monkeypatch, typed):
    library("gpt2").save(str(tmp_path / "tokenizer.json"))
    tokenizer, encoded, encode_batch = Tokenizer(tmp_path), [], token_cache.encode_batch
    monkeypatch.setattr(
        token_cache,
        "encode_batch",
        lambda inner, texts: encoded.extend(texts) or encode_batch(inner, texts),
    )
    first = tokenizer.encode_rendered("<s>{}".format, f"the tide{typed}")
    for is_cleared in False, True:
        encoded.clear()
        if is_cleared:
            tokenizer.clear_cache()
        assert tokenizer.encode_rendered("<s>{}".format, f"the tide{typed}") == first
        assert bool(encoded) == is_cleared

"""SmolLM2's real weights, against transformers' greedy replies in float32."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from support.checkpoints import CHATS, SMOLLM2
from support.daemons import serving
from treadle.daemon.serving.hub import locate
from treadle.models.checkpoint.folder import CheckpointError


def test_greedy_text_matches_transformers():
    try:
        locate(SMOLLM2)
    except CheckpointError as error:
        pytest.skip(f"{SMOLLM2}: {error}")
    with serving(SMOLLM2, "--kv-cache", "256MiB") as daemon, ThreadPoolExecutor() as threads:
        # A GPU keeps the checkpoint's bfloat16, where a near-tie may flip a long reply.
        length = 48 if daemon.status()["operations"] == "numpy" else 4
        options = {"temperature": 0, "max_tokens": length, "extra_body": {"return_token_ids": True}}
        replies = threads.map(lambda chat: daemon.chat(messages=chat, **options), CHATS["chats"])
        for reply, expected in zip(replies, CHATS["smollm2"], strict=True):
            (choice,) = reply.choices
            assert reply.usage.prompt_tokens == len(expected["prompt"])
            assert choice.token_ids == expected["reply"][:length]
            assert choice.message.content == expected["text"] or length < len(expected["reply"])

"""Damaged bytes on the links between ranks, over real sockets."""

import os
import socket
import struct
import time
from concurrent.futures import ThreadPoolExecutor
from multiprocessing import Pipe

import msgspec
import pytest

from support.fuzzing import garbled, rounds
from treadle.models.plan import Chunk
from treadle.scheduler.worker.ranks import links
from treadle.scheduler.worker.ranks.messages import (
    ArraySpec,
    Failure,
    Handoff,
    Hello,
    Order,
    ReadPages,
    Reply,
    SplitPass,
)

BYTES = [bytes([each]) for each in range(256)]
SPEC = ArraySpec("hidden", (2, 64), "float32")
CHUNK = Chunk(start=3, tokens=[5, 6], tables=(bytes(8),), adapter="key")
MESSAGES = [
    Hello(1, 4000, 4001),
    Handoff([SPEC], "no memory"),
    Order(SplitPass([CHUNK], True, [SPEC], True), 7),
    Order(ReadPages(1, 0, "file", [bytes(16)])),
    Reply(call=7, failure=Failure("disk", "full"), files=[(0, [bytes(16)])], gone=["file"]),
]


class ClosedError(Exception):
    pass


def close():
    raise ClosedError


@pytest.mark.parametrize("message", MESSAGES, ids=lambda each: type(each).__name__)
def test_a_damaged_message_is_read_as_its_type_or_closes_the_link(message):
    """Any other error would end the reading thread alone, and leave the ranks waiting."""
    ours, theirs = Pipe()
    link, sound, closed = links.Link(ours, close), msgspec.msgpack.encode(message), 0
    theirs.send_bytes(sound)
    assert link.receive(type(message)) == message
    for rng in rounds("rank messages", 200):
        at = rng.randrange(len(sound))
        changed = sound[:at] + rng.randbytes(1) + sound[at + 1 :]
        theirs.send_bytes(rng.choice([changed, garbled(sound, rng, BYTES)]))
        try:
            assert isinstance(link.receive(type(message)), type(message))
        except ClosedError:
            closed += 1
    assert closed


def test_whatever_strangers_send_only_the_holder_of_the_secret_arrives():
    secret, deadline = os.urandom(32), time.monotonic() + 600
    with links._listener("127.0.0.1", 0) as listener, ThreadPoolExecutor(1) as pool:
        address = listener.getsockname()
        arrival = pool.submit(next, links._accept(listener, secret, deadline))
        for rng in rounds("rank strangers", 60):
            answer = rng.choice([b"", b"{sha256}", b"{md5}", b"{\xff}"]) + rng.randbytes(16)
            size = rng.choice([len(answer)] * 4 + [0, -1, -2, 2**31 - 1])
            with socket.create_connection(address) as stranger:
                stranger.sendall(garbled(struct.pack("!i", size) + answer, rng, BYTES))
            assert not arrival.done(), arrival.exception()
        links._dial(*address, secret, deadline).send_bytes(b"ours")
        assert arrival.result().recv_bytes() == b"ours"

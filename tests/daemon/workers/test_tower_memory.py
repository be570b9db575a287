"""A begun reply that needs its tower again, beside other models, with workers that only answer."""

from functools import partial
from types import SimpleNamespace

import pytest
import trio

from support.checkpoints import FIXTURES
from support.in_trio import given_in_trio
from treadle.cache.layout import Footprint, GroupSize
from treadle.daemon.config.settings import ModelSettings, Settings
from treadle.daemon.errors import RequestError
from treadle.daemon.generation.context import Capacity, RequestContext
from treadle.daemon.generation.request import GenerationRequest
from treadle.daemon.images.image import Tile
from treadle.daemon.text.tokenizer import Tokenizer
from treadle.daemon.workers.client import LoadedModel
from treadle.daemon.workers.host import ModelHost
from treadle.daemon.workers.memory import MemoryManager
from treadle.models.plan import Media, Prompt
from treadle.scheduler import protocol

PROCESSOR = SimpleNamespace(tokenizer=Tokenizer(FIXTURES / "tokenizer"))
SHAPE = {"footprint": Footprint((GroupSize(1, 1, None),)), "max_positions": 10**5, "backend": "cpu"}
WEIGHTS, BUDGET = 10_000, 30_000  # A token takes one byte.


def estimate_of(weight_bytes):
    return SimpleNamespace(weight_bytes=weight_bytes, memory_bytes=0, **SHAPE)


class Host(ModelHost):
    """It is its model's worker too."""

    def __init__(self, machine, name, weight_bytes, tower_bytes):
        super().__init__(name, machine.settings, machine.changes)
        self.estimate, self.images, self.is_frozen = estimate_of(weight_bytes), [], False
        ready = protocol.Ready(
            vocab_size=320,
            weight_bytes=weight_bytes,
            operations="plain",
            warning=None,
            tower=protocol.TowerMemory(tower_bytes, 0),
            **SHAPE,
        )
        shared = machine.settings, machine.changes, partial(machine.memory.reserve_tower, self)
        self.model = LoadedModel(name, PROCESSOR, ready, *shared, None)
        self.model.attach(self, ready, None)

    def send(self, command):
        if isinstance(command, protocol.Pixels) and command.data:
            self.images.append(command.hash)

    async def drain(self):
        await trio.lowlevel.checkpoint()

    async def serve(self):
        async with trio.open_nursery() as nursery:
            nursery.start_soon(self.model.pixels.send_forever, self)
            while self.is_busy or not self.unload_reason:
                await trio.sleep(0.05)
                while self.model._calls and not self.is_frozen:
                    self.model._handle(protocol.Done())
            nursery.cancel_scope.cancel()

    def submit(self, image=None, *, tokens=300, made=0):
        async def pixels():
            return b"pixels"

        media = (Media(0, 50, image, size=(10, 10)),) if image else ()
        request = GenerationRequest(
            prompts=[Prompt([7] * tokens, media)],
            params=protocol.SamplingParams(max_tokens=50_000),
            images={image: Tile(image, False, pixels)} if image else {},
        )
        generation = self.model.submit(RequestContext(Capacity()), request)
        generation.choices[0].tokens += [5] * made
        return generation

    async def ask(self, image):
        self.model.apply(protocol.Report([], protocol.SchedulerStats(), wants_pixels=[image]))
        await trio.sleep(2)


class Machine:
    def __init__(self, nursery):
        self.settings, self.changes = Settings(memory_budget=BUDGET), trio.lowlevel.ParkingLot()
        self.nursery, self.hosts = nursery, {}
        self.memory = MemoryManager(self.settings, self.hosts, self.changes)
        nursery.start_soon(self.memory.run)

    def add(self, name, weight_bytes=WEIGHTS, *, tower_bytes=8000, pinned=False):
        async def run():
            await host.serve()
            del self.hosts[name]
            self.memory.rebalance()
            self.changes.unpark_all()

        self.settings.model[name] = ModelSettings(pinned=pinned)
        self.hosts[name] = host = Host(self, name, weight_bytes, tower_bytes)
        self.memory.rebalance()
        self.nursery.start_soon(run)
        return host

    async def load(self, weight_bytes):
        host = ModelHost("new", self.settings, self.changes)
        await self.memory.reserve(host, estimate_of(weight_bytes), at_start=False)


with_machine = given_in_trio(Machine)


def is_at_worker(generation):
    return generation.choices[0].sequence_id is not None


@with_machine
async def test_the_awaited_room_is_kept_from_loads_until_the_client_leaves(machine):
    seeing, busy = machine.add("seeing", pinned=True), machine.add("busy")
    busy.submit()
    reply = seeing.submit(b"a", made=10)
    await seeing.ask(b"a")
    assert (reply.error, is_at_worker(reply), busy.is_evicted) == (None, False, True)
    with pytest.raises(RequestError, match="try again"):
        await machine.load(1000)
    seeing.model.end(reply)
    await trio.sleep(1)
    await machine.load(1000)


@with_machine
async def test_the_wait_has_a_limit(machine):
    seeing = machine.add("seeing")
    machine.add("busy").submit()
    reply = seeing.submit(b"a", made=10)
    await seeing.ask(b"a")
    await trio.sleep(290)
    assert not reply.error
    await trio.sleep(10)
    assert reply.error.status == 503


@with_machine
async def test_a_reply_that_has_outgrown_the_room_does_not_wait_for_itself(machine):
    seeing = machine.add("seeing")
    reply = seeing.submit(b"a", made=10_000)
    await seeing.ask(b"a")
    assert reply.error.status == 503


@with_machine
async def test_an_evicted_model_does_not_wait_for_the_one_that_waits_for_it(machine):
    seeing, other = machine.add("seeing", tower_bytes=2000), machine.add("other")
    reply, long = seeing.submit(b"a", made=10), other.submit(tokens=9000)
    await trio.sleep(1)
    assert (seeing.is_evicted, is_at_worker(long)) == (True, False)
    await seeing.ask(b"a")
    assert (reply.error.status, other.is_evicted, is_at_worker(long)) == (503, False, True)


@with_machine
async def test_two_pinned_models_take_turns(machine):
    hosts = [machine.add(name, 5000, tower_bytes=9000, pinned=True) for name in "ab"]
    busy = machine.add("busy")
    request, replies = busy.submit(), [each.submit(b"a", made=10) for each in hosts]
    for each in hosts:
        await each.ask(b"a")
    busy.model.end(request)
    await trio.sleep(2)
    (first,) = (n for n in (0, 1) if is_at_worker(replies[n]))
    replies[first].choices[0].tokens.append(5)
    await trio.sleep(1)
    assert [(each.error, is_at_worker(each)) for each in replies] == [(None, True)] * 2


@with_machine
async def test_a_model_that_loses_a_node_waits_for_an_image_to_be_encoded(machine):
    seeing, spread = machine.add("seeing", pinned=True), machine.add("spread", 3000)
    spread.submit(made=3)
    request = seeing.submit(b"a")
    await seeing.ask(b"a")
    machine.nursery.start_soon(machine.memory.reserve_before_busy, spread, estimate_of(11_000))
    await trio.sleep(10)
    assert spread.estimate.weight_bytes == 3000
    request.choices[0].tokens.append(5)
    await trio.sleep(1)
    assert (spread.estimate.weight_bytes, seeing.tower_bytes) == (11_000, 0)


@with_machine
async def test_no_pixels_go_before_every_cache_has_shrunk(machine):
    seeing, busy = machine.add("seeing"), machine.add("busy")
    slow, request = machine.add("slow", 100, pinned=True), busy.submit()
    slow.submit()
    seeing.submit(b"a", made=10)
    await seeing.ask(b"a")
    slow.is_frozen = True
    busy.model.end(request)
    await trio.sleep(2)
    seeing.submit(b"b")
    await seeing.ask(b"b")
    assert seeing.tower_bytes
    assert not seeing.images
    slow.is_frozen = False
    await trio.sleep(1)
    assert seeing.images == [b"b"]


@with_machine
async def test_a_reply_goes_on_when_a_new_request_with_its_image_is_refused(machine):
    seeing, busy = machine.add("seeing"), machine.add("busy")
    busy.submit()
    reply, new = seeing.submit(b"a", made=10), seeing.submit(b"a")
    await seeing.ask(b"a")
    assert (new.error.status, is_at_worker(reply), busy.is_evicted) == (503, True, False)

"""What the daemon sends of an image, and when, against a worker that only listens."""

from types import SimpleNamespace

import trio
from trio.testing import wait_all_tasks_blocked

from support.checkpoints import FIXTURES
from support.in_trio import given_in_trio
from treadle.cache.layout import Footprint, GroupSize
from treadle.daemon.config.settings import Settings
from treadle.daemon.errors import RequestError
from treadle.daemon.generation.context import Capacity, RequestContext
from treadle.daemon.generation.request import GenerationRequest
from treadle.daemon.images.image import Tile
from treadle.daemon.text.tokenizer import Tokenizer
from treadle.daemon.workers.client import LoadedModel
from treadle.models.plan import Media, Prompt
from treadle.scheduler.protocol import (
    AddRequest,
    Cancel,
    Pixels,
    Ready,
    Report,
    SamplingParams,
    SchedulerStats,
    TowerMemory,
    UnloadTower,
)

PROCESSOR = SimpleNamespace(tokenizer=Tokenizer(FIXTURES / "tokenizer"))
READY = Ready(
    max_positions=1000,
    vocab_size=320,
    weight_bytes=0,
    footprint=Footprint((GroupSize(1, 1, 10),)),  # A byte for each token of a window of ten.
    backend="cpu",
    operations="plain",
    warning=None,
    tower=TowerMemory(100, 0),
)
SIZE = 1000, 2000
PIXELS = bytes(range(250)) * 24_000


class Rig:
    def __init__(self, nursery):
        self.sent, self.decoded = [], []
        changes = trio.lowlevel.ParkingLot()
        self.model = LoadedModel("model", PROCESSOR, READY, Settings(), changes, self.reserve, None)
        self.model.context_limit = self.model.kv_budget = 1000
        self.model.grant(1000)
        self.model.attach(self, READY, None)
        self.sent.clear()
        nursery.start_soon(self.model.pixels.send_forever, self)
        nursery.start_soon(self.model.tower.unload_when_idle)

    def send(self, command):
        self.sent.append(command)

    async def drain(self):
        await trio.sleep(0.001)

    async def reserve(self, generation, key, *, before_busy):
        self.model.tower_bytes = 100

    def submit(self, *names, new=(), is_bidirectional=False):
        def tile(name):
            async def pixels():
                self.decoded.append(name)
                if name == b"broken":
                    raise RequestError("it is cut short")
                return PIXELS

            return Tile(name, name in new, pixels)

        media = tuple(
            Media(50 * n, 50, name, is_bidirectional, size=SIZE) for n, name in enumerate(names)
        )
        request = GenerationRequest(
            prompts=[Prompt([7] * 300, media)],
            params=SamplingParams(max_tokens=5),
            images={name: tile(name) for name in names},
        )
        return self.model.submit(RequestContext(Capacity()), request)

    async def ask(self, *names):
        self.model.apply(Report([], SchedulerStats(), wants_pixels=list(names)))
        await trio.sleep(1)

    def received(self):
        parts = [each for each in self.sent if isinstance(each, Pixels)]
        return [
            (last.hash, b"".join(each.data for each in parts if each.hash == last.hash))
            for last in parts
            if last.is_last
        ]


with_rig = given_in_trio(Rig)


@with_rig
async def test_a_new_image_goes_unasked_and_an_old_one_only_when_asked(rig):
    rig.submit(b"old", b"new", new=[b"new"])
    assert rig.sent[0] == Pixels(b"new")
    await rig.ask(b"new")  # This crossed the announcement.
    assert (rig.decoded, rig.received()) == ([b"new"], [(b"new", PIXELS)])
    await rig.ask(b"old")
    assert rig.received()[1:] == [(b"old", PIXELS)]


@with_rig
async def test_only_the_first_of_many_new_images_go_unasked(rig):
    rig.submit(*(names := [b"a", b"b", b"c", b"d"]), new=names)
    await rig.ask()
    assert rig.decoded == [b"a", b"b"]


@with_rig
async def test_other_commands_pass_an_image_that_is_on_its_way(rig):
    rig.submit(b"a", new=[b"a"])
    await wait_all_tasks_blocked()
    rig.submit()
    await rig.ask()
    before = rig.sent[: [isinstance(each, AddRequest) for each in rig.sent].index(True, 2)]
    assert sum(len(each.data) for each in before if isinstance(each, Pixels)) == 2**18


@with_rig
async def test_an_image_that_cannot_be_had_is_answered_with_nothing(rig):
    rig.model.end(rig.submit(b"gone", new=[b"gone"]))
    broken, other = rig.submit(b"broken"), rig.submit(b"a")
    await rig.ask(b"broken", b"a")
    assert rig.received() == [(b"gone", b""), (b"broken", b""), (b"a", PIXELS)]
    assert (str(broken.error), other.error) == ("it is cut short", None)
    assert rig.sent.index(Cancel(1)) < rig.sent.index(Pixels(b"broken", is_last=True))


@with_rig
async def test_the_tower_is_unloaded_ten_minutes_after_the_last_request_with_an_image(rig):
    generation = rig.submit(b"a", new=[b"a"])
    await trio.sleep(1000)
    assert not rig.model.tower.unload("its memory is needed")
    rig.model.end(generation)
    await trio.sleep(599)
    rig.model.end(rig.submit())
    assert UnloadTower() not in rig.sent
    await trio.sleep(2)
    assert (rig.sent[-1], rig.model.tower_bytes) == (UnloadTower(), 0)
    assert rig.model.kv_bytes_promised == 1100  # Until the worker has answered.


@with_rig
async def test_a_bidirectional_span_waits_for_room_beyond_its_window(rig):
    rig.model.grant(59)
    rig.submit(b"a", is_bidirectional=True)
    assert not any(isinstance(each, AddRequest) for each in rig.sent)
    rig.model.grant(60)
    assert isinstance(rig.sent[-1], AddRequest)

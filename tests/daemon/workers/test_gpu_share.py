"""The daemon's client and a real worker loop, over a simulated device and its clock."""

import inspect
from collections import deque
from functools import wraps
from queue import Empty
from types import SimpleNamespace

import pytest
import trio
import trio.testing

from support.checkpoints import FIXTURES
from support.daemons import eventually
from support.pixels import pixels_of
from support.simulation import simulated_engine, true_reply
from treadle.daemon.config.settings import Settings
from treadle.daemon.generation.context import Capacity, RequestContext
from treadle.daemon.generation.request import GenerationRequest
from treadle.daemon.text.tokenizer import Tokenizer
from treadle.daemon.workers.client import LoadedModel
from treadle.daemon.workers.gpu_share import GpuShare
from treadle.models.plan import Media, Prompt
from treadle.scheduler.protocol import AddRequest, Report, SamplingParams
from treadle.scheduler.worker.loop import Worker

PROCESSOR = SimpleNamespace(tokenizer=Tokenizer(FIXTURES / "tokenizer"))
LONGEST = 10**5
READY = SimpleNamespace(
    footprint=SimpleNamespace(longest_context=lambda *_: LONGEST),
    max_positions=LONGEST,
    backend="cpu",
)


def in_trio(test):
    @wraps(test)
    def run(**arguments):
        async def main():
            if inspect.isawaitable(result := test(**arguments)):
                await result

        trio.run(main, clock=trio.testing.MockClock(autojump_threshold=0))

    return run


class Rig:
    """It is both ends of the socket. A command takes a millisecond, so the next step has begun."""

    def __init__(self, share, **options):
        self.engine, self.device = simulated_engine(**options)
        self.settings, self._queue = Settings(gpu_share=share), deque()
        changes = trio.lowlevel.ParkingLot()
        self.model = LoadedModel("m", PROCESSOR, READY, self.settings, changes, None, None)
        self.model.context_limit = LONGEST
        self.model.grant(10**7)
        self.model.attach(SimpleNamespace(send=self.put), READY, None)
        self._queue.clear()
        self.share = GpuShare(self.settings, self.model.pause_until)
        self.model.on_busy = self.share.charge
        link = SimpleNamespace(commands=self, send=self._receive)
        self.worker = Worker(self.engine, link, open_disk=None, clock=lambda: self.device.now)

    @property
    def busy_seconds(self):
        """By the device's own account."""
        device, tower = self.device, self.device.tower
        steps = [plan.chunks for plan in device.plans if plan.chunks]
        tokens = sum(len(chunk.tokens) for chunks in steps for chunk in chunks)
        encoding = len(tower.encoded) * tower.pieces * tower.piece_seconds
        return len(steps) * device.step_seconds + tokens * device.token_seconds + encoding

    def submit(self, prompt, max_tokens):
        params = SamplingParams(max_tokens=max_tokens)
        request = GenerationRequest(prompts=[Prompt(prompt)], params=params)
        return self.model.submit(RequestContext(Capacity()), request)

    def until(self, is_done):
        for _ in range(10_000):
            if is_done():
                return
            self.worker.step()
        pytest.fail("the worker spins")

    def finish(self, generation):
        self.until(lambda: not generation.unfinished)
        return generation.choices[0].tokens

    def put(self, command):
        self._queue.append((self.device.now + 0.001, command))

    def empty(self):
        return not self._queue or self._queue[0][0] > self.device.now

    def get(self, timeout=None):
        if not self._queue:
            assert self.device.is_idle, "the worker waits with a step's outputs undelivered"
            self.device.now += timeout
            raise Empty
        at, command = self._queue.popleft()
        self.device.now = max(self.device.now, at)
        return command

    def _receive(self, report):
        assert isinstance(report, Report)
        trio.lowlevel.current_clock().jump(max(0, self.device.now - trio.current_time()))
        self.model.apply(report)
        for media_hash in report.wants_pixels:
            self.put(pixels_of(media_hash))


@pytest.mark.parametrize("share", [1, 0.9, 0.5, 0.1])
@pytest.mark.parametrize(
    "options",
    [{}, {"overlaps": False}, {"step_seconds": 0.3}, {"drafter": lambda at: at % 4, "depth": 3}],
    ids=["overlapped", "waited for", "slow", "drafted"],
)
@in_trio
def test_the_device_is_busy_for_its_share_and_the_tokens_are_the_same(share, options):
    rig, prompt = Rig(share, **options), list(range(40))
    assert rig.finish(rig.submit(prompt, 500)) == true_reply(prompt, 500)
    # The last burst is not paid for yet: less than a pause, and two steps that were under way.
    unpaid = 0.05 + 2 * rig.device.step_seconds * (1 / share - 1) if share < 1 else 0
    late = 0.001 * (1 + (rig.device.now - rig.busy_seconds) / 0.05)  # The request, and each pause.
    assert -late <= rig.busy_seconds / share - rig.device.now <= unpaid


@in_trio
def test_requests_of_one_step_pay_for_each_other():
    rig = Rig(0.25, step_seconds=0.1)
    for token in range(100):
        rig.finish(rig.submit([token], 1))
    assert rig.busy_seconds / rig.device.now == pytest.approx(0.25, rel=0.02)


@in_trio
def test_the_vision_tower_keeps_to_the_share():
    rig = Rig(0.25)
    rig.device.tower.pieces, rig.device.tower.piece_seconds = 500, 0.02
    prompt = Prompt([7] * 40, (Media(4, 20, b"a"),))
    # Stands for this request, which passes the pixels' sender by.
    rig.model._submitted[-1] = SimpleNamespace(request=SimpleNamespace(images={})), None
    rig.put(AddRequest(id=0, prompt=prompt, params=SamplingParams(max_tokens=1)))
    rig.until(lambda: rig.device.tower.encoded)
    assert rig.busy_seconds / rig.device.now == pytest.approx(0.25, rel=0.02)


@in_trio
def test_pauses_are_in_no_steps_cost():
    def step_seconds(share):
        rig, seen = Rig(share), []
        rig.engine.scheduler.prefill_budget.observe = lambda _, seconds: seen.append(seconds)
        rig.finish(rig.submit([1, 2, 3], 100))
        return seen

    assert step_seconds(0.1) == pytest.approx(step_seconds(1))


@in_trio
def test_a_pause_hears_arrivals_cancellations_and_a_reload():
    rig = Rig(0.05, step_seconds=1)
    first = rig.submit([1, 2, 3], 100)
    rig.until(lambda: len(first.choices[0].tokens) > 1 and not rig.engine.has_running_step)
    paused_at, steps = rig.device.now, len(rig.device.plans)
    rig.model.end(first)
    second = rig.submit([4, 5], 5)
    rig.until(lambda: rig.model.report.stats.waiting)
    assert (rig.model.report.stats.running, len(rig.device.plans)) == (0, steps)
    rig.settings.gpu_share = 1
    rig.share.apply_settings()
    assert rig.finish(second) == true_reply([4, 5], 5)
    assert rig.device.now - paused_at == pytest.approx(5, abs=0.01)


@in_trio
async def test_time_that_workers_share_is_paid_for_once():
    pauses = []
    share = GpuShare(Settings(gpu_share=0.5), pauses.append)
    for began, ended in [(0, 0.3), (0.3, 0.6), (0, 1), (0.9, 1.2)]:
        await trio.sleep_until(ended)
        share.charge((began, ended))
    assert pauses == pytest.approx([0.6, 1.2, 2.0, 2.4])


@in_trio
async def test_a_pause_is_no_stall_and_hides_none():
    rig, killed_at = Rig(0.5), []
    rig.settings.stall_seconds = 10
    rig.submit([1], 1)
    worker = SimpleNamespace(kill=lambda _: killed_at.append(trio.current_time()))
    async with trio.open_nursery() as nursery:
        nursery.start_soon(rig.model.watch, worker)
        for _ in range(8):  # As another model's steps would have it: 30 s paused, and 3 s not.
            rig.model.pause_until(trio.current_time() + 30)
            await trio.sleep(33)
    assert killed_at == [pytest.approx(4 * 30 + 10, abs=1)]


def test_a_reload_reaches_a_real_worker_within_a_reply(treadled):
    def tokens(stream):
        return [token for chunk in stream for token in chunk.choices[0].token_ids]

    def start():
        extras = {"ignore_eos": True, "return_token_ids": True}
        return treadled.complete([5], max_tokens=12, temperature=0, stream=True, extra_body=extras)

    expected = tokens(start())
    treadled.configure('gpu_share = "5%"')
    (treadled.home / "slow").touch()
    before, stream = treadled.status(), start()
    eventually(lambda: treadled.status()["completion_tokens"] > before["completion_tokens"])
    treadled.configure("")
    assert tokens(stream) == expected
    assert treadled.status()["worker_pid"] == before["worker_pid"]

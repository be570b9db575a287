"""Keeps the device busy: the host plans one step while the device runs the one before."""

import time
from collections.abc import Callable
from typing import Protocol

from ..models.plan import Outcome, Plan
from .jobs import Output
from .policy import Batch, Scheduler


class RunningStep(Protocol):
    def outcomes(self) -> list[Outcome]: ...


class StepRunner(Protocol):
    @property
    def overlaps(self) -> bool: ...

    def launch(self, plan: Plan) -> RunningStep: ...


class Engine:
    def __init__(
        self,
        scheduler: Scheduler,
        runner: StepRunner,
        clock: Callable[[], float] = time.perf_counter,
    ) -> None:
        self.scheduler = scheduler
        self._runner, self._clock = runner, clock
        self._under_way: tuple[Batch, RunningStep] | None = None
        self._began = 0.0  # When the device could start on the step under way.

    @property
    def is_idle(self) -> bool:
        return self.scheduler.is_idle and self._under_way is None

    def advance(self) -> list[Output]:
        """Finish one step, and return its news."""
        current = self._under_way
        if current is None:
            self._began = self._clock()
            current = self._launch()
        if current is None:
            return []
        batch, step = current
        # A prefill is long, and whatever arrives or hangs up meanwhile should shape the next step.
        overlap = self._runner.overlaps and batch.plan.only_decodes
        launched_at = self._clock()
        self._under_way = self._launch() if overlap else None
        outcomes = step.outcomes()
        now = self._clock()
        seconds, self._began = now - self._began, now
        if self._under_way and not self._under_way[0].plan.only_decodes:
            # Building a prefill's graph takes long, and that time is not the decode step's.
            seconds, self._began = None, launched_at
        return self.scheduler.settle(batch, outcomes, seconds)

    def give_back_memory(self) -> None:
        """Shrink the pools to the pages that are cached. The engine must be idle."""
        self.scheduler.cache.trim()
        self._runner.launch(Plan([], self.scheduler.cache.take_resizes()))

    def _launch(self) -> tuple[Batch, RunningStep] | None:
        batch = self.scheduler.plan()
        return (batch, self._runner.launch(batch.plan)) if batch else None

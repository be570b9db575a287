"""The arithmetic of the memory budget: which models fit, and each cache's share.

A model reserves its weights and a small cache. The caches share what the weights leave, less some
headroom for activations.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from ...cache.layout import Footprint
from ...scheduler.probe_messages import MemoryEstimate
from ..errors import RequestError
from ..units import format_size

_LEAST_TOKENS = 1024
# Shrinking a cache copies it, so one that grows takes a whole step of the room at a time.
_STEPS = 16


@dataclass(frozen=True)
class Reservation:
    """The least memory that a model needs."""

    name: str
    weight_bytes: int
    cache_bytes: int
    kv_cache: int | None = None  # Its setting.
    obstacle: Literal["pinned", "busy", "named at start"] | None = None  # Why it cannot be evicted.
    request_bytes: int = 0  # The part of `cache_bytes` that it gives up when its requests end.
    tower_bytes: int = 0  # Likewise of `weight_bytes`.

    @property
    def when_idle(self) -> "Reservation":
        weights, cache = self.weight_bytes - self.tower_bytes, self.cache_bytes - self.request_bytes
        return Reservation(self.name, weights, cache, self.kv_cache)

    @classmethod
    def of(cls, name: str, estimate: MemoryEstimate, kv_cache: int | None) -> "Reservation":
        minimum = least_cache(estimate.footprint, estimate.max_positions, kv_cache)
        return cls(name, estimate.weight_bytes, minimum, kv_cache)


def least_cache(footprint: Footprint, max_positions: int, kv_cache: int | None) -> int:
    minimum = footprint.peak_bytes(min(_LEAST_TOKENS, max_positions))
    return min(minimum, kv_cache or minimum)


def cache_room(budget: int, models: Sequence[Reservation]) -> int:
    """For all of their caches together. It is negative if the weights do not fit.

    The rest is for a step's activations, MLX's idle buffers, and the copy of a pool being resized.
    An owner who sets `kv_cache` has decided how much of that to risk.
    """
    spare = budget - sum(model.weight_bytes for model in models)
    headroom = max(0, min(spare // 4, 2**30 + budget // 10))
    asked = max((model.kv_cache or 0 for model in models), default=0)
    return max(spare - headroom, min(spare, asked))


def spare_bytes(budget: int, models: Sequence[Reservation]) -> int:
    """Negative if they do not fit together."""
    return cache_room(budget, models) - sum(model.cache_bytes for model in models)


def kv_budget(budget: int, model: Reservation, pinned: Sequence[Reservation]) -> int:
    """The most cache that it can get, which is when every model that can be evicted has been.

    That depends on the settings alone, and so does the context that follows from it.
    """
    others = [each for each in pinned if each.name != model.name]
    maximum = max(0, model.cache_bytes + spare_bytes(budget, [model, *others]))
    return min(maximum, model.kv_cache or maximum)


def context_limit(
    budget: int, model: Reservation, estimate: MemoryEstimate, pinned: Sequence[Reservation]
) -> int:
    """For a model that is not loaded. 0 if it would be refused."""
    if (maximum := kv_budget(budget, model, pinned)) < model.cache_bytes:
        return 0
    return estimate.footprint.longest_context(maximum, estimate.max_positions)


def admit(budget: int, model: Reservation, others: Sequence[Reservation]) -> list[str]:
    """The models to evict for this one. `others` come in the order in which to evict them."""
    staying = [each for each in others if each.obstacle]
    if spare_bytes(budget, [model, *staying]) < 0:
        raise _refusal(budget, model, staying)
    evictable, evicted = [each for each in others if not each.obstacle], list[str]()
    # The headroom shrinks with what the weights leave, so an idle model must not use it all up.
    while evictable and spare_bytes(budget, [model, *staying, *evictable]) < budget // 16:
        evicted.append(evictable.pop(0).name)
    return evicted


def _refusal(budget: int, model: Reservation, staying: Sequence[Reservation]) -> RequestError:
    message = (
        f"{model.name} needs {format_size(model.weight_bytes)} for weights, at least "
        f"{format_size(model.cache_bytes)} for its cache and some room to compute, and the memory "
        f"budget is {format_size(budget)}"
    )
    for each in staying:
        held = format_size(each.weight_bytes + each.cache_bytes)
        message += f"; {each.name} is {each.obstacle} and holds {held}"
    lasting = [each.when_idle for each in staying if each.obstacle != "busy"]
    is_temporary = spare_bytes(budget, [model, *lasting]) >= 0
    advice = "try again" if is_temporary else "raise memory_budget or choose a smaller model"
    return lacks_memory(f"{message}; {advice}", is_temporary=is_temporary)


def tower_refusal(
    budget: int, model: Reservation, tower_bytes: int, others: Sequence[Reservation]
) -> RequestError:
    """`model` counts its tower, and the cache that this one request needs."""
    pinned = [each.when_idle for each in others if each.obstacle == "pinned"]
    is_temporary = spare_bytes(budget, [model, *pinned]) >= 0
    advice = "try again" if is_temporary else "raise memory_budget or lower max_image_tokens"
    message = (
        f"{model.name} needs {format_size(tower_bytes)} more to encode this image, for which the "
        f"memory budget of {format_size(budget)} has no room; {advice}"
    )
    return lacks_memory(message, is_temporary=is_temporary)


def tower_overflow(most: int, tokens: int) -> RequestError:
    message = (
        f"This model's maximum context length is {most} tokens while its vision tower encodes an "
        f"image. However, your prompt resulted in {tokens} tokens."
    )
    return RequestError(message, code="context_length_exceeded")


def context_shrank(model: str, tokens: int) -> RequestError:
    message = f"the settings have changed, and leave {model} {tokens} tokens"
    return lacks_memory(message, is_temporary=False)


def lacks_memory(message: str, *, is_temporary: bool) -> RequestError:
    status = 503 if is_temporary else 400  # Clients retry the first.
    return RequestError(message, param="model", status=status, code="insufficient_memory")


def memory_will_come(error: RequestError) -> bool:
    return (error.status, error.code) == (503, "insufficient_memory")


@dataclass(frozen=True, kw_only=True)
class Demand:
    """One model's, in bytes."""

    minimum: int
    maximum: int
    granted: int  # At present.
    occupied: int  # By pages, held or cached.
    longest: int = 0  # What its longest sequence needs.
    live: int = 0  # What all of its sequences need. 0 if it is idle.
    since: float = 0.0  # When its oldest request came or, if it is idle, when its last one ended.


def divide(room: int, demands: Sequence[Demand]) -> list[int]:
    """Each model's share of `room`. In order, each step as far as the room goes:

    1. Every model gets its least cache, even beyond `room`.
    2. Each model's longest sequence gets all that it needs or nothing, the oldest request's first.
    3. Busy models share what their other sequences need, and then what their cached pages take.
    4. Idle models keep their cached pages, the most recently used first.
    5. The rest is shared out ahead of need, so that most requests need not wait for memory.
    """
    shares, step = [demand.minimum for demand in demands], max(1, room // _STEPS)
    by_age = sorted(enumerate(demands), key=lambda pair: pair[1].since)
    busy = {at: demand for at, demand in by_age if demand.live}

    def fill(goals: dict[int, int]) -> None:
        """Equal parts of what is left, where those that need less leave the rest to the others."""
        lacks = {at: min(goal, demands[at].maximum) - shares[at] for at, goal in goals.items()}
        for served, at in enumerate(sorted(lacks, key=lacks.__getitem__)):
            shares[at] += max(0, min(lacks[at], (room - sum(shares)) // (len(lacks) - served)))

    for at, demand in busy.items():
        if min(demand.longest, demand.maximum) - shares[at] <= room - sum(shares):
            fill({at: demand.longest})
    fill({at: demand.live for at, demand in busy.items()})
    fill({at: (max(each.live, each.occupied) // step + 2) * step for at, each in busy.items()})
    for at, demand in reversed(by_age):
        fill({at: demand.occupied})
    kept = [max(each.minimum, min(each.granted, each.maximum)) for each in demands]
    if sum(kept) <= room and all(old >= new for old, new in zip(kept, shares, strict=True)):
        shares = kept  # Nobody is short, so nothing is taken away.
    fill({at: demand.maximum for at, demand in by_age})
    return shares

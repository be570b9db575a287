"""Sharing one memory budget. A model reserves its weights and the most that its cache may take."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from ..errors import RequestError
from ..sizes import format_size
from .inspection import Needs

# For a cache whose size is left to us: what it cannot do without, and what is worth an eviction.
_LEAST_TOKENS = 1024
_AMPLE_TOKENS = 32_768


@dataclass(frozen=True)
class Tenant:
    name: str
    reserved: int
    obstacle: Literal["pinned", "busy", "named at start"] | None


@dataclass(frozen=True)
class Admission:
    kv_budget: int
    evict: list[str]


def admit(
    name: str,
    needs: Needs,
    kv_cache: int | None,
    budget: int,
    tenants: Sequence[Tenant],
    *,
    sharers: int = 1,
) -> Admission:
    """`tenants` come in the order in which to evict them.

    Without `kv_cache`, what the weights leave is split evenly between the `sharers`, who are this
    model and those about to follow it, and one more part is left for activations and later models.
    """

    def cache_for(tokens: int) -> int:
        return needs.kv_bytes_per_token * min(tokens, needs.max_positions)

    least = kv_cache or cache_for(_LEAST_TOKENS)
    ample = kv_cache or cache_for(_AMPLE_TOKENS) * (sharers + 1)
    staying = [tenant for tenant in tenants if tenant.obstacle]
    if needs.weight_bytes + least > budget - sum(tenant.reserved for tenant in staying):
        raise _refusal(name, needs.weight_bytes, least, budget, staying)
    spare = budget - sum(tenant.reserved for tenant in tenants) - needs.weight_bytes
    evict: list[str] = []
    for tenant in tenants:
        if spare < ample and not tenant.obstacle:
            evict.append(tenant.name)
            spare += tenant.reserved
    return Admission(kv_cache or max(least, spare // (sharers + 1)), evict)


def _refusal(
    name: str, weights: int, cache: int, budget: int, staying: Sequence[Tenant]
) -> RequestError:
    message = (
        f"{name} needs {format_size(weights + cache)} ({format_size(weights)} of weights and "
        f"{format_size(cache)} of cache), and the memory budget is {format_size(budget)}"
    )
    for tenant in staying:
        message += f"; {tenant.name} is {tenant.obstacle} and holds {format_size(tenant.reserved)}"
    lasting = sum(tenant.reserved for tenant in staying if tenant.obstacle != "busy")
    may_pass = weights + cache <= budget - lasting
    advice = "try again" if may_pass else "change kv_cache, memory_budget or the model"
    status = 503 if may_pass else 400  # Clients retry the first.
    return RequestError(
        f"{message}; {advice}", param="model", status=status, code="insufficient_memory"
    )

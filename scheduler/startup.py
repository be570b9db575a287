"""From a `Load` message to an engine that has been warmed up."""

from pathlib import Path

import mlx.core as mx

from ..cache.index import PrefixCache
from ..cache.layout import Layout
from ..models.checkpoint.folder import CheckpointError
from ..models.checkpoint.identity import identity
from ..models.checkpoint.weights import Weights, read_tensors
from ..models.device import choose_forward, open_device
from ..models.drafters.base import Drafter
from ..models.drafters.kinds import LOOKUP, OFF
from ..models.drafters.load import build_drafter
from ..models.grammar import Grammars
from ..models.load import load_model
from ..models.plan import Sampling
from ..models.runner import Runner
from .drafting import Drafting
from .engine import Engine
from .jobs import Submit
from .messages import Load, Ready
from .policy import Limits, Scheduler

_SMALLEST_CONTEXT = 32
_WARM_UP_TOKENS = 300  # Enough for both roads through attention.
_WARM_UP_REPLY = 5
_WARM_UP_DEPTH = 2
# Between them these use every sampling operation, each of which a GPU compiles on first use.
_WARM_UP_SAMPLINGS = (
    Sampling(),
    Sampling(temperature=1, top_k=8, top_p=0.9, presence_penalty=1, logit_bias={0: 100}),
)
_WARM_UP_GRAMMAR = "start: /[a-z]+/"


def start_engine(order: Load) -> tuple[Engine, Ready]:
    device, folder = open_device(), Path(order.folder)
    grammars = Grammars(folder)
    model = load_model(folder, through_numpy=device.prefers_numpy)
    draft, folders = order.draft, order.checkpoints
    if len(folders) > 1:
        weights = Weights(read_tensors(folders[1]), through_numpy=device.prefers_numpy)
        model = build_drafter(model, folder, folders[1], weights)
    mx.clear_cache()
    weight_bytes = mx.get_active_memory()
    layout = Layout(model.states, order.kv_bits)
    budget = device.default_kv_budget(weight_bytes) if order.kv_budget is None else order.kv_budget
    if budget < (least := layout.peak_bytes(_SMALLEST_CONTEXT)):
        raise CheckpointError(
            f"a KV cache of {budget:,} bytes is too small, since {_SMALLEST_CONTEXT} tokens take "
            f"{least:,}; raise --kv-cache or choose a smaller model"
        )
    choice = choose_forward(
        model,
        device,
        kv_bits=order.kv_bits,
        shares_keys=draft != OFF,
        use_kernels=order.use_kernels,
    )
    runner, cache = Runner(model, choice.forward), PrefixCache(layout, budget)
    context_limit = layout.longest_context(budget, model.max_positions)

    def drafting_at(depth: int | None) -> Drafting | None:
        return None if draft == OFF else Drafting(looks_up=draft == LOOKUP, depth=depth)

    if device.dialect:
        # Drafting once compiles its kernels. The bias makes the text repeat, for a lookup.
        for drafting in [None] if draft == OFF else [None, drafting_at(_WARM_UP_DEPTH)]:
            scheduler = Scheduler(cache, "warm-up", Limits(), grammars=grammars, drafting=drafting)
            _warm_up(Engine(scheduler, runner), context_limit)
    grammars.finish_loading()
    ready = Ready(
        context_limit=context_limit,
        vocab_size=model.vocab_size,
        weight_bytes=weight_bytes,
        kv_budget=budget,
        backend=device.name,
        operations=choice.operations,
        warning=choice.warning,
        kv_bits=order.kv_bits,
        drafter=model.name if isinstance(model, Drafter) else None if draft == OFF else LOOKUP,
    )
    scheduler = Scheduler(
        cache,
        identity(folders, layout),
        Limits(),
        grammars=grammars,
        drafting=drafting_at(order.draft_depth),
    )
    return Engine(scheduler, runner), ready


def _warm_up(engine: Engine, context_limit: int) -> None:
    for samplings in (_WARM_UP_SAMPLINGS[:1], _WARM_UP_SAMPLINGS[1:], _WARM_UP_SAMPLINGS):
        for number, sampling in enumerate(samplings):
            engine.scheduler.add(
                Submit(
                    id=number,
                    prompt=[number] * min(_WARM_UP_TOKENS, context_limit - _WARM_UP_REPLY),
                    max_tokens=_WARM_UP_REPLY,
                    sampling=sampling,
                    top_logprobs=2 if sampling.temperature else None,
                    grammar=_WARM_UP_GRAMMAR if number else None,
                )
            )
        while not engine.is_idle:
            engine.advance()
    engine.scheduler.cache.pages.forget_cold()

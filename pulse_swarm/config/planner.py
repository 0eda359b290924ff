"""Choosing where a node's pieces live, and how large its batches are, from the memory that is free."""

from bisect import bisect_left
from collections.abc import Callable
from dataclasses import dataclass, replace

from pulse_swarm.config.resources import (
    ALL_ON_DEVICE,
    LEANEST,
    MICRO_BATCH_TOKENS,
    SAMPLES_AT_ONCE,
    MemoryEstimate,
    MemoryPlan,
    Placement,
)

MIN_GPU_TOKENS, MAX_TOKENS = 1024, 65536  # smaller micro-batches leave a card idle, and larger ones gain nothing
# On a CPU, micro-batches grow beyond the usual only within this share of the spare memory, which other programs need.
CPU_GROWTH_SHARE = 0.125

# The fastest first. The error buffer is needed once a round, the optimizer's once a step, and gradients all the time.
GPU_PLACEMENTS = (
    ALL_ON_DEVICE,
    Placement(outer_on_host=True),
    Placement(outer_on_host=True, checkpointing=True),
    Placement(checkpointing=True),
    Placement(outer_on_host=True, optimizer_on_host=True),
    Placement(outer_on_host=True, optimizer_on_host=True, checkpointing=True),
    LEANEST,
)
CPU_PLACEMENTS = Placement(outer_on_host=True), Placement(outer_on_host=True, checkpointing=True)


@dataclass(frozen=True)
class MemoryFlags:
    """What a volunteer has asked for."""

    micro_batch_tokens: int | None = None
    gradient_checkpointing: bool = False
    outer_state_on_host: bool = False


NO_FLAGS = MemoryFlags()


def plan_memory(
    needs: MemoryEstimate, memory: int, gpu_memory: int | None, flags: MemoryFlags = NO_FLAGS
) -> MemoryPlan:
    """Returns the fastest plan that fits. If none does, it is one that shows what is lacking.

    On Linux, a process that takes too much host memory gets no error to recover from: it is killed.
    """
    needs = replace(needs, fills_batches=True)

    def fits(plan: MemoryPlan) -> bool:
        return needs.cpu_memory(plan) <= memory if gpu_memory is None else needs.gpu_memory(plan) <= gpu_memory

    least_tokens = needs.sequence_tokens if gpu_memory is None else max(needs.sequence_tokens, MIN_GPU_TOKENS)
    least_tokens = min(flags.micro_batch_tokens or least_tokens, needs.step_tokens)
    plans = [
        MemoryPlan(_with_flags(placement, flags, needs.ranks), least_tokens, 1)
        for placement in (CPU_PLACEMENTS if gpu_memory is None else GPU_PLACEMENTS)
    ]
    fitting = list(filter(fits, plans)) or [replace(plans[-1], tokens=flags.micro_batch_tokens or 1)]
    plan = next((each for each in fitting if needs.host_memory(each.placement) <= memory), fitting[0])

    if needs.ranks > 1 and fits(gathered := replace(plan, gathers=True, samples=needs.settings.grpo.num_generations)):
        plan = gathered
    plan = replace(plan, samples=_largest(1, SAMPLES_AT_ONCE, lambda samples: fits(replace(plan, samples=samples))))

    def most_tokens(fits: Callable[[MemoryPlan], bool]) -> int:
        return _largest(needs.sequence_tokens, MAX_TOKENS, lambda tokens: fits(replace(plan, tokens=tokens)))

    tokens = most = most_tokens(fits)
    if gpu_memory is None:
        share = (least := needs.cpu_memory(replace(plan, samples=1))) + CPU_GROWTH_SHARE * (memory - least)
        tokens = min(most, max(MICRO_BATCH_TOKENS, most_tokens(lambda each: needs.cpu_memory(each) <= share)))
    return replace(plan, tokens=flags.micro_batch_tokens or tokens, checkpoint_above=most)


def _with_flags(placement: Placement, flags: MemoryFlags, ranks: int) -> Placement:
    return replace(
        placement,
        outer_on_host=placement.outer_on_host or flags.outer_state_on_host or ranks > 1,
        checkpointing=placement.checkpointing or flags.gradient_checkpointing,
    )


def _largest(least: int, most: int, fits: Callable[[int], bool]) -> int:
    """Returns the largest number in a range that fits, or else the least."""
    return least + bisect_left(range(least + 1, most + 1), True, key=lambda number: not fits(number))

"""What the run's settings mean for the gate and the outer step."""

import math
from collections.abc import Sequence

from pulse_kernels import Gate, Nesterov
from pulse_swarm.config.learning_rate import momentum_gain
from pulse_swarm.config.settings import Settings

# How far one AdamW step can move a weight, in learning rates, at betas of 0.9 and 0.95.
ADAM_REACH = 1.2
# Steps that have not seen the last commit repeat its move. If all are such, `critical_trainers` counts a quarter: eight
# trainers that overlapped whole rounds oscillated without that, at the rate that was best for one.
STALE_CAUTION = 3


def at_rate(settings: Settings, rate: float | None) -> Settings:
    """Returns the settings with the learning rate that some work was done at. None stands for their own."""
    if rate is None:
        return settings
    return settings.model_copy(update={"grpo": settings.grpo.model_copy(update={"learning_rate": rate})})


def gate_rule(settings: Settings, steps: int = 0) -> Gate:
    """Returns the gate for a contribution of so many inner steps. One of fewer than a round's has a round's reach."""
    return Gate(
        reach=ADAM_REACH * max(steps, settings.swarm.inner_steps) * _stride(settings),
        quantum=_quantum(settings),
        visible_only=settings.swarm.exchange != "dense",
    )


def outer_rule(settings: Settings, steps: Sequence[int], stale_steps: int = 0) -> Nesterov:
    """Returns the outer step's rule for contributions of so many inner steps each. Every step has the same weight.

    The sum is divided only for steps that were taken side by side: a short contribution does not dilute the rest, and
    a long one counts in full. Well below `critical_trainers` they add up, and well above it they are averaged.
    """
    rules = settings.swarm
    side_by_side = max(1.0, sum(steps) / max(rules.inner_steps, *steps))
    critical = max(1.0, rules.critical_trainers / (1 + STALE_CAUTION * stale_steps / sum(steps)))
    scale = (_quantum(settings) or 1.0) / (1 + (side_by_side - 1) / critical)
    if not rules.has_shared_momentum:  # each trainer has taken its own step, before the gate
        return Nesterov(scale, rate=1.0, momentum=0.0)
    return Nesterov(scale, rules.outer_learning_rate, rules.outer_momentum)


def _stride(settings: Settings) -> float:
    """Returns the learning rate as the gate sees it: local momentum lengthens a steady update."""
    rules = settings.swarm
    gain = 1.0 if rules.has_shared_momentum else momentum_gain(rules)
    return gain * settings.grpo.learning_rate


def _quantum(settings: Settings) -> float | None:
    """Returns the unit of packed values: the largest power of two that does not exceed the stride."""
    if settings.swarm.exchange != "packed":
        return None
    return math.ldexp(0.5, math.frexp(_stride(settings))[1])

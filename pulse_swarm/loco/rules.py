"""What the run's settings mean for the gate and the outer step."""

import math

from pulse_kernels import Gate, Nesterov
from pulse_swarm.config.settings import Settings

# How far one AdamW step can move a weight, in learning rates, at betas of 0.9 and 0.95.
ADAM_REACH = 1.2


def gate_rule(settings: Settings) -> Gate:
    return Gate(
        reach=ADAM_REACH * settings.swarm.inner_steps * _stride(settings),
        quantum=_quantum(settings),
        visible_only=settings.swarm.exchange != "dense",
    )


def outer_rule(settings: Settings, total_steps: int) -> Nesterov:
    """Returns the outer step's rule. It averages by steps, so that a short contribution does not dilute the rest."""
    contributions = max(1.0, total_steps / settings.swarm.inner_steps)
    scale, rules = (_quantum(settings) or 1.0) / contributions, settings.swarm
    if rules.local_momentum:
        return Nesterov(scale, rate=1.0, momentum=0.0)
    return Nesterov(scale, rules.outer_learning_rate, rules.outer_momentum)


def _stride(settings: Settings) -> float:
    """Returns the learning rate as the gate sees it: local momentum lengthens a steady update."""
    rules = settings.swarm
    gain = rules.outer_learning_rate / (1 - rules.outer_momentum) if rules.local_momentum else 1.0
    return gain * settings.grpo.learning_rate


def _quantum(settings: Settings) -> float | None:
    """Returns the unit of packed values: the largest power of two that does not exceed the stride."""
    if settings.swarm.exchange != "packed":
        return None
    return math.ldexp(0.5, math.frexp(_stride(settings))[1])

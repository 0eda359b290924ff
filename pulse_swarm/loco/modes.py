"""What the run's settings mean for the gate and the outer step."""

import math

from pulse_kernels import Gate, Nesterov
from pulse_swarm.settings import Settings

# How far one AdamW step can move a weight, in learning rates, at betas of 0.9 and 0.95.
ADAM_REACH = 1.2


def gate_rule(settings: Settings) -> Gate:
    return Gate(
        reach=ADAM_REACH * settings.swarm.inner_steps * settings.grpo.learning_rate,
        quantum=_quantum(settings),
        visible_only=settings.swarm.exchange != "dense",
    )


def outer_rule(settings: Settings, total_steps: int) -> Nesterov:
    """Averages over whole contributions' worth of steps, so that a short contribution does not dilute the rest."""
    contributions = max(1.0, total_steps / settings.swarm.inner_steps)
    return Nesterov(
        scale=(_quantum(settings) or 1.0) / contributions,
        rate=settings.swarm.outer_learning_rate,
        momentum=settings.swarm.outer_momentum,
    )


def _quantum(settings: Settings) -> float | None:
    """The largest power of two that does not exceed the learning rate."""
    if settings.swarm.exchange != "packed":
        return None
    return math.ldexp(0.5, math.frexp(settings.grpo.learning_rate)[1])

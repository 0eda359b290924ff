"""What the learning rate comes to: its schedule over a run's steps, and how far the outer step carries it."""

import math

from pulse_swarm.config.settings import Settings, SwarmSettings

# Beyond this learning rate a pretrained model is apt to collapse, and updates are no longer sparse.
MAX_LEARNING_RATE, PRETRAINED_PARAMETERS = 1e-4, 10**7
TRAINERS_SHOWN = 1, 2, 8


def scheduled_share(settings: Settings, step: int) -> float:
    """Returns the share of `learning_rate` that the run's inner step with this number gets, counting from 1."""
    grpo, total = settings.grpo, settings.rounds * settings.swarm.inner_steps
    warmup = grpo.warmup_steps or math.ceil(grpo.warmup_ratio * total)
    if step <= warmup:
        return step / warmup
    progress = min(1.0, (step - 1 - warmup) / max(1, total - warmup))
    left = {"linear": 1 - progress, "cosine": (1 + math.cos(math.pi * progress)) / 2}.get(grpo.lr_scheduler_type, 1.0)
    return 1 - (1 - left) * (1 - grpo.min_lr_rate)


def momentum_gain(rules: SwarmSettings) -> float:
    """Returns how many times as far the outer step carries a steady update."""
    return rules.outer_learning_rate / (1 - rules.outer_momentum)


def effective_rate(settings: Settings, trainers: int) -> float:
    """Returns the rate at which plain AdamW would move as far in a round as so many trainers, if their steps agree."""
    rules = settings.swarm
    added_up = trainers / (1 + (trainers - 1) / rules.critical_trainers)
    return settings.grpo.learning_rate * momentum_gain(rules) * added_up


def effective_rates(settings: Settings) -> dict[str, float]:
    """Returns the effective rate for a few numbers of trainers."""
    return {str(trainers): effective_rate(settings, trainers) for trainers in TRAINERS_SHOWN}


def rate_warning(settings: Settings, parameters: int) -> str | None:
    if (rate := settings.grpo.learning_rate) > MAX_LEARNING_RATE and parameters > PRETRAINED_PARAMETERS:
        return f"A learning rate of {rate:g} is likely to wreck a pretrained model. The paper's is 1e-6."
    return None

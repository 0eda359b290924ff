"""Estimates a round's traffic from a run's settings and the size of its model."""

from dataclasses import dataclass

from pulse_swarm.config.settings import Settings

LOCAL_MOMENTUM_TRAFFIC = 1.7  # from benchmarks/learning.py


@dataclass(frozen=True)
class TrafficEstimate:
    """A rough estimate of one round's traffic in bytes: a power law through the two runs in docs/benchmarks.md."""

    patch: int
    update: int

    @classmethod
    def of(cls, parameters: int, settings: Settings) -> "TrafficEstimate":
        movement = settings.grpo.learning_rate * settings.swarm.inner_steps
        per_parameter = min(0.012 * (movement / 8e-6) ** 0.8, 1.0)
        sparse = per_parameter * (LOCAL_MOMENTUM_TRAFFIC if settings.swarm.has_local_momentum else 1)
        update = {"packed": sparse, "exact": min(6 * sparse, 4), "dense": 4}[settings.swarm.exchange]
        return cls(int(per_parameter * parameters), int(update * parameters))

    @property
    def trainer(self) -> int:
        """A trainer's traffic in each direction: its parts of the shards, and then their sums."""
        return 2 * self.update

"""Estimates a role's memory, disk and traffic from a run's settings and the size of its model."""

from dataclasses import dataclass
from typing import Literal

from pulse_swarm.config.settings import Settings

MICRO_BATCH_TOKENS = 2048
MIN_MICRO_BATCH_TOKENS = 16
SAMPLES_AT_ONCE = 256

# Peaks, from benchmarks/memory.py.
PROCESS_BYTES = 500e6
TRAINER_BYTES_PER_PARAMETER = 37
# Of those, what goes on a GPU at the least, and what then stays in host memory.
TRAINER_GPU_BYTES_PER_PARAMETER, TRAINER_HOST_BYTES_PER_PARAMETER = 22, 20
# A rollout node holds the model once, in the dtype that it computes in, and on the host one patch.
PATCH_BYTES_PER_PARAMETER = 0.5
# A checkpoint counts twice, since the next is written before it goes.
DISK_BYTES_PER_PARAMETER = {"trainer": 42, "rollout": 2}
# For one token, in training and in the cache, as multiples of the number of parameters to the power of 2/3.
ACTIVATION_BYTES, CACHE_BYTES = 6.0, 0.35
TYPICAL_PROMPT_TOKENS = 128
LOCAL_MOMENTUM_TRAFFIC = 1.7  # from benchmarks/learning.py

NodeRole = Literal["trainer", "rollout"]


@dataclass(frozen=True)
class MemoryEstimate:
    """An estimate of the memory and disk that a role needs, in bytes."""

    role: NodeRole
    parameters: int
    settings: Settings
    bf16: bool = False
    """Whether it computes in BF16. A trainer's tensors are FP32 either way."""

    @property
    def memory(self) -> int:
        """The memory used on a CPU, at the usual batch sizes."""
        grpo = self.settings.grpo
        samples = min(SAMPLES_AT_ONCE, grpo.prompts_per_step * grpo.num_generations)
        tokens = min(MICRO_BATCH_TOKENS, samples * grpo.max_completion_length + TYPICAL_PROMPT_TOKENS)
        return int(self._resident + self._working(max(tokens, self._sequence), samples))

    @property
    def least_memory(self) -> int:
        return int(self._resident + self._working(self._sequence, 1))

    @property
    def least_gpu_memory(self) -> int:
        per_parameter = TRAINER_GPU_BYTES_PER_PARAMETER if self.role == "trainer" else self._weight_bytes
        return int(per_parameter * self.parameters + self._working(self._sequence, 1))

    @property
    def host_memory(self) -> int:
        """The host memory used when the model is on a GPU."""
        per_parameter = TRAINER_HOST_BYTES_PER_PARAMETER if self.role == "trainer" else PATCH_BYTES_PER_PARAMETER
        return int(2 * PROCESS_BYTES + per_parameter * self.parameters)

    @property
    def least_disk(self) -> int:
        """The disk space used before any history is stored."""
        return DISK_BYTES_PER_PARAMETER[self.role] * self.parameters

    def batch_sizes(self, spare_memory: float) -> tuple[int, int]:
        """Returns the tokens of a micro-batch, and the samples at once, that fit in the memory beyond `least_memory`.

        On Linux, a process that takes too much host memory gets no error to recover from: it is killed.
        """
        tokens = self._sequence + spare_memory / (ACTIVATION_BYTES * self._width)
        samples = 1 + spare_memory / (CACHE_BYTES * self._width * self._sequence)
        tokens = min(max(tokens, MIN_MICRO_BATCH_TOKENS), MICRO_BATCH_TOKENS)
        return int(tokens), int(min(max(samples, 1), SAMPLES_AT_ONCE))

    @property
    def _resident(self) -> float:
        rollout = self._weight_bytes + PATCH_BYTES_PER_PARAMETER
        return PROCESS_BYTES + (TRAINER_BYTES_PER_PARAMETER if self.role == "trainer" else rollout) * self.parameters

    @property
    def _weight_bytes(self) -> int:
        return 2 if self.bf16 else 4

    @property
    def _width(self) -> float:
        return float(max(1, self.parameters) ** (2 / 3))

    @property
    def _sequence(self) -> int:
        return TYPICAL_PROMPT_TOKENS + self.settings.grpo.max_completion_length

    def _working(self, tokens: int, samples: int) -> float:
        training = ACTIVATION_BYTES * tokens if self.role == "trainer" else 0
        return self._width * max(training, CACHE_BYTES * samples * self._sequence)


@dataclass(frozen=True)
class TrafficEstimate:
    """A rough estimate of one round's traffic in bytes: a power law through the two runs in docs/benchmarks.md."""

    patch: int
    update: int

    @classmethod
    def of(cls, parameters: int, settings: Settings) -> "TrafficEstimate":
        movement = settings.grpo.learning_rate * settings.swarm.inner_steps
        per_parameter = min(0.012 * (movement / 8e-6) ** 0.8, 1.0)
        sparse = per_parameter * (LOCAL_MOMENTUM_TRAFFIC if settings.swarm.local_momentum else 1)
        update = {"packed": sparse, "exact": min(6 * sparse, 4), "dense": 4}[settings.swarm.exchange]
        return cls(int(per_parameter * parameters), int(update * parameters))

    @property
    def trainer(self) -> int:
        """A trainer's traffic in each direction: its parts of the shards, and then their sums."""
        return 2 * self.update

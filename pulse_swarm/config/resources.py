"""Estimates a role's memory and disk from its model's shape. `benchmarks/memory.py` and `card.py` check the figures."""

from dataclasses import dataclass, replace
from typing import Literal

from pulse_swarm.config.model_shape import ModelShape
from pulse_swarm.config.settings import Settings

MICRO_BATCH_TOKENS = 2048  # a CPU gains next to nothing from more
MIN_MICRO_BATCH_TOKENS = 16
SAMPLES_AT_ONCE = 256
PREFILL_TOKENS = 2048  # in one forward pass, unless a single prompt has more
TABLE_ELEMENTS = 1 << 25  # log-probs held at a time
TYPICAL_PROMPT_TOKENS = 128

PROCESS_BYTES = 650e6
CUDA_PROCESS_BYTES = 1.5e9  # assumed, as are the next two
# What a card needs beyond its tensors: cuBLAS's workspace, kernels that load late, and the allocator's gaps.
CUDA_SPARE_BYTES, CUDA_SPARE_SHARE = 0.3e9, 0.03
SPARSE_BYTES_PER_PARAMETER = 0.5  # patches, shards and the changes of recent rounds
DECODED_BYTES_PER_PARAMETER = 0.5  # a round's sums, at 4% of the entries
OPTIMIZER_BYTES_PER_PARAMETER = 4  # the master weights' low bits, and both of Adam's moments

NodeRole = Literal["trainer", "rollout"]


def shard_cache_bytes(parameters: int) -> int:
    """Returns how much of a round's decoded shards a trainer may keep. Beyond that, it decodes them again."""
    return max(parameters, min(2 * parameters, 300_000_000), 1 << 24)


@dataclass(frozen=True)
class Placement:
    """Which of a trainer's pieces are off its card, and whether it recomputes activations. None changes a result."""

    outer_on_host: bool = False
    """The error buffer and local momentum. The rest of the outer state is always there."""
    optimizer_on_host: bool = False
    gradients_on_host: bool = False
    checkpointing: bool = False


ALL_ON_DEVICE, LEANEST = Placement(), Placement(True, True, True, True)


@dataclass(frozen=True)
class MemoryPlan:
    """A placement, and the batch sizes that fit beside it."""

    placement: Placement = ALL_ON_DEVICE
    tokens: int = MICRO_BATCH_TOKENS
    """Of a micro-batch."""
    samples: int = SAMPLES_AT_ONCE
    checkpoint_above: int = 2**62
    """The most tokens that fit without gradient checkpointing."""
    gathers: bool = False
    """Whether each of several ranks holds the whole model while it samples."""


@dataclass(frozen=True)
class MemoryEstimate:
    """The memory and disk that a role needs, in bytes."""

    role: NodeRole
    shape: ModelShape
    settings: Settings
    bf16: bool = False
    ranks: int = 1
    fills_batches: bool = False
    """Whether batches of any size are taken to be full. Otherwise they hold what the run's settings make usual."""

    def gpu_memory(self, plan: MemoryPlan) -> int:
        """Returns the peak on each card."""
        outer = 0 if plan.placement.outer_on_host else self._feedback_bytes
        return int((self.device_tensors(plan) + outer) * (1 + CUDA_SPARE_SHARE) + CUDA_SPARE_BYTES)

    def host_memory(self, placement: Placement) -> int:
        """Returns the peak on the host, when the model is on cards."""
        each = OPTIMIZER_BYTES_PER_PARAMETER * placement.optimizer_on_host + self._width * placement.gradients_on_host
        offloaded = each * self.shape.parameters + self._feedback_bytes * placement.outer_on_host
        return int(self.ranks * CUDA_PROCESS_BYTES + self._always_on_host + offloaded * (self.role == "trainer"))

    def cpu_memory(self, plan: MemoryPlan) -> int:
        """Returns the peak of all ranks together, when the model is in the host's memory."""
        plan = replace(plan, placement=Placement(checkpointing=plan.placement.checkpointing))
        return int(
            self.ranks * (PROCESS_BYTES + self.device_tensors(plan)) + self._always_on_host + self._feedback_bytes
        )

    def device_tensors(self, plan: MemoryPlan) -> float:
        """Returns the peak of one rank's tensors on its device, without the outer state."""
        held = self._width * self._own_parameters
        if self.role == "rollout":
            return held + self.sampling_bytes(plan)
        held += OPTIMIZER_BYTES_PER_PARAMETER * self._own_parameters * (not plan.placement.optimizer_on_host)
        return held + max(self.training_bytes(plan), self.sampling_bytes(plan))

    def training_bytes(self, plan: MemoryPlan) -> float:
        """Returns the peak of a step's gradients and activations."""
        shape, width, tokens = self.shape, self._width, max(plan.tokens, self.sequence_tokens)
        tokens = tokens if self.fills_batches else min(tokens, self.step_tokens)
        layer = (4 + 2 * width) * shape.normalised + width * (2 * shape.queries + 2 * shape.keys + 4 * shape.mlp)
        is_checkpointed = plan.placement.checkpointing or tokens > plan.checkpoint_above
        kept = tokens * (shape.layers * (width * shape.hidden if is_checkpointed else layer) + 16 * shape.hidden)
        # A table is there with its gradient and two steps between them, and then the head's gradient from it.
        table = 4 * min(tokens * shape.vocabulary, TABLE_ELEMENTS)
        in_head = max(3 * table, 2 * table + width * shape.head)
        in_layer = tokens * (2 * width * shape.mlp + layer * is_checkpointed)
        gradients = width * (shape.head if plan.placement.gradients_on_host else self._own_parameters)
        if (
            tokens == self.step_tokens and not self.fills_batches
        ):  # in a lone micro-batch, gradients grow as activations go
            peak = max(kept + width * shape.head + max(in_head, in_layer), gradients + width * shape.head)
        else:
            peak = gradients + kept + max(in_head, in_layer)
        return peak + 3 * self._gathered_bytes

    def sampling_bytes(self, plan: MemoryPlan) -> float:
        """Returns the peak of the KV cache, a prefill and a decode step's logits."""
        shape, grpo = self.shape, self.settings.grpo
        samples = plan.samples if self.fills_batches else min(plan.samples, self.usual_samples)
        prompts = -(-samples // grpo.num_generations) if shape.is_packed else samples
        tokens = prompts * TYPICAL_PROMPT_TOKENS + samples * grpo.max_completion_length
        tokens *= 2 if self.settings.task.has_episodes else 1  # as many again wait for their next turn
        cache = 1.25 * tokens * 2 * self._width * shape.keys * shape.layers
        prefill = min(prompts * TYPICAL_PROMPT_TOKENS, PREFILL_TOKENS) * self._width * 3 * (shape.mlp + shape.hidden)
        gathered = self._width * shape.parameters * plan.gathers + self._gathered_bytes
        return cache + max(prefill, 8 * samples * shape.vocabulary) + gathered

    @property
    def sequence_tokens(self) -> int:
        return TYPICAL_PROMPT_TOKENS + self.settings.grpo.max_completion_length

    @property
    def step_tokens(self) -> int:
        """One rank's tokens in a step, if no completion ends early."""
        grpo = self.settings.grpo
        prompts = 1 if self.shape.is_packed else grpo.num_generations
        group = prompts * TYPICAL_PROMPT_TOKENS + grpo.num_generations * grpo.max_completion_length
        return max(self.sequence_tokens, -(-grpo.prompts_per_step * group // self.ranks))

    @property
    def usual_samples(self) -> int:
        """The samples in flight: a round's on a rollout node, and a step's or an evaluation's on a trainer."""
        task, grpo = self.settings.task, self.settings.grpo
        step = grpo.prompts_per_step * grpo.num_generations
        if self.role == "rollout":
            return min(SAMPLES_AT_ONCE, step * self.settings.swarm.inner_steps)
        return min(SAMPLES_AT_ONCE, max(step, task.held_out * task.num_generations_eval))

    @property
    def usual_plan(self) -> MemoryPlan:
        """The plan on a CPU that has memory enough."""
        return MemoryPlan(tokens=min(MICRO_BATCH_TOKENS, self.step_tokens), samples=self.usual_samples)

    @property
    def leanest_plan(self) -> MemoryPlan:
        return MemoryPlan(LEANEST, self.sequence_tokens, 1)

    @property
    def checkpoint_bytes(self) -> int:
        return self._shared_bytes + self._feedback_bytes + 2 * self.shape.parameters * (self.role == "trainer")

    @property
    def least_disk(self) -> int:
        """The base model, and a checkpoint twice, since the next is written before it goes."""
        return 2 * self.shape.parameters + 2 * self.checkpoint_bytes

    @property
    def _width(self) -> int:
        return 2 if self.bf16 else 4

    @property
    def _own_parameters(self) -> float:
        return self.shape.parameters / self.ranks

    @property
    def _shared_bytes(self) -> int:
        """`theta`, and under the paper's rule its momentum. They are always on the host."""
        return (4 + 4 * self.settings.swarm.has_shared_momentum) * self.shape.parameters * (self.role == "trainer")

    @property
    def _feedback_bytes(self) -> int:
        """The error buffer in FP32, and any local momentum in BF16."""
        return (4 + 2 * self.settings.swarm.has_local_momentum) * self.shape.parameters * (self.role == "trainer")

    @property
    def _always_on_host(self) -> float:
        decoded = DECODED_BYTES_PER_PARAMETER * (self.role == "trainer")
        # While the base model stands in for a KL term, the host holds the BF16 weights that differ: at most all.
        swapped = 2 * (self.role == "trainer" and self.settings.grpo.beta > 0)
        return self._shared_bytes + (SPARSE_BYTES_PER_PARAMETER + decoded + swapped) * self.shape.parameters

    @property
    def _gathered_bytes(self) -> float:
        """What FSDP2 holds whole at a time: the embeddings, a layer and the next one."""
        layer = max(0, self.shape.parameters - self.shape.embeddings) / self.shape.layers
        return self._width * (self.shape.embeddings + 2 * layer) * (self.ranks > 1)

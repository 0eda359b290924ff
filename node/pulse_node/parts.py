"""Building the parts that a trainer or a rollout node computes with, from a run and the volunteer's options."""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Literal

import torch

from pulse_kernels.triton_check import fallback_notice
from pulse_swarm.config.machine import available_memory
from pulse_swarm.config.resources import MemoryEstimate, NodeRole
from pulse_swarm.envs.datasets.rows import parse_rows
from pulse_swarm.envs.environment import Environment, SingleTurnEnvironment
from pulse_swarm.envs.reward_workers.process import RewardProcess
from pulse_swarm.errors import PeerError
from pulse_swarm.inference.engine import BuiltinEngine, InferenceEngine
from pulse_swarm.loco.outer_optimizer import OuterOptimizer, PulseLoco
from pulse_swarm.model.batch_limits import BatchLimits
from pulse_swarm.model.policy import Policy, VersionedWeights
from pulse_swarm.protocol.messages import Manifest
from pulse_swarm.store.checkpoint import CheckpointFile
from pulse_swarm.store.folder import StateFolder
from pulse_swarm.store.ownership import CODE_FOLDER
from pulse_swarm.store.weights import BaseWeights
from pulse_swarm.sync.hashing import weights_hash
from pulse_swarm.sync.patch import Patch
from pulse_swarm.sync.replica import Replica
from pulse_swarm.train.backend import TrainBackend
from pulse_swarm.train.single_device import SingleDeviceBackend

# Training takes 20 bytes a parameter and the outer state 12 more. The rest is room for activations.
ROOMY_GPU_BYTES_PER_PARAMETER = 48


@dataclass(frozen=True)
class TrainerParts:
    """All that a trainer computes with, and where it keeps their state."""

    environment: Environment
    engine: InferenceEngine
    backend: TrainBackend
    outer: OuterOptimizer
    checkpoint: CheckpointFile


class RolloutWeights:
    """A rollout node's BF16 weights in host memory, which patches move from commit to commit."""

    def __init__(self, base: BaseWeights) -> None:
        self._base = base
        self.reset()

    @property
    def current(self) -> VersionedWeights:
        return VersionedWeights(self._tensors, self._replica.hash)

    def reset(self) -> None:
        """Goes back to the base model."""
        self._tensors = self._base.load()
        self._replica = Replica(self._tensors)

    def apply(self, patch: bytes, result_hash: str) -> None:
        """Applies a patch. Raises, and changes nothing, unless it leads to `result_hash`."""
        if Patch.from_bytes(patch).result_hash != result_hash:
            raise PeerError("its patch leads to other weights than it names")
        self._replica.apply(patch)

    def weights_hash(self) -> str:
        """Hashes what is in memory now."""
        return weights_hash(self._tensors)

    def write_weights(self, file: IO[bytes]) -> None:
        """Writes the patch from the base model to these weights."""
        self._base.write_patch_to(self._tensors, file)


@dataclass(frozen=True)
class Loader:
    """Loads a role's parts as the volunteer's options say. No option changes a result by more than rounding."""

    device: str = "cpu"
    dtype: Literal["auto", "float32", "bfloat16"] = "auto"
    micro_batch_tokens: int | None = None
    gradient_checkpointing: bool = False
    outer_state_on_host: bool = False
    reward_variables: Collection[str] = ()
    """The environment variables that reward code gets."""
    warn: Callable[[str], None] = lambda _: None
    """Any thread may call it."""
    raise_if_cancelled: Callable[[], None] = lambda: None

    def load_trainer(self, manifest: Manifest, folder: StateFolder, model: Path) -> TrainerParts:
        """Loads a trainer's parts. It starts the run's reward code, so the volunteer must have consented to that."""
        settings, code = manifest.settings, folder.path / CODE_FOLDER if manifest.code_hash else None
        rewards = RewardProcess(settings.task, code, folder.rewards_log, self.raise_if_cancelled, self.reward_variables)
        rewards.start()
        policy = self._load_policy(manifest, model, "trainer")
        outer = PulseLoco(BaseWeights(folder, manifest), settings, self._outer_device(manifest.parameters))
        rows = parse_rows(folder.blobs.read(manifest.data))
        return TrainerParts(
            SingleTurnEnvironment(model, rows, settings, policy.stop_tokens, rewards),
            BuiltinEngine(policy, self.raise_if_cancelled),
            SingleDeviceBackend(policy, outer.layout, settings.grpo, self.raise_if_cancelled),
            outer,
            CheckpointFile(folder.checkpoint_file),
        )

    def load_rollout(
        self, manifest: Manifest, folder: StateFolder, model: Path
    ) -> tuple[InferenceEngine, RolloutWeights]:
        engine = BuiltinEngine(self._load_policy(manifest, model, "rollout"), self.raise_if_cancelled)
        return engine, RolloutWeights(BaseWeights(folder, manifest))

    def _load_policy(self, manifest: Manifest, model: Path, role: NodeRole) -> Policy:
        """Loads the model, with batches sized to a CPU's free memory. A GPU starts at full size, and shrinks them."""
        device, needs = torch.device(self.device), MemoryEstimate(role, manifest.parameters, manifest.settings)
        if notice := fallback_notice(device):
            self.warn(notice)
        tokens, samples = needs.batch_sizes(available_memory() - needs.least_memory if device.type == "cpu" else 1e30)
        limits = BatchLimits(self.micro_batch_tokens or tokens, self.gradient_checkpointing, samples, self.warn)
        bf16 = None if self.dtype == "auto" else self.dtype == "bfloat16"
        return Policy(model, device, trainable=role == "trainer", bf16=bf16, limits=limits)

    def _outer_device(self, parameters: int) -> str:
        """Returns where the outer optimizer's tensors go: on the GPU only if it has room to spare."""
        is_gpu = self.device.startswith("cuda") and not self.outer_state_on_host
        has_room = is_gpu and torch.cuda.mem_get_info(self.device)[0] >= ROOMY_GPU_BYTES_PER_PARAMETER * parameters
        return self.device if has_room else "cpu"

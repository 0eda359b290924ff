"""Building the parts that a trainer or a rollout node computes with, from a run and the volunteer's options."""

import gc
from collections.abc import Callable, Collection
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import torch

from pulse_kernels.triton_check import fallback_notice
from pulse_node.builtin_weights import BuiltinWeights
from pulse_node.engine_choice import EngineChoice, reason_against_vllm
from pulse_swarm.config.machine import available_memory
from pulse_swarm.config.resources import SAMPLES_AT_ONCE, MemoryEstimate, NodeRole
from pulse_swarm.config.settings import Settings
from pulse_swarm.envs.datasets.rows import parse_rows
from pulse_swarm.envs.environment import Environment, SingleTurnEnvironment
from pulse_swarm.envs.reward_workers.process import RewardProcess
from pulse_swarm.errors import CorruptStateError, UserError
from pulse_swarm.inference.builtin import BuiltinEngine
from pulse_swarm.inference.engine import ColocatedEngine, InferenceEngine, RolloutWeights
from pulse_swarm.inference.vllm.engine import VllmEngine, VllmError
from pulse_swarm.loco.outer_optimizer import OuterOptimizer, PulseLoco
from pulse_swarm.model.batch_limits import BatchLimits
from pulse_swarm.model.devices import DtypeChoice, computes_in_bf16, release_cached_memory
from pulse_swarm.model.loading import read_config
from pulse_swarm.model.policy import Policy
from pulse_swarm.protocol.messages import Manifest
from pulse_swarm.store.checkpoint import CheckpointFile
from pulse_swarm.store.folder import StateFolder
from pulse_swarm.store.ownership import CODE_FOLDER
from pulse_swarm.store.weights import BaseWeights
from pulse_swarm.train.backend import TrainBackend
from pulse_swarm.train.single_device import SingleDeviceBackend
from pulse_swarm.verify.self_test import SelfTest

# Training takes 20 bytes a parameter and the outer state 12 more. The rest is room for activations.
ROOMY_GPU_BYTES_PER_PARAMETER = 48


@dataclass(frozen=True)
class TrainerParts:
    """All that a trainer computes with, and where it keeps their state."""

    environment: Environment
    engine: ColocatedEngine
    backend: TrainBackend
    outer: OuterOptimizer
    checkpoint: CheckpointFile


class RolloutParts(NamedTuple):
    """A rollout node's engine and its weights, and which engine that is, and why."""

    engine: InferenceEngine
    weights: RolloutWeights
    name: str
    reason: str


@dataclass(frozen=True)
class Loader:
    """Loads a role's parts as the volunteer's options say. No option changes a result by more than rounding."""

    device: str = "cpu"
    dtype: DtypeChoice = "auto"
    micro_batch_tokens: int | None = None
    gradient_checkpointing: bool = False
    outer_state_on_host: bool = False
    engine: EngineChoice = "auto"
    reward_variables: Collection[str] = ()
    """The environment variables that reward code gets."""
    warn: Callable[[str], None] = lambda _: None
    """Any thread may call it."""
    raise_if_cancelled: Callable[[], None] = lambda: None

    @property
    def bf16(self) -> bool:
        return computes_in_bf16(self.device, self.dtype)

    def load_trainer(self, manifest: Manifest, folder: StateFolder, model: Path) -> TrainerParts:
        """Loads a trainer's parts. It starts the run's reward code, so the volunteer must have consented to that."""
        settings, code = manifest.settings, folder.path / CODE_FOLDER if manifest.code_hash else None
        rewards = RewardProcess(settings.task, code, folder.rewards_log, self.raise_if_cancelled, self.reward_variables)
        rewards.start()
        policy = self._load_policy(base := BaseWeights(folder, manifest), model, "trainer")
        outer = PulseLoco(base, settings, self._outer_device(manifest.parameters))
        rows = parse_rows(folder.blobs.read(manifest.data))
        return TrainerParts(
            SingleTurnEnvironment(model, rows, settings, policy.stop_tokens, rewards),
            self._builtin_engine(policy, settings),
            SingleDeviceBackend(policy, outer.layout, settings.grpo, self.raise_if_cancelled),
            outer,
            CheckpointFile(folder.checkpoint_file),
        )

    def load_rollout(self, manifest: Manifest, folder: StateFolder, model: Path) -> RolloutParts:
        """Loads the engine that --engine calls for. With `auto`, the built-in one stands in if vLLM fails to start."""
        base, device = BaseWeights(folder, manifest), torch.device(self.device)
        reason = reason_against_vllm(self.engine, device, read_config(model), self._needs(manifest, "rollout"))
        if reason is None:
            try:
                engine = self._vllm_engine(base, model)
            except VllmError as error:
                if self.engine == "vllm":
                    raise
                reason = str(error).rstrip(".")
            else:
                reason = (
                    "--engine asks for it" if self.engine == "vllm" else "it is installed, and the model fits this card"
                )
                return RolloutParts(engine, engine, "vllm", reason)
        policy = self._load_policy(base, model, "rollout")
        builtin = self._builtin_engine(policy, manifest.settings)
        return RolloutParts(builtin, BuiltinWeights(policy.weights, base), "builtin", reason)

    def _builtin_engine(self, policy: Policy, settings: Settings) -> BuiltinEngine:
        engine = BuiltinEngine(policy, self.raise_if_cancelled)
        if problem := SelfTest(policy, settings).problem_with(engine):
            raise UserError(
                f"This node would fail audits: its self-test found {problem}. Try --dtype float32 or --device cpu."
            )
        return engine

    def _vllm_engine(self, base: BaseWeights, model: Path) -> VllmEngine:
        manifest, device = base.manifest, torch.device(self.device)
        self_test = SelfTest(self._load_policy(base, model, "rollout"), manifest.settings)
        gc.collect()  # the model has reference cycles, and vLLM needs its memory
        release_cached_memory()
        callbacks = self.warn, self.raise_if_cancelled
        engine = VllmEngine(
            model, manifest.weights_hash, device, self.bf16, SAMPLES_AT_ONCE, base.folder.vllm_log, *callbacks
        )
        engine.reset()
        try:
            problem = self_test.problem_with(engine)
        except CorruptStateError:
            problem = "that it crashes"
        if problem:
            engine.close()
            raise VllmError(f"vLLM would fail audits here: its self-test found {problem}. --engine builtin avoids it.")
        return engine

    def _needs(self, manifest: Manifest, role: NodeRole) -> MemoryEstimate:
        return MemoryEstimate(role, manifest.parameters, manifest.settings, self.bf16)

    def _load_policy(self, base: BaseWeights, model: Path, role: NodeRole) -> Policy:
        """Loads the model, with batches sized to the host's free memory. On CUDA they start large, and shrink."""
        device, needs = torch.device(self.device), self._needs(base.manifest, role)
        if notice := fallback_notice(device):
            self.warn(notice)
        tokens, samples = needs.batch_sizes(1e30 if device.type == "cuda" else available_memory() - needs.least_memory)
        limits = BatchLimits(self.micro_batch_tokens or tokens, self.gradient_checkpointing, samples, self.warn)
        base.on_disk()  # which names the cause if the file is damaged
        policy = Policy(model, device, trainable=role == "trainer", bf16=self.bf16, limits=limits)
        base.check(policy.loaded_hash)
        return policy

    def _outer_device(self, parameters: int) -> str:
        """Returns where the outer optimizer's tensors go: on the GPU only if it has room to spare."""
        is_gpu = self.device.startswith("cuda") and not self.outer_state_on_host
        has_room = is_gpu and torch.cuda.mem_get_info(self.device)[0] >= ROOMY_GPU_BYTES_PER_PARAMETER * parameters
        return self.device if has_room else "cpu"

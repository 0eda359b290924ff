"""Building the parts that a trainer or a rollout node computes with, from a run and the volunteer's options."""

import gc
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import torch

from pulse_kernels.triton_check import fallback_notice
from pulse_node.builtin_weights import BuiltinWeights
from pulse_node.engine_choice import EngineChoice, reason_against_vllm
from pulse_swarm.config.machine import Machine
from pulse_swarm.config.model_shape import CONFIG_FILE, ModelShape
from pulse_swarm.config.planner import NO_FLAGS, MemoryFlags
from pulse_swarm.config.resources import SAMPLES_AT_ONCE, MemoryEstimate, MemoryPlan, NodeRole
from pulse_swarm.config.settings import Settings
from pulse_swarm.envs.datasets.rows import parse_rows
from pulse_swarm.envs.environment import Environment
from pulse_swarm.envs.multi_turn import environment_for
from pulse_swarm.envs.reward_workers.process import RewardProcess
from pulse_swarm.errors import CorruptStateError, UserError
from pulse_swarm.inference.builtin import BuiltinEngine
from pulse_swarm.inference.engine import InferenceEngine, RolloutWeights
from pulse_swarm.inference.vllm.engine import VllmEngine, VllmError
from pulse_swarm.loco.outer_optimizer import OuterOptimizer
from pulse_swarm.loco.pulse_loco import PulseLoco
from pulse_swarm.model.batch_limits import BatchLimits
from pulse_swarm.model.devices import DtypeChoice, computes_in_bf16, release_cached_memory
from pulse_swarm.model.loading import read_config
from pulse_swarm.model.policy import Policy
from pulse_swarm.protocol.manifest import Manifest
from pulse_swarm.store.checkpoint import CheckpointFile
from pulse_swarm.store.folder import StateFolder
from pulse_swarm.store.ownership import CODE_FOLDER
from pulse_swarm.store.weights import BaseWeights
from pulse_swarm.train.backend import TrainBackend
from pulse_swarm.train.device_backend import DeviceBackend
from pulse_swarm.verify.self_test import SelfTest

if TYPE_CHECKING:
    from pulse_swarm.train.fsdp.group import RankGroup


@dataclass(frozen=True)
class TrainerParts:
    """All that a trainer computes with, and where it keeps their state."""

    environment: Environment
    engine: InferenceEngine
    backend: TrainBackend
    outer: OuterOptimizer
    checkpoint: CheckpointFile
    plan: MemoryPlan | None = None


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
    flags: MemoryFlags = NO_FLAGS
    engine: EngineChoice = "auto"
    reward_variables: Collection[str] = ()
    """The environment variables that reward code gets."""
    group: "RankGroup | None" = None
    """The ranks of a trainer under torchrun."""
    warn: Callable[[str], None] = lambda _: None
    """Any thread may call it."""
    raise_if_cancelled: Callable[[], None] = lambda: None

    @property
    def bf16(self) -> bool:
        is_shared_by_all = self.group.has_bf16 or self.dtype != "auto" if self.group else True
        return computes_in_bf16(self.device, self.dtype) and is_shared_by_all

    def needs(self, manifest: Manifest, shape: ModelShape, role: NodeRole) -> MemoryEstimate:
        return MemoryEstimate(role, shape, manifest.settings, self.bf16, self.group.count if self.group else 1)

    def machine(self, folder: StateFolder, max_disk: int | None = None) -> Machine:
        machine = replace(Machine.probe(self.device, folder.path, max_disk), flags=self.flags)
        return machine.with_ranks(self.group.count, self.group.free_gpu_memory) if self.group else machine

    def describe(self, plan: MemoryPlan) -> dict[str, object]:
        """Returns the fields of a trainer's `memory` event."""
        placement, is_host = plan.placement, self.device == "cpu"
        offloaded = {
            "model": is_host,
            "gradients": is_host or placement.gradients_on_host,
            "optimizer state": is_host or placement.optimizer_on_host,
            "error buffer": is_host or placement.outer_on_host,
            "shared weights": True,
        }
        return {
            "on_device": [piece for piece, is_offloaded in offloaded.items() if not is_offloaded],
            "on_host": [piece for piece, is_offloaded in offloaded.items() if is_offloaded],
            "dtype": "bfloat16" if self.bf16 else "float32",
            "ranks": self.group.count if self.group else 1,
            "micro_batch_tokens": plan.tokens,
            "gradient_checkpointing": placement.checkpointing,
        }

    def load_trainer(self, manifest: Manifest, folder: StateFolder, model: Path) -> TrainerParts:
        """Loads a trainer's parts. It starts the run's reward code, so the volunteer must have consented to that."""
        settings, rewards = manifest.settings, self._start_rewards(manifest, folder)
        plan = self._plan(folder, self.needs(manifest, _shape_of(manifest, model), "trainer"))
        base = BaseWeights(folder, manifest)
        outer = PulseLoco(base, settings, "cpu" if plan.placement.outer_on_host else self.device)
        engine: InferenceEngine
        backend: TrainBackend
        if self.group:
            engine, backend = self._load_sharded(self.group, model, settings, plan, outer)
        else:
            engine = self._builtin_engine(policy := self._load_policy(base, model, plan, trainable=True), settings)
            backend = DeviceBackend(policy, outer.layout, settings.grpo, plan.placement, self.raise_if_cancelled)
        environment = _environment(manifest, folder, model, engine, rewards)
        return TrainerParts(environment, engine, backend, outer, CheckpointFile(folder.checkpoint_file), plan)

    def load_environment(
        self, manifest: Manifest, folder: StateFolder, model: Path, engine: InferenceEngine
    ) -> Environment:
        """Loads an amendment's data and reward code, which the volunteer must have consented to."""
        return _environment(manifest, folder, model, engine, self._start_rewards(manifest, folder))

    def load_rollout(self, manifest: Manifest, folder: StateFolder, model: Path) -> RolloutParts:
        """Loads the engine that --engine calls for. With `auto`, the built-in one stands in if vLLM fails to start."""
        base, device = BaseWeights(folder, manifest), torch.device(self.device)
        needs = self.needs(manifest, _shape_of(manifest, model), "rollout")
        reason, plan = reason_against_vllm(self.engine, device, read_config(model), needs), self._plan(folder, needs)
        if reason is None:
            try:
                engine = self._vllm_engine(base, model, plan)
            except VllmError as error:
                if self.engine == "vllm":
                    raise
                reason = str(error).rstrip(".")
            else:
                reason = (
                    "--engine asks for it" if self.engine == "vllm" else "it is installed, and the model fits this card"
                )
                return RolloutParts(engine, engine, "vllm", reason)
        policy = self._load_policy(base, model, plan, trainable=False)
        builtin = self._builtin_engine(policy, manifest.settings)
        return RolloutParts(builtin, BuiltinWeights(policy.weights, base), "builtin", reason)

    def _start_rewards(self, manifest: Manifest, folder: StateFolder) -> RewardProcess:
        task, code = manifest.settings.task, folder.path / CODE_FOLDER if manifest.code_hash else None
        rewards = RewardProcess(task, code, folder.rewards_log, self.raise_if_cancelled, self.reward_variables)
        rewards.start()
        return rewards

    def _builtin_engine(self, policy: Policy, settings: Settings) -> BuiltinEngine:
        engine = BuiltinEngine(policy, self.raise_if_cancelled)
        _pass_self_test(SelfTest(policy, settings).problem_with(engine))
        return engine

    def _vllm_engine(self, base: BaseWeights, model: Path, plan: MemoryPlan) -> VllmEngine:
        manifest, device = base.manifest, torch.device(self.device)
        self_test = SelfTest(self._load_policy(base, model, plan, trainable=False), manifest.settings)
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

    def _plan(self, folder: StateFolder, needs: MemoryEstimate) -> MemoryPlan:
        if notice := fallback_notice(torch.device(self.device)):
            self.warn(notice)
        plan = self.machine(folder).plan(needs)
        # Most completions end early, and a card that runs out says so: there, sampling starts large and shrinks.
        return replace(plan, samples=SAMPLES_AT_ONCE) if self.device.startswith("cuda") else plan

    def _load_policy(self, base: BaseWeights, model: Path, plan: MemoryPlan, *, trainable: bool) -> Policy:
        base.on_disk()  # which names the cause if the file is damaged
        limits = BatchLimits.of(plan, self.warn)
        policy = Policy(model, torch.device(self.device), trainable=trainable, bf16=self.bf16, limits=limits)
        base.check(policy.loaded.weights_hash)
        return policy

    def _load_sharded(
        self, group: "RankGroup", model: Path, settings: Settings, plan: MemoryPlan, outer: OuterOptimizer
    ) -> tuple[InferenceEngine, TrainBackend]:
        from pulse_swarm.train.fsdp.backend import FsdpBackend, FsdpEngine
        from pulse_swarm.train.fsdp.rank import RankSetup

        backend = FsdpBackend(group, RankSetup(model, settings, self.bf16, plan), self.warn, self.raise_if_cancelled)
        backend.start_from(outer.origin)
        _pass_self_test(backend.call(backend.rank.self_test))
        return FsdpEngine(backend), backend


def _environment(
    manifest: Manifest, folder: StateFolder, model: Path, engine: InferenceEngine, rewards: RewardProcess
) -> Environment:
    rows = parse_rows(folder.blobs.read(manifest.data))
    return environment_for(model, rows, manifest.settings, engine.stop_tokens, rewards, manifest.has_own_held_out)


def _shape_of(manifest: Manifest, model: Path) -> ModelShape:
    return ModelShape.of(manifest.parameters, (model / CONFIG_FILE).read_bytes())


def _pass_self_test(problem: str | None) -> None:
    if problem:
        raise UserError(
            f"This node would fail audits: its self-test found {problem}. Try --dtype float32 or --device cpu."
        )

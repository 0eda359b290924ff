"""Rank 0's view of a sharded trainer: a backend and an engine that have all ranks make each of their calls."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import islice
from typing import TypeVar, TypeVarTuple

import torch
from pydantic_core import to_json
from torch import Tensor

from pulse_swarm.config.settings import GrpoSettings
from pulse_swarm.envs.groups import Group
from pulse_swarm.inference.builtin import BuiltinEngine
from pulse_swarm.protocol.sampling import Completion, SamplingJob
from pulse_swarm.sync.spans import LazySpans, Spans
from pulse_swarm.train.backend import OptimizerStep
from pulse_swarm.train.fsdp.group import RankGroup
from pulse_swarm.train.fsdp.rank import STAND_INS, Rank, RankSetup, parameter_types
from pulse_swarm.train.grpo import Loss
from pulse_swarm.verify.replay import AuditFinding
from pulse_swarm.verify.rollouts import AuditPlan

Result = TypeVar("Result")
Arguments = TypeVarTuple("Arguments")


class FsdpBackend:
    """A `TrainBackend` over all ranks. The model has no values until `start_from`."""

    def __init__(
        self,
        group: RankGroup,
        setup: RankSetup,
        warn: Callable[[str], None] = lambda _: None,
        raise_if_cancelled: Callable[[], None] = lambda: None,
    ) -> None:
        with group.job(_encoded(setup)):
            self._group, self.rank = group, Rank(group, setup, warn, raise_if_cancelled)
        self.master: Spans = LazySpans(len(self.rank.master), torch.float32, self._read_master)

    @property
    def steps(self) -> int:
        return self.rank.steps

    def configure(self, settings: GrpoSettings) -> None:
        self.call(self.rank.configure, settings)

    def start_from(self, origin: Spans, steps: int = 0) -> None:
        self.call(self.rank.start_from, origin, steps)

    def shift(self, start: int, stop: int, distances: Spans) -> None:
        self.call(self.rank.shift, start, stop, distances)

    def forward_backward(
        self, groups: Sequence[Group], screened: Mapping[int, SamplingJob] | None = None, reference: Spans | None = None
    ) -> Loss:
        return self.call(self.rank.forward_backward, groups, screened, reference)

    def zero_grad(self) -> None:
        self.call(self.rank.zero_grad)

    def optimizer_step(self, schedule: float = 1.0) -> OptimizerStep:
        return self.call(self.rank.optimizer_step, schedule)

    def replay(self, plan: AuditPlan, groups: Mapping[int, Group], weights: Spans) -> list[tuple[int, AuditFinding]]:
        return self.call(self.rank.replay, plan, groups, weights)

    def is_sane(self) -> bool:
        return self.call(self.rank.is_sane)

    def repair(self, origin: Spans, is_suspect: bool = False) -> list[str]:
        return self.call(self.rank.repair, origin, is_suspect)

    def state_dict(self) -> dict[str, Spans]:
        tensors = self.rank.state_dict().items()
        return {name: LazySpans(len(each), each.dtype, partial(self._read_state, name)) for name, each in tensors}

    def load_state_dict(self, saved: Mapping[str, Spans]) -> list[str]:
        return self.call(self.rank.load_state_dict, saved)

    def call(self, method: Callable[[*Arguments], Result], *arguments: *Arguments) -> Result:
        """Calls a method of `rank` on every rank, and returns this one's result."""
        values: tuple[object, ...] = arguments
        pairs = zip(parameter_types(method.__name__), values, strict=True)
        with self._group.job(_encoded([method.__name__, *(None if hint in STAND_INS else a for hint, a in pairs)])):
            return method(*arguments)

    def _read_master(self, span: slice) -> Tensor:
        return self.call(self.rank.read_master, span.start, span.stop)

    def _read_state(self, name: str, span: slice) -> Tensor:
        return self.call(self.rank.read_state, name, span.start, span.stop)


class FsdpEngine(BuiltinEngine):
    """An `InferenceEngine` that spreads its jobs' prompts over the ranks. One step finishes every job."""

    def __init__(self, backend: FsdpBackend) -> None:
        super().__init__(backend.rank.policy)
        self._backend, self._queued = backend, dict[int, SamplingJob]()

    def add(self, number: int, job: SamplingJob) -> None:
        self._queued[number] = job

    def abort(self, number: int) -> None:
        self._queued.pop(number, None)

    def step(self) -> dict[int, list[Completion]]:
        completions = iter(self._backend.call(self._backend.rank.sample, list(self._queued.values())))
        done = {number: list(islice(completions, job.samples)) for number, job in self._queued.items()}
        self._queued.clear()
        return done


def _encoded(value: object) -> bytes:
    return to_json(value, inf_nan_mode="constants")

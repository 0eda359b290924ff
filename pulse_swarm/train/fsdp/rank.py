"""What every rank of a sharded trainer holds and does, and the loop in which the ranks but 0 wait for their jobs."""

import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, partial
from itertools import accumulate
from pathlib import Path
from typing import Any, TypeVar, get_type_hints

import torch
from pydantic import TypeAdapter
from pydantic_core import from_json
from torch import Tensor

from pulse_swarm.config.resources import MemoryPlan
from pulse_swarm.config.settings import Settings
from pulse_swarm.errors import NotFiniteError, UserError
from pulse_swarm.inference.builtin import BuiltinEngine
from pulse_swarm.loco.layout import Layout
from pulse_swarm.model.batch_limits import BatchLimits
from pulse_swarm.model.policy import Policy
from pulse_swarm.protocol.sampling import Completion, SamplingJob
from pulse_swarm.sync.spans import Spans
from pulse_swarm.train.device_backend import DeviceBackend
from pulse_swarm.train.fsdp.group import RankGroup, RankLostError
from pulse_swarm.train.fsdp.sharding import allocate_sharded, staying_gathered
from pulse_swarm.verify.self_test import SelfTest

Result = TypeVar("Result")

# Arguments that stay on rank 0, which broadcasts them a span at a time, and what the other ranks get for them.
STAND_INS: dict[Any, object] = {Spans: torch.empty(0), Spans | None: torch.empty(0), Mapping[str, Spans]: {}}
LONG_JOB_SECONDS = 1.0
MIN_SAMPLES_WHEN_GATHERED = 4


@dataclass(frozen=True)
class RankSetup:
    """All that a rank needs to build its part of the trainer."""

    model: Path
    settings: Settings
    bf16: bool
    plan: MemoryPlan


class Rank(DeviceBackend):
    """One rank's backend, which also samples. Every rank must call the same methods with the same arguments."""

    def __init__(
        self,
        group: RankGroup,
        setup: RankSetup,
        warn: Callable[[str], None] = lambda _: None,
        raise_if_cancelled: Callable[[], None] = lambda: None,
    ) -> None:
        limits, load = BatchLimits.of(setup.plan, warn), partial(allocate_sharded, group)
        policy = Policy(
            setup.model, group.device, trainable=True, bf16=setup.bf16, limits=limits, ranks=group, load=load
        )
        layout = Layout(policy.loaded.specs, setup.settings.swarm.shards)
        super().__init__(policy, layout, setup.settings.grpo, setup.plan.placement, raise_if_cancelled)
        self._group, self._setup = group, setup

    def read_master(self, start: int, stop: int) -> Tensor:
        return self.master[start:stop]

    def read_state(self, name: str, start: int, stop: int) -> Tensor:
        return self.state_dict()[name][start:stop]

    def self_test(self) -> str | None:
        """Probes the model, and returns what an audit would find wrong with any rank's samples."""

        def test() -> str | None:
            self.policy.run_probes()  # later, their forward passes would meet other ranks' backward passes
            return SelfTest(self.policy, self._setup.settings).problem_with(BuiltinEngine(self.policy))

        problem = self._decoding(test)
        has_failed = self._group.all_reduce(torch.tensor(int(bool(problem)), device=self._group.device), "max")
        return problem or ("wrong samples on another rank" if has_failed else None)

    def sample(self, jobs: Sequence[SamplingJob]) -> list[Completion]:
        """Returns the jobs' completions, end to end. Each rank generates those of its share of the prompts."""
        group, parts = self._group, [part for job in jobs for part in job.split()]
        *firsts, samples = accumulate((part.samples for part in parts), initial=0)
        own = dict(list(zip(firsts, parts, strict=True))[group.rank :: group.count])

        def generate() -> dict[int, list[Completion]]:
            engine, done = BuiltinEngine(self.policy, self._raise_if_cancelled), dict[int, list[Completion]]()
            for number, each in own.items():
                engine.add(number, each)
            while len(done) < len(own):
                done |= engine.step()
            return done

        shape = samples, max(job.max_tokens for job in jobs)
        tokens, logprobs = torch.full(shape, -1), torch.zeros(shape)
        for number, completions in self._decoding(generate).items():
            for row, each in enumerate(completions, number):
                tokens[row, : len(each.tokens)] = torch.tensor(each.tokens)
                logprobs[row, : len(each.tokens)] = torch.tensor(each.logprobs)
        tokens, logprobs = group.all_reduce(tokens.to(group.device), "max"), group.all_reduce(logprobs.to(group.device))
        return [
            Completion(tokens=row[row >= 0].tolist(), logprobs=chances[row >= 0].tolist())
            for row, chances in zip(tokens.cpu(), logprobs.cpu(), strict=True)
        ]

    def _decoding(self, work: Callable[[], Result]) -> Result:
        """Runs work for which the ranks need different numbers of forward passes."""
        model, limits = self.policy.model, self.policy.limits

        @torch.no_grad()
        def filler() -> None:
            self._raise_if_cancelled()
            self.policy.uncached_decoder().prefill([[0]])

        def attempt() -> Result:
            with staying_gathered(model, self._setup.plan.gathers and limits.samples >= MIN_SAMPLES_WHEN_GATHERED):
                return self._group.in_lockstep(model, work, filler)

        return limits.run_sampling(attempt)


def follow(group: RankGroup, after_long_job: Callable[[], None] = lambda: None) -> None:
    """Makes the calls that rank 0 announces, until it sends an empty message."""
    if not (message := group.share()):
        return
    rank = Rank(group, TypeAdapter(RankSetup).validate_python(from_json(message)))
    while message := group.share():
        (name, *arguments), began = from_json(message), time.monotonic()
        try:
            getattr(rank, name)(*(read(each) for read, each in zip(_readers(name), arguments, strict=True)))
        except RankLostError:
            raise
        except (NotFiniteError, UserError):
            pass  # rank 0 has it too, and decides what follows
        if time.monotonic() - began > LONG_JOB_SECONDS:
            after_long_job()


@cache
def parameter_types(method: str) -> list[Any]:
    return [hint for name, hint in get_type_hints(getattr(Rank, method)).items() if name != "return"]


@cache
def _readers(method: str) -> list[Callable[[Any], object]]:
    return [
        partial(lambda hint, _: STAND_INS[hint], hint) if hint in STAND_INS else TypeAdapter(hint).validate_python
        for hint in parameter_types(method)
    ]

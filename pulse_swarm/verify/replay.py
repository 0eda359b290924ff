"""Replaying rollouts: how far their log-probs and tokens are from what the seed and the weights give.

In a mixture of experts, rounding decides between experts that are nearly tied, and the log-probs that follow jump.
Jittered replays, with noise like BF16's rounding, show where the model could have routed otherwise.
"""

import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pulse_kernels.inference import draw, gumbel_noise
from pulse_swarm.envs.groups import Group
from pulse_swarm.inference.engine import noise_keys
from pulse_swarm.model.loading import layers_of
from pulse_swarm.model.logprobs import LogprobChunk, PackedBatch, iter_logprobs
from pulse_swarm.model.policy import Policy
from pulse_swarm.model.ranks import Ranks
from pulse_swarm.protocol.sampling import SamplingJob

# In nats at temperature 1. They are about twice the worst that `make audits` sees of honest BF16 samplers.
MAX_ERROR = 1.5
MAX_MARGIN = 1.0
# A group's mean may reach the first, plus the second over the root of its number of tokens.
MEAN_ERROR = 0.06, 0.45
MEAN_MARGIN = 0.003, 0.03  # besides one token's MAX_MARGIN
# For one group on a mixture of experts. Each is a forward pass, and only a group that fails takes them all.
MAX_JITTERED_REPLAYS = 32
# Relative noise of 2**-8 on each layer's input moves router logits about as far as computing in BF16 does. These are
# two and four times that, so that a few passes meet the flips that a sampler met by chance.
NOISE_SIZES = 2**-7, 2**-6


class AuditFinding(NamedTuple):
    """How badly one group deviates, and in what."""

    severity: float
    """The largest share of a limit that the group reaches."""
    reason: str


@dataclass(frozen=True)
class Deviation:
    """How far one group's log-probs and draws are from the trainer's replay. Both tensors are [tokens]."""

    differences: Tensor
    """The sampler's log-prob less the replayed one."""
    margins: Tensor
    """By how much the token loses the replayed draw. 0 if it wins."""
    distinct_tokens: int
    """A repeated completion repeats its rounding errors, so it counts once."""
    bias: float = 0.0
    """How much further the median log-prob is off than any jitter moved it. 0 without jittered replays."""

    @property
    def errors(self) -> Tensor:
        return self.differences.abs()

    def unexplained_by(self, jittered: Sequence["Deviation"]) -> "Deviation":
        """Returns what is left once each token may have any log-prob in the replays' range, and its smallest margin.

        Routing scatters log-probs both ways, so a shift that most tokens share is not excused with them.
        """
        differences = torch.stack([each.differences for each in (self, *jittered)])
        outside = differences.amin(dim=0).clamp(min=0) + differences.amax(dim=0).clamp(max=0)
        margins = torch.stack([each.margins for each in (self, *jittered)]).amin(dim=0)
        bias = self.differences.quantile(0.5).abs() - (differences - self.differences).quantile(0.5, dim=1).abs().max()
        return Deviation(outside, margins, self.distinct_tokens, max(0.0, float(bias)))

    def finding(self, temperature: float) -> AuditFinding:
        spread, scale = 1 / math.sqrt(self.distinct_tokens), min(1.0, temperature)
        mean_error, mean_margin = (floor + more * spread for floor, more in (MEAN_ERROR, MEAN_MARGIN))
        all_margins = MAX_MARGIN + mean_margin * len(self.margins)
        errors = max(self.errors.max() / MAX_ERROR, self.errors.mean().clamp(min=self.bias) / mean_error)
        margins = max(self.margins.max() / MAX_MARGIN, self.margins.sum() / all_margins)
        if errors * scale > 1 or errors >= margins:  # other weights move both
            largest = self.errors.max().clamp(min=self.bias)
            reason = f"log-probs that are up to {largest:.2f} off those of the weights that they name"
        else:
            reason = f"tokens that lose the seeded draw by up to {self.margins.max():.2f}"
        return AuditFinding(float(max(errors, margins)) * scale, reason)


class DeviationMeter:
    """Collects the deviations of the groups that have a job, chunk by chunk of a packed batch.

    With `rivals`, only so many likeliest tokens compete in each draw.
    """

    def __init__(self, jobs: Mapping[int, SamplingJob], packed: PackedBatch, rivals: int | None = None) -> None:
        self._packed, self._rivals = packed, rivals
        self._parts = [number for number in packed.distinct_tokens if number in jobs]
        size = max(len(group.completions) for group in packed.groups.values())
        keys = torch.zeros(len(packed.turns), size, dtype=torch.long)
        for (number, turn), index in packed.turns.items():
            if job := jobs.get(number):
                keys[index, : job.samples] = noise_keys(job.for_turn(turn))
        self._keys = keys.to(packed.tokens.device)[packed.turn_indices, packed.offsets]
        self._found = torch.full((2, len(packed.tokens)), math.inf, device=self._keys.device)
        self._differences, self._margins = self._found

    @torch.no_grad()
    def add(self, chunk: LogprobChunk) -> None:
        at, logprobs = chunk.at, chunk.logprobs
        keys, positions = self._keys[at], self._packed.positions[at]
        drawn = logprobs + gumbel_noise(keys, positions, chunk.tokens[:, None])[:, 0]
        self._margins[at] = (self._winning_draws(keys, positions, chunk) - drawn).clamp(min=0)
        self._differences[at] = self._packed.inference_logprobs[at] - logprobs

    def deviations(self, ranks: Ranks) -> dict[int, Deviation]:
        """Returns the same on every rank, whichever has seen each token."""
        ranks.all_reduce(self._found, "min")
        found = {}
        for number in self._parts:
            own, distinct = self._packed.part_numbers == number, self._packed.distinct_tokens[number]
            found[number] = Deviation(self._differences[own], self._margins[own], distinct)
        return found

    def _winning_draws(self, keys: Tensor, positions: Tensor, chunk: LogprobChunk) -> Tensor:
        if self._rivals and self._rivals < chunk.table.shape[1]:
            table, tokens = (part[chunk.places] for part in chunk.table.topk(self._rivals, sorted=False))
            return (table + gumbel_noise(keys, positions, tokens)).amax(dim=1)
        winners, _ = draw(chunk.table, chunk.places, chunk.table.new_ones(len(keys)), keys, positions)
        return chunk.table[chunk.places, winners] + gumbel_noise(keys, positions, winners[:, None])[:, 0]


def replay(
    policy: Policy,
    jobs: Mapping[int, SamplingJob],
    groups: Mapping[int, Group],
    raise_if_cancelled: Callable[[], None] = lambda: None,
    tolerance: float = 1.0,
) -> Iterator[tuple[int, Deviation]]:
    """Yields each group's number and deviation, lazily. Each group has a job, and all have one temperature.

    On a mixture of experts, a group beyond `tolerance` is replayed with jitter until other routing explains it.
    """
    passes = MAX_JITTERED_REPLAYS if has_routers(policy.model) else 0
    for number, plain in _replay_once(policy, jobs, groups, raise_if_cancelled).items():
        deviation, others = plain, list[Deviation]()
        while len(others) < passes and deviation.finding(jobs[number].temperature).severity > tolerance:
            with jittered(policy.model, policy.device, len(others)):
                others.append(_replay_once(policy, jobs, {number: groups[number]}, raise_if_cancelled)[number])
            deviation = plain.unexplained_by(others)
        yield number, deviation


@torch.no_grad()
def _replay_once(
    policy: Policy, jobs: Mapping[int, SamplingJob], groups: Mapping[int, Group], raise_if_cancelled: Callable[[], None]
) -> dict[int, Deviation]:
    packed = PackedBatch(groups, policy.device)
    meter = DeviationMeter(jobs, packed)

    def attempt() -> None:
        for chunk in iter_logprobs(policy, packed, jobs[min(groups)].temperature, raise_if_cancelled):
            meter.add(chunk)
            del chunk

    policy.limits.run_micro_batches(attempt)
    return meter.deviations(policy.ranks)


def has_routers(model: torch.nn.Module) -> bool:
    names = (f"{name} {type(module).__name__}" for name, module in model.named_modules())
    return any(re.search("expert|router", name, re.IGNORECASE) for name in names)


@contextmanager
def jittered(model: torch.nn.Module, device: torch.device, number: int) -> Iterator[None]:
    """Adds this pass's noise to each layer's input. Passes come in opposite pairs, so each tie is tried both ways."""
    pair, is_opposite = divmod(number, 2)
    size = NOISE_SIZES[pair % len(NOISE_SIZES)] * (-1 if is_opposite else 1)
    generator = torch.Generator(device).manual_seed(pair)

    def shaken(states: Tensor) -> Tensor:
        return (states * (1 + size * torch.randn(states.shape, generator=generator, device=device))).to(states.dtype)

    def shake(_layer: torch.nn.Module, given: tuple[Any, ...], named: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        if given:
            return (shaken(given[0]), *given[1:]), named
        return given, named | {"hidden_states": shaken(named["hidden_states"])}

    with ExitStack() as hooks:
        for layer in layers_of(model):
            hooks.enter_context(layer.register_forward_pre_hook(shake, with_kwargs=True))
        yield

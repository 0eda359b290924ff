"""How far a sampler's work is from what the seed and the weights must give. See docs/security.md."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from pulse_swarm.protocol.jobs import SamplingJob
from pulse_swarm.rl.jitter import has_routers, jittered
from pulse_swarm.rl.policy import Policy
from pulse_swarm.rl.samples import Group
from pulse_swarm.rl.sampling import draw, noise_at
from pulse_swarm.rl.scoring import Scores, Transcript, score

# In nats at temperature 1. They are about twice the worst that `make audits` sees of honest BF16 samplers.
MAX_ERROR = 1.5
MAX_MARGIN = 1.0
# A group's mean may reach the first, plus the second over the root of its number of tokens.
MEAN_ERROR = 0.06, 0.45
MEAN_MARGIN = 0.003, 0.03  # besides one token's MAX_MARGIN
# Of one group on a mixture of experts. Each is a forward pass, and only a group that fails takes them all.
MAX_JITTERED_REPLAYS = 32


class Finding(NamedTuple):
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
        """What is left once each token may have any log-prob in the range of the replays, and its smallest margin.

        Routing scatters log-probs both ways, so a shift that most tokens share is not excused with them.
        """
        differences = torch.stack([each.differences for each in (self, *jittered)])
        outside = differences.amin(dim=0).clamp(min=0) + differences.amax(dim=0).clamp(max=0)
        margins = torch.stack([each.margins for each in (self, *jittered)]).amin(dim=0)
        bias = self.differences.quantile(0.5).abs() - (differences - self.differences).quantile(0.5, dim=1).abs().max()
        return Deviation(outside, margins, self.distinct_tokens, max(0.0, float(bias)))

    def finding(self, temperature: float) -> Finding:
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
        return Finding(float(max(errors, margins)) * scale, reason)


class Replay:
    """Collects the deviations of a transcript from its scores. With `rivals`, only so many likeliest tokens compete."""

    def __init__(self, job: SamplingJob, transcript: Transcript, rivals: int | None = None) -> None:
        self._job, self._transcript, self._rivals = job, transcript, rivals
        self._samples = transcript.group_numbers * job.samples_per_prompt + transcript.offsets
        unseen = torch.full((2, len(transcript.tokens)), math.inf, device=self._samples.device)
        self._differences, self._margins = unseen

    @torch.no_grad()
    def see(self, scores: Scores) -> None:
        seed, at, log_probs = self._job.seed, scores.at, scores.log_probs
        samples, positions = self._samples[at], self._transcript.positions[at]
        drawn = log_probs + noise_at(seed, samples, positions, scores.tokens[:, None])[:, 0]
        self._margins[at] = (self._winning_scores(samples, positions, scores) - drawn).clamp(min=0)
        self._differences[at] = self._transcript.claimed[at] - log_probs

    def deviations(self) -> dict[int, Deviation]:
        found = {}
        for number, group in self._transcript.groups.items():
            own = self._transcript.group_numbers == number
            distinct = sum(map(len, {completion.tokens for completion in group.completions}))
            found[number] = Deviation(self._differences[own], self._margins[own], distinct)
        return found

    def _winning_scores(self, samples: Tensor, positions: Tensor, scores: Scores) -> Tensor:
        if self._rivals and self._rivals < scores.table.shape[1]:
            table, tokens = (part[scores.places] for part in scores.table.topk(self._rivals, sorted=False))
            return (table + noise_at(self._job.seed, samples, positions, tokens)).amax(dim=1)
        winners = draw(scores.table, scores.places, self._job.seed, samples, positions)
        return (
            scores.table[scores.places, winners] + noise_at(self._job.seed, samples, positions, winners[:, None])[:, 0]
        )


def replay(
    policy: Policy, job: SamplingJob, groups: Mapping[int, Group], check_in: Callable[[], None] = lambda: None
) -> dict[int, Deviation]:
    """The deviation of each group. `groups` are under their prompts' places in the job."""
    return dict(replay_each(policy, job, groups, check_in))


def replay_each(
    policy: Policy, job: SamplingJob, groups: Mapping[int, Group], check_in: Callable[[], None], tolerance: float = 1.0
) -> Iterator[tuple[int, Deviation]]:
    """Yields each group's number and deviation, so that an audit can stop at the first that fails.

    On a mixture of experts, a group beyond `tolerance` is replayed with jitter until other routing explains it.
    """
    passes = MAX_JITTERED_REPLAYS if has_routers(policy.model) else 0
    for number, plain in _replay_once(policy, job, groups, check_in).items():
        deviation, others = plain, list[Deviation]()
        while len(others) < passes and deviation.finding(job.temperature).severity > tolerance:
            with jittered(policy.model, policy.device, len(others)):
                others.append(_replay_once(policy, job, {number: groups[number]}, check_in)[number])
            deviation = plain.unexplained_by(others)
        yield number, deviation


@torch.no_grad()
def _replay_once(
    policy: Policy, job: SamplingJob, groups: Mapping[int, Group], check_in: Callable[[], None]
) -> dict[int, Deviation]:
    transcript = Transcript(groups, policy.device)
    found = Replay(job, transcript)
    policy.budget.scoring(lambda: score(policy, transcript, job.temperature, found.see, check_in))
    return found.deviations()

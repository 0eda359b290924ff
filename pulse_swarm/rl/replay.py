"""How far a sampler's work is from what the seed and the weights must give. See docs/security.md."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from pulse_swarm.protocol.jobs import SamplingJob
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


class Finding(NamedTuple):
    severity: float
    """The largest share of a limit that the group reaches."""
    reason: str


@dataclass(frozen=True)
class Deviation:
    """Of one group. Both tensors are [tokens]."""

    errors: Tensor
    """Between the claimed log-prob and the recomputed one."""
    margins: Tensor
    """By how much the token loses the replayed draw. 0 if it wins."""
    distinct_tokens: int
    """A repeated completion repeats its rounding errors, so it counts once."""

    def finding(self, temperature: float) -> Finding:
        spread, scale = 1 / math.sqrt(self.distinct_tokens), min(1.0, temperature)
        mean_error, mean_margin = (floor + more * spread for floor, more in (MEAN_ERROR, MEAN_MARGIN))
        all_margins = MAX_MARGIN + mean_margin * len(self.margins)
        errors = max(self.errors.max() / MAX_ERROR, self.errors.mean() / mean_error)
        margins = max(self.margins.max() / MAX_MARGIN, self.margins.sum() / all_margins)
        if errors * scale > 1 or errors >= margins:  # other weights move both
            reason = f"log-probs that are up to {self.errors.max():.2f} off those of the weights that they name"
        else:
            reason = f"tokens that lose the seeded draw by up to {self.margins.max():.2f}"
        return Finding(float(max(errors, margins)) * scale, reason)


class Replay:
    """Collects the deviations of a transcript from its scores. With `rivals`, only so many likeliest tokens compete."""

    def __init__(self, job: SamplingJob, transcript: Transcript, rivals: int | None = None) -> None:
        self._job, self._transcript, self._rivals = job, transcript, rivals
        self._samples = transcript.group_numbers * job.samples_per_prompt + transcript.offsets
        self._errors, self._margins = torch.full((2, len(transcript.tokens)), math.inf, device=self._samples.device)

    @torch.no_grad()
    def see(self, scores: Scores) -> None:
        seed, at, log_probs = self._job.seed, scores.at, scores.log_probs
        samples, positions = self._samples[at], self._transcript.positions[at]
        drawn = log_probs + noise_at(seed, samples, positions, scores.tokens[:, None])[:, 0]
        self._margins[at] = (self._winning_scores(samples, positions, scores) - drawn).clamp(min=0)
        self._errors[at] = (self._transcript.claimed[at] - log_probs).abs()

    def deviations(self) -> dict[int, Deviation]:
        found = {}
        for number, group in self._transcript.groups.items():
            own = self._transcript.group_numbers == number
            distinct = sum(map(len, {completion.tokens for completion in group.completions}))
            found[number] = Deviation(self._errors[own], self._margins[own], distinct)
        return found

    def _winning_scores(self, samples: Tensor, positions: Tensor, scores: Scores) -> Tensor:
        if self._rivals and self._rivals < scores.table.shape[1]:
            table, tokens = (part[scores.places] for part in scores.table.topk(self._rivals, sorted=False))
            return (table + noise_at(self._job.seed, samples, positions, tokens)).amax(dim=1)
        winners = draw(scores.table, scores.places, self._job.seed, samples, positions)
        return (
            scores.table[scores.places, winners] + noise_at(self._job.seed, samples, positions, winners[:, None])[:, 0]
        )


@torch.no_grad()
def replay(
    policy: Policy, job: SamplingJob, groups: Mapping[int, Group], check_in: Callable[[], None] = lambda: None
) -> dict[int, Deviation]:
    """`groups` are under their prompts' places in the job."""
    transcript = Transcript(groups, policy.device)
    found = Replay(job, transcript)
    policy.budget.scoring(lambda: score(policy, transcript, job.temperature, found.see, check_in))
    return found.deviations()

"""How far a sampler's work is from what the seed and the weights must give. See docs/security.md."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from pulse_swarm.rl.samples import Group, SamplingJob
from pulse_swarm.rl.sampling import noise_at
from pulse_swarm.rl.scoring import Scores

# In nats at temperature 1. They are about twice the worst that `make audits` sees of honest BF16 samplers.
MAX_ERROR = 1.5
MAX_MARGIN = 1.0
# A group's mean may reach the first, plus the second over the root of its number of tokens.
MEAN_ERROR = 0.06, 0.45
MEAN_MARGIN = 0.003, 0.03  # besides one token's MAX_MARGIN

_NOISE_ELEMENTS = 1 << 19  # at a time, so that they stay in the cache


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


@torch.no_grad()
def replay(
    job: SamplingJob, groups: Mapping[int, Group], scores: Scores, rivals: int | None = None
) -> dict[int, Deviation]:
    """`groups` are under their prompts' places in the job. With `rivals`, only that many likeliest tokens compete."""
    device, log_probs = scores.table.device, scores.log_probs
    completions = {
        number * job.samples_per_prompt + offset: completion
        for number, group in groups.items()
        for offset, completion in enumerate(group.completions)
    }
    samples = torch.tensor([sample for sample, c in completions.items() for _ in c.tokens], device=device)
    claimed = torch.tensor([log_prob for c in completions.values() for log_prob in c.log_probs], device=device)

    drawn = log_probs + noise_at(job.seed, samples, scores.positions, scores.tokens[:, None])[:, 0]
    margins = (_winning_scores(job.seed, samples, scores, rivals) - drawn).clamp(min=0)
    sizes = [sum(len(completion.tokens) for completion in group.completions) for group in groups.values()]
    parts = zip(groups.items(), (claimed - log_probs).abs().split(sizes), margins.split(sizes), strict=True)
    return {
        number: Deviation(errors, margins, sum(map(len, {completion.tokens for completion in group.completions})))
        for (number, group), errors, margins in parts
    }


def _winning_scores(seed: int, samples: Tensor, scores: Scores, rivals: int | None) -> Tensor:
    vocabulary = scores.table.shape[1]
    if rivals and rivals < vocabulary:
        table, tokens = scores.table.topk(rivals, sorted=False)
        return (table[scores.places] + noise_at(seed, samples, scores.positions, tokens[scores.places])).amax(dim=1)
    tokens, size = torch.arange(vocabulary, device=samples.device), max(1, _NOISE_ELEMENTS // vocabulary)
    pieces = zip(*(column.split(size) for column in (scores.places, samples, scores.positions)), strict=True)
    return torch.cat([(scores.table[at] + noise_at(seed, who, when, tokens)).amax(dim=1) for at, who, when in pieces])

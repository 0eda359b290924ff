import random

import torch

from pulse_swarm.envs.groups import Group
from pulse_swarm.inference.builtin import sample
from pulse_swarm.model.logprobs import PackedBatch, iter_logprobs
from pulse_swarm.protocol.sampling import SamplingJob
from pulse_swarm.verify.replay import replay
from pulse_swarm.verify.rollouts import AuditPlan, RemoteGroup

PROMPTS = ((1, 2, 3, 4, 5), (7,), (3, 3, 9))


def job(**changes):
    fields = {"prompts": PROMPTS, "samples_per_prompt": 6, "max_tokens": 7, "temperature": 1.0, "seed": 0}
    return SamplingJob(**fields | changes)


def jobs_of(request):
    return dict(enumerate(request.split()))


def plan_for(request, tiers):
    """Returns the plan for a job that one peer has sampled, given each group's tier."""
    pairs = zip(request.split(), tiers, strict=False)
    return AuditPlan({number: RemoteGroup("peer", each, 0, tier) for number, (each, tier) in enumerate(pairs)})


@torch.no_grad()
def logprobs_of(policy, groups, temperature):
    packed = PackedBatch(dict(enumerate(groups)), policy.device)
    found = torch.full_like(packed.inference_logprobs, torch.nan)
    for chunk in iter_logprobs(policy, packed, temperature):
        found[chunk.at] = chunk.logprobs
    return found


def sampled_groups(policy, **changes):
    """Real samples of prompts of unequal length, with made-up rewards."""
    request = job(**changes)
    completions, size = sample(policy, request), request.samples_per_prompt
    rng = random.Random(request.seed)
    return [
        Group(prompt, tuple(completions[n * size : (n + 1) * size]), tuple(rng.random() for _ in range(size)))
        for n, prompt in enumerate(request.prompts)
    ]


def gradient_error(found, expected):
    """The distance between two gradients, as a share of the second's length."""
    found, expected = (torch.cat([each[name].flatten() for name in sorted(expected)]) for each in (found, expected))
    return float((found - expected).norm() / expected.norm())


def worst_severity(auditor, request, completions):
    """What an audit finds in the worst of a job's groups."""
    size = request.samples_per_prompt
    groups = {n: Group(p, tuple(completions[n * size : (n + 1) * size]), ()) for n, p in enumerate(request.prompts)}
    return max(found.finding(request.temperature).severity for _, found in replay(auditor, jobs_of(request), groups))

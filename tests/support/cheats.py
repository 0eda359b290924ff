"""What a rollout node could return in place of honest samples. Each takes the right policy and the job."""

import torch

from pulse_swarm.envs.groups import Group
from pulse_swarm.inference.builtin import sample
from pulse_swarm.protocol.sampling import Completion
from support.groups import logprobs_of


def groups_of(job, completions, rewards=None):
    size = job.samples_per_prompt
    return [
        Group(prompt, tuple(completions[n * size : (n + 1) * size]), rewards or tuple(map(float, range(size))))
        for n, prompt in enumerate(job.prompts)
    ]


def with_true_logprobs(policy, job, texts):
    blank = [Completion(tokens=tokens, logprobs=[0.0] * len(tokens)) for tokens in texts]
    logprobs = logprobs_of(policy, groups_of(job, blank), job.temperature).split(list(map(len, texts)))
    return [Completion(tokens=t, logprobs=found.tolist()) for t, found in zip(texts, logprobs, strict=True)]


def other_weights(distance):
    """Moves the weights of the policy that it is given."""

    def cheat(policy, job):
        for weight in policy.model.parameters():
            weight.data += torch.randn_like(weight) * distance * (weight.dim() == 2)
        return sample(policy, job)

    return cheat


def shifted_logprobs(by):
    def cheat(policy, job):
        return [c.model_copy(update={"logprobs": tuple(p - by for p in c.logprobs)}) for c in sample(policy, job)]

    return cheat


def at_temperature(temperature):
    """With the log-probs of the temperature that was asked for."""

    def cheat(policy, job):
        completions = sample(policy, job.model_copy(update={"temperature": temperature}))
        return with_true_logprobs(policy, job, [completion.tokens for completion in completions])

    return cheat


def another_seed(policy, job):
    """Samples of the right distribution, such as a cheat gets by drawing until it likes them."""
    return sample(policy, job.model_copy(update={"seed": job.seed ^ 1}))


def one_chosen_text(text_for):
    """Only the first completion of each group is replaced."""

    def cheat(policy, job):
        texts = [completion.tokens for completion in sample(policy, job)]
        for number, prompt in enumerate(job.prompts):
            texts[number * job.samples_per_prompt] = text_for(prompt, texts[number * job.samples_per_prompt])
        return with_true_logprobs(policy, job, texts)

    return cheat

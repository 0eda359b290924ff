import statistics
from dataclasses import replace

import pytest
import torch

from pulse_swarm.config.settings import GrpoSettings
from pulse_swarm.model.batch_limits import BatchLimits
from pulse_swarm.protocol.sampling import Completion
from pulse_swarm.train import grpo
from pulse_swarm.train.losses import policy_losses
from support.groups import logprobs_of, sampled_groups
from support.policies import take_gradients

SETTINGS = GrpoSettings(temperature=0.6, learning_rate=1e-4)


def naive_loss(model, groups):
    """One sequence and one token at a time, with no cache, padding or sharing. Also says which cases it met."""
    losses, cases = [], set()
    for group in groups:
        mean, deviation = statistics.mean(group.rewards), statistics.stdev(group.rewards)
        for completion, reward in zip(group.completions, group.rewards, strict=True):
            advantage = (reward - mean) / (deviation + 1e-4)
            logits = model(torch.tensor([group.prompt + completion.tokens])).logits[0, len(group.prompt) - 1 :]
            for position, (token, old) in enumerate(zip(completion.tokens, completion.logprobs, strict=True)):
                ratio = (torch.log_softmax(logits[position] / 0.6, dim=0)[token] - old).exp()
                objective = min(ratio * advantage, ratio.clamp(0.8, 1.28) * advantage)
                if advantage < 0:
                    objective = max(objective, torch.tensor(3 * advantage))
                losses.append(-objective)
                cases.add((advantage > 0, sum(ratio.item() > edge for edge in (0.8, 1.28, 3))))
    return torch.stack(losses).mean(), cases


def off_policy(group):
    def shifted(c):
        logprobs = (torch.tensor(c.logprobs) + torch.randn(len(c.tokens))).clamp(max=0)
        return Completion(tokens=c.tokens, logprobs=logprobs.tolist())

    return replace(group, completions=tuple(map(shifted, group.completions)))


@pytest.mark.parametrize(
    "limits", [BatchLimits(), BatchLimits(tokens=20), BatchLimits(tokens=1), BatchLimits(checkpointing=True)]
)
def test_loss_and_gradient_match_a_naive_implementation(policy, limits):
    policy.limits = limits
    groups = sampled_groups(policy, temperature=0.6, samples_per_prompt=10)
    groups.append(replace(groups[0], rewards=(1.0,) * 10))
    groups.append(replace(groups[1], completions=groups[1].completions[:5] * 2))
    groups = [off_policy(group) for group in groups]
    assert len({len(c.tokens) for group in groups for c in group.completions}) > 2

    loss = grpo.backward(policy, groups, SETTINGS)
    gradients = take_gradients(policy)
    expected, cases = naive_loss(policy.model, groups)
    expected.backward()

    assert len(cases) == 8, "both signs of advantage, in each range of the ratio"
    assert loss.value == pytest.approx(expected.item(), abs=1e-5)
    torch.testing.assert_close(gradients, take_gradients(policy), rtol=1e-3, atol=1e-5)


def test_the_ratio_is_one_on_fresh_samples_at_temperature_point_six(policy):
    groups = sampled_groups(policy, temperature=0.6)
    sampled = torch.tensor([p for group in groups for c in group.completions for p in c.logprobs])
    assert ((logprobs_of(policy, groups, 0.6) - sampled).exp() - 1).abs().max() < 1e-4
    assert ((logprobs_of(policy, groups, 1.0) - sampled).exp() - 1).abs().max() > 0.1
    assert grpo.backward(policy, groups, SETTINGS).mean_ratio == pytest.approx(1, abs=1e-5)


def test_an_absurd_log_prob_cannot_rule_the_step():
    log_ratio = torch.tensor([1e4, 1e4], requires_grad=True)
    losses = policy_losses(log_ratio, log_ratio, torch.tensor([-1.0, 1.0]), SETTINGS).losses
    losses.sum().backward()
    assert losses.tolist() == pytest.approx([3, -1.28])
    assert log_ratio.grad.tolist() == [0, 0]

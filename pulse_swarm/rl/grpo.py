"""The GRPO objective, and its gradient for a batch of groups."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from pulse_swarm.rl.policy import Policy
from pulse_swarm.rl.samples import Group
from pulse_swarm.rl.scoring import Scores, micro_batches, score
from pulse_swarm.run.settings import GrpoSettings

ADVANTAGE_EPSILON = 1e-4
# Where the advantage is negative the clipped objective is unbounded, and one false log-prob would rule the step.
MAX_RATIO = 3.0

Screen = Callable[[Mapping[int, Group], Scores], None]
"""Is shown the forward pass of some groups, which are under their places in the batch."""


@dataclass(frozen=True)
class Loss:
    value: float
    mean_ratio: float
    """Of the trainer's probability to the sampler's, over the tokens that had an advantage. 1 on fresh samples."""


def advantages(rewards: Sequence[float]) -> Tensor:
    scores = torch.tensor(rewards)
    return (scores - scores.mean()) / (scores.std() + ADVANTAGE_EPSILON)


def token_losses(log_ratio: Tensor, advantage: Tensor, settings: GrpoSettings) -> Tensor:
    """The clipped objective for each token. All tensors are [tokens]."""
    ratio = log_ratio.clamp(max=20).exp()  # far past both caps; keeps infinity out of the gradient
    clipped_up = ratio.clamp(max=1 + settings.epsilon_high)
    clipped_down = ratio.clamp(min=1 - settings.epsilon, max=MAX_RATIO)
    return -advantage * torch.where(advantage > 0, clipped_up, clipped_down)


def backward(
    policy: Policy,
    groups: Sequence[Group],
    settings: GrpoSettings,
    check_in: Callable[[], None] = lambda: None,
    screen: Screen | None = None,
) -> Loss:
    """Accumulates the gradient of the mean token loss in the policy. `check_in` may raise to stop the work."""
    all_tokens = sum(len(completion.tokens) for group in groups for completion in group.completions)
    loss, ratios = 0.0, []
    # A group whose rewards are all equal has no advantage, so it adds to the token count and to nothing else.
    for batch in micro_batches({number: group for number, group in enumerate(groups) if len(set(group.rewards)) > 1}):
        check_in()
        completions = [completion for group in batch.values() for completion in group.completions]
        lengths = torch.tensor([len(completion.tokens) for completion in completions])
        advantage = torch.cat([advantages(group.rewards) for group in batch.values()]).repeat_interleave(lengths)
        sampled = torch.tensor([log_prob for completion in completions for log_prob in completion.log_probs])

        scores = score(policy, list(batch.values()), settings.temperature)
        if screen:
            screen(batch, scores)
        log_ratio = scores.log_probs - sampled.to(policy.device)
        del scores  # or its table would outlive the backward pass
        batch_loss = token_losses(log_ratio, advantage.to(policy.device), settings).sum() / all_tokens
        batch_loss.backward()
        loss += batch_loss.item()
        ratios.append(log_ratio.detach().exp())
    return Loss(loss, torch.cat(ratios).mean().item() if ratios else 1.0)

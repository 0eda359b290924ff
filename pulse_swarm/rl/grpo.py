"""The GRPO objective, and its gradient for a batch of groups."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass

import torch
from torch import Tensor

from pulse_swarm.rl.policy import Policy
from pulse_swarm.rl.samples import Group
from pulse_swarm.rl.scoring import Scores, Transcript, score
from pulse_swarm.settings import GrpoSettings

ADVANTAGE_EPSILON = 1e-4

Screen = Callable[[Transcript], AbstractContextManager[Callable[[Scores], None]]]
"""Is shown the forward pass of some groups, which are under their places in the batch."""


@dataclass(frozen=True)
class Loss:
    value: float
    mean_ratio: float
    """Of the trainer's probability to the sampler's, over the tokens that had an advantage. 1 on fresh samples."""
    is_skipped: bool = False
    """Whether the optimiser left the step out, because its gradient was not finite."""


def advantages(rewards: Sequence[float]) -> Tensor:
    """A completion without a reward has none, and no part in the others'."""
    scores = torch.tensor(rewards, dtype=torch.float64)
    known = scores[~scores.isnan()]
    return ((scores - known.mean()) / (known.std() + ADVANTAGE_EPSILON)).nan_to_num(0).float()


def token_losses(log_ratio: Tensor, advantage: Tensor, settings: GrpoSettings) -> Tensor:
    """The clipped objective for each token. All tensors are [tokens]."""
    ratio = log_ratio.clamp(max=20).exp()  # keeps infinity out of the gradient
    clipped_up = ratio.clamp(max=1 + settings.epsilon_high)
    # Without `delta` this side is unbounded, and one false log-prob would rule the step.
    clipped_down = ratio.clamp(min=1 - settings.epsilon, max=max(settings.delta, 1 + settings.epsilon_high))
    return -advantage * torch.where(advantage > 0, clipped_up, clipped_down)


def backward(
    policy: Policy,
    groups: Sequence[Group],
    settings: GrpoSettings,
    check_in: Callable[[], None] = lambda: None,
    screen: Screen | None = None,
) -> Loss:
    """Leaves the gradient of the mean token loss in the policy. `check_in` may raise to stop the work."""
    # A group whose rewards are all equal has no advantage, so it adds to the token count and to nothing else.
    all_tokens = sum(len(completion.tokens) for group in groups for completion in group.completions)
    telling = {number: group for number, group in enumerate(groups) if group.has_signal}
    if not telling:
        return Loss(0.0, 1.0)
    transcript = Transcript(telling, policy.device)
    lengths = torch.tensor([len(completion.tokens) for group in telling.values() for completion in group.completions])
    advantage = torch.cat([advantages(group.rewards) for group in telling.values()]).repeat_interleave(lengths)
    advantage = advantage.to(policy.device)
    losses, ratios = torch.zeros_like(advantage), torch.zeros_like(advantage)

    with screen(transcript) if screen else nullcontext(lambda _: None) as show:

        def learn(scores: Scores) -> None:
            show(scores)
            log_ratio = scores.log_probs - transcript.claimed[scores.at]
            own = token_losses(log_ratio, advantage[scores.at], settings) / all_tokens
            own.sum().backward()
            losses[scores.at], ratios[scores.at] = own.detach(), log_ratio.detach().exp()

        def attempt() -> None:
            policy.model.zero_grad(set_to_none=True)
            score(policy, transcript, settings.temperature, learn, check_in)

        policy.budget.scoring(attempt)
    return Loss(losses.sum().item(), ratios.mean().item())

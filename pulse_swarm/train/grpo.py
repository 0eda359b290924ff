"""The GRPO objective, and its gradient for a batch of groups."""

import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from pulse_swarm.config.settings import GrpoSettings
from pulse_swarm.envs.groups import Group
from pulse_swarm.model.logprobs import PackedBatch, iter_logprobs
from pulse_swarm.model.policy import Policy
from pulse_swarm.protocol.sampling import SamplingJob
from pulse_swarm.verify.replay import DeviationMeter

ADVANTAGE_EPSILON = 1e-4
SCREENED_RIVALS = 16


@dataclass(frozen=True)
class Loss:
    """What a forward and backward pass over a batch has found."""

    value: float
    mean_ratio: float
    """The mean importance ratio, trainer over sampler, of the tokens that had an advantage. It is 1 on-policy."""
    screened: Mapping[int, float] = field(default_factory=dict)
    """Each screened group's severity, by its place in the batch."""
    screen_seconds: float = 0.0


def advantages(rewards: Sequence[float]) -> Tensor:
    """Returns a group's standardised rewards. A completion without a reward gets 0, and affects no other."""
    values = torch.tensor(rewards, dtype=torch.float64)
    known = values[~values.isnan()]
    return ((values - known.mean()) / (known.std() + ADVANTAGE_EPSILON)).nan_to_num(0).float()


def token_losses(log_ratio: Tensor, advantage: Tensor, settings: GrpoSettings) -> Tensor:
    """Returns each token's clipped loss from its log importance ratio. All tensors are [tokens]."""
    ratio = log_ratio.clamp(max=20).exp()  # keeps infinity out of the gradient
    clipped_up = ratio.clamp(max=1 + settings.epsilon_high)
    # Without `delta` this side is unbounded, and one false log-prob would rule the step.
    clipped_down = ratio.clamp(min=1 - settings.epsilon, max=max(settings.delta, 1 + settings.epsilon_high))
    return -advantage * torch.where(advantage > 0, clipped_up, clipped_down)


def backward(
    policy: Policy,
    groups: Sequence[Group],
    settings: GrpoSettings,
    raise_if_cancelled: Callable[[], None] = lambda: None,
    screened: Mapping[int, SamplingJob] | None = None,
) -> Loss:
    """Adds the gradient of the mean token loss to the policy's. It screens the groups whose jobs it is given."""
    # A group whose rewards are all equal has no advantage, so it adds to the token count and to nothing else.
    all_tokens = sum(len(completion.tokens) for group in groups for completion in group.completions)
    with_signal = {number: group for number, group in enumerate(groups) if group.has_signal}
    if not with_signal:
        return Loss(0.0, 1.0)
    packed = PackedBatch(with_signal, policy.device)
    lengths = torch.tensor(
        [len(completion.tokens) for group in with_signal.values() for completion in group.completions]
    )
    advantage = torch.cat([advantages(group.rewards) for group in with_signal.values()])
    advantage = advantage.repeat_interleave(lengths, output_size=len(packed.tokens)).to(policy.device)

    losses, ratios = torch.zeros_like(advantage), torch.zeros_like(advantage)
    meter, seconds = DeviationMeter(screened, packed, SCREENED_RIVALS) if screened else None, 0.0
    for chunk in iter_logprobs(policy, packed, settings.temperature, raise_if_cancelled):
        if meter:
            began = time.perf_counter()
            meter.add(chunk)
            seconds += time.perf_counter() - began
        log_ratio = chunk.logprobs - packed.inference_logprobs[chunk.at]
        own = token_losses(log_ratio, advantage[chunk.at], settings) / all_tokens
        own.sum().backward()
        losses[chunk.at], ratios[chunk.at] = own.detach(), log_ratio.detach().exp()
        del chunk
    deviations = meter.deviations(policy.ranks) if meter else {}
    severities = {number: each.finding(settings.temperature).severity for number, each in deviations.items()}
    value, ratio = policy.ranks.all_reduce(torch.stack([losses.sum(), ratios.mean()])).tolist()
    return Loss(value, ratio, severities, seconds)

"""The GRPO objective, and its gradient for a batch of groups."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from pulse_swarm.rl.policy import Policy
from pulse_swarm.rl.samples import Group
from pulse_swarm.run.settings import GrpoSettings

ADVANTAGE_EPSILON = 1e-4
# Where the advantage is negative the clipped objective is unbounded, and one false log-prob would rule the step.
MAX_RATIO = 3.0
MICRO_BATCH_TOKENS = 2048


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
    policy: Policy, groups: Sequence[Group], settings: GrpoSettings, check_in: Callable[[], None] = lambda: None
) -> Loss:
    """Accumulates the gradient of the mean token loss in the policy. `check_in` may raise to stop the work."""
    all_tokens = sum(len(completion.tokens) for group in groups for completion in group.completions)
    loss, ratios = 0.0, []
    # A group whose rewards are all equal has no advantage, so it adds to the token count and to nothing else.
    for batch in _micro_batches([group for group in groups if len(set(group.rewards)) > 1]):
        check_in()
        completions = [completion for group in batch for completion in group.completions]
        lengths = torch.tensor([len(completion.tokens) for completion in completions])
        advantage = torch.cat([advantages(group.rewards) for group in batch]).repeat_interleave(lengths)
        sampled = torch.tensor([log_prob for completion in completions for log_prob in completion.log_probs])

        log_ratio = log_probs(policy, batch, settings.temperature) - sampled.to(policy.device)
        batch_loss = token_losses(log_ratio, advantage.to(policy.device), settings).sum() / all_tokens
        batch_loss.backward()
        loss += batch_loss.item()
        ratios.append(log_ratio.detach().exp())
    return Loss(loss, torch.cat(ratios).mean().item() if ratios else 1.0)


def log_probs(policy: Policy, groups: Sequence[Group], temperature: float) -> Tensor:
    """The log-prob of every completion token, end to end. A prompt, or a repeated completion, is computed once."""
    samples = [(number, completion.tokens) for number, group in enumerate(groups) for completion in group.completions]
    row_of = {key: row for row, key in enumerate(dict.fromkeys(samples))}
    prompt_of = torch.tensor([number for number, _ in row_of], device=policy.device)
    tokens = pad_sequence([torch.tensor(row) for _, row in row_of], batch_first=True).to(policy.device)

    logits, context = policy.read_prompts([group.prompt for group in groups])
    logits = logits[prompt_of]
    if tokens.shape[1] > 1:
        context.select(prompt_of)
        logits = torch.cat([logits, policy.extend(context, tokens[:, :-1])], dim=1)
    chosen = (logits / temperature).log_softmax(dim=-1).gather(2, tokens[..., None])[..., 0]
    return torch.cat([chosen[row_of[key], : len(key[1])] for key in samples])


def _micro_batches(groups: Sequence[Group]) -> Iterator[list[Group]]:
    """Whole groups, as many as keep the padded batch within `MICRO_BATCH_TOKENS`, and at least one."""
    batch: list[Group] = []
    for group in groups:
        if batch and _padded_tokens([*batch, group]) > MICRO_BATCH_TOKENS:
            yield batch
            batch = []
        batch.append(group)
    if batch:
        yield batch


def _padded_tokens(groups: Sequence[Group]) -> int:
    lengths = [len(completion.tokens) for group in groups for completion in group.completions]
    return len(groups) * max(len(group.prompt) for group in groups) + len(lengths) * max(lengths)

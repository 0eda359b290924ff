"""The gradient of the GRPO objective for a batch of groups, and the metrics of that pass."""

import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import islice

import torch
from torch import Tensor

from pulse_swarm.config.settings import GrpoSettings
from pulse_swarm.envs.groups import Group, generated_tokens
from pulse_swarm.model.logprobs import PackedBatch, iter_logprobs
from pulse_swarm.model.policy import Policy
from pulse_swarm.protocol.sampling import SamplingJob
from pulse_swarm.train.losses import advantages, kl_estimates, kl_penalties, policy_losses, token_weights
from pulse_swarm.verify.replay import DeviationMeter

SCREENED_RIVALS = 16
_TOTALS = "loss", "tokens", "ratio", "sampler_kl", "kl", "low", "high"


@dataclass(frozen=True)
class Loss:
    """What a forward and backward pass over a batch has found."""

    value: float
    mean_ratio: float
    """The mean importance ratio, trainer over sampler, of the tokens that were trained on. It is 1 on-policy."""
    screened: Mapping[int, float] = field(default_factory=dict)
    """Each screened group's severity, by its `part_number`."""
    screen_seconds: float = 0.0
    metrics: Mapping[str, float] = field(default_factory=dict)


class WeightedBatch:
    """The groups that add to the gradient, packed, with each token's advantage and its weight in the loss.

    Without a KL term, a group whose rewards are all equal adds to the loss's divisor and to nothing else.
    """

    def __init__(self, policy: Policy, groups: Sequence[Group], settings: GrpoSettings) -> None:
        masked = settings.mask_truncated_completions
        completions = (each for group in groups for each in group.completions)
        lengths = [0 if masked and c.tokens[-1] not in policy.stop_tokens else generated_tokens(c) for c in completions]
        weights, trained = iter(token_weights(lengths, settings)), dict[int, Group]()
        rows: list[tuple[float, float]] = []
        for number, (group, own) in enumerate(zip(groups, advantages(groups, settings.scale_rewards), strict=True)):
            pairs = list(zip(own, islice(weights, len(own)), strict=True))
            if any(weight and (advantage or settings.beta) for advantage, weight in pairs):
                trained[number] = group
                rows += pairs
        self.packed, self.counted_tokens = PackedBatch(trained, policy.device), sum(lengths)
        self._lengths = [generated_tokens(each) for group in trained.values() for each in group.completions]
        numbers = [number for number, length in enumerate(self._lengths) for _ in range(length)]
        self._completions = torch.tensor(numbers, dtype=torch.long, device=policy.device)
        self.advantages, self.weights = torch.tensor(rows, device=policy.device).view(-1, 2)[self._completions].T

    def sequence_means(self, values: Tensor) -> Tensor:
        """Returns, for each token, the mean of the values of its completion."""
        return torch.stack([part.mean() for part in values.split(self._lengths)])[self._completions]


def backward(
    policy: Policy,
    groups: Sequence[Group],
    settings: GrpoSettings,
    raise_if_cancelled: Callable[[], None] = lambda: None,
    screened: Mapping[int, SamplingJob] | None = None,
    reference_logprobs: Tensor | None = None,
    policy_logprobs: Tensor | None = None,
) -> Loss:
    """Adds the loss's gradient to the policy's. It screens the groups whose jobs it is given.

    Each chunk of log-probs is propagated back at once. So a KL term and sequence-level ratios need the log-probs of the
    `WeightedBatch` from a forward pass beforehand: the reference model's, and the policy's own.
    """
    batch = WeightedBatch(policy, groups, settings)
    if not (packed := batch.packed).groups:
        return Loss(0.0, 1.0)
    sequence_log_ratios = None
    if settings.importance_sampling_level == "sequence":
        assert policy_logprobs is not None
        sequence_log_ratios = batch.sequence_means(policy_logprobs - packed.inference_logprobs)

    totals: dict[str, Tensor] = {name: batch.weights.new_zeros(()) for name in _TOTALS}
    meter, seconds = DeviationMeter(screened, packed, SCREENED_RIVALS) if screened else None, 0.0
    for chunk in iter_logprobs(policy, packed, settings.temperature, raise_if_cancelled):
        if meter:
            began = time.perf_counter()
            meter.add(chunk)
            seconds += time.perf_counter() - began
        at, logprobs = chunk.at, chunk.logprobs
        level = log_ratio = logprobs - packed.inference_logprobs[at]
        if sequence_log_ratios is not None:  # over a sequence, these add up to the gradient of its one ratio
            level = sequence_log_ratios[at] + (logprobs - logprobs.detach())
        losses, low, high = policy_losses(logprobs, level, batch.advantages[at], settings)
        kl = torch.zeros_like(losses)
        if settings.beta:
            assert reference_logprobs is not None
            kl = kl_penalties(logprobs, reference_logprobs[at], log_ratio, settings)
        losses = (losses + settings.beta * kl) * batch.weights[at]
        losses.sum().backward()
        found = losses, torch.ones_like(losses), log_ratio.exp(), kl_estimates(log_ratio), kl, low, high
        for name, values in zip(_TOTALS, found, strict=True):
            totals[name] += values.detach().float().where(batch.weights[at] > 0, 0.0).sum()
        del chunk, logprobs, level, log_ratio, losses, kl, found
    deviations = meter.deviations(policy.ranks) if meter else {}
    severities = {number: each.finding(settings.temperature).severity for number, each in deviations.items()}
    sums = dict(zip(_TOTALS, policy.ranks.all_reduce(torch.stack(list(totals.values()))).tolist(), strict=True))
    metrics = _metrics(sums, batch.counted_tokens, settings)
    return Loss(sums["loss"], sums["ratio"] / sums["tokens"], severities, seconds, metrics)


def _metrics(sums: Mapping[str, float], counted_tokens: int, settings: GrpoSettings) -> dict[str, float]:
    """Returns the pass's metrics under TRL's names. A token that was not trained on counts as not clipped."""
    low, high = sums["low"] / counted_tokens, sums["high"] / counted_tokens
    clips = {"clip_ratio/low_mean": low, "clip_ratio/high_mean": high, "clip_ratio/region_mean": low + high}
    metrics = {"cispo_clip_ratio": high} if settings.loss_type == "cispo" else clips
    metrics["sampling/kl"] = sums["sampler_kl"] / sums["tokens"]
    return metrics | ({"kl": sums["kl"] / sums["tokens"]} if settings.beta else {})

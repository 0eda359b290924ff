"""What a policy makes of completions that already exist."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from pulse_swarm.rl.policy import Policy
from pulse_swarm.rl.samples import Group

MICRO_BATCH_TOKENS = 2048


@dataclass(frozen=True)
class Scores:
    """Apart from `table`, each tensor has one entry for each completion token of some groups, end to end."""

    table: Tensor
    """Log-probs, [places, vocabulary]."""
    places: Tensor
    """The row of `table` that the token was drawn from."""
    tokens: Tensor
    positions: Tensor

    @property
    def log_probs(self) -> Tensor:
        return self.table[self.places, self.tokens]


def score(policy: Policy, groups: Sequence[Group], temperature: float) -> Scores:
    """A prompt, or a repeated completion, is computed once."""
    samples = [(number, completion.tokens) for number, group in enumerate(groups) for completion in group.completions]
    row_of = {key: row for row, key in enumerate(dict.fromkeys(samples))}
    prompt_of = torch.tensor([number for number, _ in row_of], device=policy.device)
    padded = pad_sequence([torch.tensor(row) for _, row in row_of], batch_first=True).to(policy.device)

    logits, context = policy.read_prompts([group.prompt for group in groups])
    logits = logits[prompt_of]
    if padded.shape[1] > 1:
        context.select(prompt_of)
        logits = torch.cat([logits, policy.extend(context, padded[:, :-1])], dim=1)
    cells = [(row_of[key], position) for key in samples for position in range(len(key[1]))]
    rows, positions = torch.tensor(cells, device=policy.device).T
    table = (logits / temperature).log_softmax(dim=-1).flatten(0, 1)
    return Scores(table, rows * padded.shape[1] + positions, padded[rows, positions], positions)


def micro_batches(groups: dict[int, Group]) -> Iterator[dict[int, Group]]:
    """Whole groups under their numbers: as many as keep the padded batch within the limit, and at least one."""
    batch: dict[int, Group] = {}
    for number, group in groups.items():
        if batch and _padded_tokens([*batch.values(), group]) > MICRO_BATCH_TOKENS:
            yield batch
            batch = {}
        batch[number] = group
    if batch:
        yield batch


def _padded_tokens(groups: Sequence[Group]) -> int:
    lengths = [len(completion.tokens) for group in groups for completion in group.completions]
    return len(groups) * max(len(group.prompt) for group in groups) + len(lengths) * max(lengths)

"""Log-probs of existing completions, computed in micro-batches and a chunk of logits at a time."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from pulse_swarm.config.resources import TABLE_ELEMENTS
from pulse_swarm.envs.groups import Episode, Group, part_number, turns_of
from pulse_swarm.model.micro_batches import MASKED, Row, hidden_states, own_micro_batches
from pulse_swarm.model.policy import Policy


class PackedBatch:
    """The tokens that the model wrote in some groups, end to end. Each tensor has an entry for each of them."""

    def __init__(self, groups: Mapping[int, Group], device: torch.device) -> None:
        self.groups = groups
        self.rows: list[Row] = []
        self.turns: dict[tuple[int, int], int] = {}
        """An index for each pair of a part's number and a turn's."""
        self.distinct_tokens = Counter[int]()
        """By part. A turn that repeats another, after the same tokens, counts once."""
        entries: list[tuple[int, int, int, int, int]] = []
        logprobs: list[float] = []
        for number, group in groups.items():
            rows, seen = dict[object, Row](), set[object]()
            for offset, completion in enumerate(group.completions):
                if not (turns := turns_of(completion)):
                    continue
                prompt = completion.prompt if isinstance(completion, Episode) else group.prompt
                tokens, places = completion.tokens[: turns[-1].stop], np.full(turns[-1].stop, MASKED)
                for turn, start, stop, source in turns:
                    index = self.turns.setdefault((part := part_number(number, source), turn), len(self.turns))
                    places[start:stop] = range(len(entries), len(entries) + stop - start)
                    entries += [(part, index, offset, *pair) for pair in enumerate(tokens[start:stop])]
                    logprobs += completion.logprobs[start:stop]
                    self.distinct_tokens[part] += (stop - start) * ((key := (part, prompt, tokens[:stop])) not in seen)
                    seen.add(key)
                rows.setdefault((prompt, tokens), Row(prompt, tokens)).places.append(places)
            self.rows += sorted(rows.values(), key=lambda row: (row.prompt, -len(row.tokens)))
        columns = torch.tensor(entries, dtype=torch.long, device=device).view(-1, 5).unbind(1)
        self.part_numbers, self.turn_indices, self.offsets, self.positions, self.tokens = columns
        self.inference_logprobs = torch.tensor(logprobs, device=device)
        """The log-probs that the inference engine reported."""


@dataclass(frozen=True)
class LogprobChunk:
    """The log-probs of some of a packed batch's tokens. Each tensor but `table` has an entry for each of them."""

    at: Tensor
    """Where the token is in the packed batch."""
    tokens: Tensor
    table: Tensor
    """Log-probs, [places, vocabulary]."""
    places: Tensor
    """The row of `table` that the token was drawn from."""

    @property
    def logprobs(self) -> Tensor:
        return self.table[self.places, self.tokens]


def iter_logprobs(
    policy: Policy, packed: PackedBatch, temperature: float, raise_if_cancelled: Callable[[], None] = lambda: None
) -> Iterator[LogprobChunk]:
    """Yields the log-probs of every token once. With several ranks, each gets those of its own micro-batches.

    What the caller back-propagates from a chunk ends up in the policy's gradient. It should drop each chunk before it
    asks for the next, so that only one table is held at a time.
    """
    size = max(1, min(policy.limits.tokens, TABLE_ELEMENTS // policy.vocabulary_size))
    for rows in own_micro_batches(policy, packed.rows):
        raise_if_cancelled()
        states, pairs = hidden_states(policy, rows)
        gradient = torch.zeros_like(states) if states.requires_grad else None
        edges = np.searchsorted(pairs[:, 0], range(0, len(states) + size, size))
        for number, own in enumerate(torch.from_numpy(pairs).to(policy.device).split(np.diff(edges).tolist())):
            if len(own):
                span, (places, at) = slice(number * size, (number + 1) * size), own.T
                # Each table's backward pass stops at its piece, so that no two tables are held at once.
                piece = states.detach()[span].requires_grad_(states.requires_grad)
                table = (policy.logits_of(piece) / temperature).log_softmax(dim=-1)
                yield LogprobChunk(at, packed.tokens[at], table, places - span.start)
                del table
                if gradient is not None and piece.grad is not None:
                    gradient[span] = piece.grad
        if gradient is not None:
            states.backward(gradient)


@torch.no_grad()
def all_logprobs(
    policy: Policy, packed: PackedBatch, temperature: float, raise_if_cancelled: Callable[[], None] = lambda: None
) -> Tensor:
    """Returns every token's log-prob, without a gradient. Those of other ranks' micro-batches are 0."""
    found = torch.zeros_like(packed.inference_logprobs)
    for chunk in iter_logprobs(policy, packed, temperature, raise_if_cancelled):
        found[chunk.at] = chunk.logprobs
        del chunk
    return found

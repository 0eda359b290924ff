"""Log-probs of existing completions, computed in micro-batches and a chunk of logits at a time."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import groupby

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from pulse_swarm.envs.groups import Group
from pulse_swarm.model.forward import RopeSwitches
from pulse_swarm.model.policy import Policy

# Log-probs held at a time. The backward pass needs about four such tables, at 4 bytes an element.
TABLE_ELEMENTS = 1 << 25
# Each completion has its own copy of its prompt's keys and values, which is about this share of prefilling it.
PROMPT_SHARE = 0.25


@dataclass(frozen=True)
class _Row:
    """One distinct completion, and where each copy of it starts in the packed batch."""

    prompt: tuple[int, ...]
    tokens: tuple[int, ...]
    starts: list[int] = field(default_factory=list, compare=False)


class PackedBatch:
    """The completions of some groups, end to end. Each tensor has an entry for each of their tokens."""

    def __init__(self, groups: Mapping[int, Group], device: torch.device) -> None:
        self.groups = groups
        self.rows: list[_Row] = []
        entries: list[tuple[int, int, int, int]] = []
        logprobs: list[float] = []
        for number, group in groups.items():
            rows: dict[tuple[int, ...], _Row] = {}
            for offset, completion in enumerate(group.completions):
                rows.setdefault(completion.tokens, _Row(group.prompt, completion.tokens)).starts.append(len(entries))
                entries += [(number, offset, position, token) for position, token in enumerate(completion.tokens)]
                logprobs += completion.logprobs
            self.rows += sorted(rows.values(), key=lambda row: -len(row.tokens))
        columns = torch.tensor(entries, dtype=torch.long, device=device).view(-1, 4).unbind(1)
        self.group_numbers, self.offsets, self.positions, self.tokens = columns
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
    """Yields the log-probs of every token once.

    What the caller back-propagates from a chunk ends up in the policy's gradient. It should drop each chunk before it
    asks for the next, so that only one table is held at a time.
    """
    for rows in _micro_batches(packed.rows, policy.limits.tokens, policy.rope):
        raise_if_cancelled()
        states, at, places = _hidden_states(policy, rows)
        size = max(1, min(policy.limits.tokens, TABLE_ELEMENTS // policy.vocabulary_size))
        # Each table's backward pass stops at its piece, so that no two tables are held at once.
        pieces = [piece.requires_grad_(states.requires_grad) for piece in states.detach().split(size)]
        for number, piece in enumerate(pieces):
            own = places // size == number
            table = (policy.logits_of(piece) / temperature).log_softmax(dim=-1)
            yield LogprobChunk(at[own], packed.tokens[at[own]], table, places[own] % size)
            del table
        if gradients := [piece.grad for piece in pieces if piece.grad is not None]:
            states.backward(torch.cat(gradients))


def _hidden_states(policy: Policy, rows: Sequence[_Row]) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the states that tokens were drawn from, and each token's place in the packed batch and in those."""
    prompts = {prompt: number for number, prompt in enumerate(dict.fromkeys(row.prompt for row in rows))}
    decoder = policy.hidden_state_decoder()
    states = decoder.prefill(list(prompts))[:, 0]
    if longer := [row for row in rows if len(row.tokens) > 1]:
        decoder.reorder(torch.tensor([prompts[row.prompt] for row in longer], device=policy.device))
        read = pad_sequence([torch.tensor(row.tokens[:-1]) for row in longer], batch_first=True, padding_value=-1)
        read = read.to(policy.device)
        states = torch.cat([states, decoder.decode(read.clamp(min=0))[read >= 0]])

    pairs: list[tuple[int, int]] = []
    first = len(prompts)
    for row in rows:
        own = [prompts[row.prompt], *range(first, first + len(row.tokens) - 1)]
        pairs += [pair for start in row.starts for pair in enumerate(own, start)]
        first += len(row.tokens) - 1
    at, places = torch.tensor(pairs, device=policy.device).T
    return states, at, places


def _cut_at_switches(rows: Sequence[_Row], rope: RopeSwitches) -> Iterator[_Row]:
    """Cuts a row where its rotary frequencies change. The later part has the earlier in its prompt."""
    for row in rows:
        while (kept := rope.limit(len(row.prompt)) - len(row.prompt) + 1) < len(row.tokens):
            yield _Row(row.prompt, row.tokens[:kept], row.starts)
            row = _Row(row.prompt + row.tokens[:kept], row.tokens[kept:], [start + kept for start in row.starts])
        yield row


def _micro_batches(rows: Sequence[_Row], most_tokens: int, rope: RopeSwitches) -> Iterator[list[_Row]]:
    """Packs rows that have the same rotary frequencies, and that padding does not carry beyond those."""

    def limit_of(row: _Row) -> int:
        return rope.limit(len(row.prompt))

    for limit, alike in groupby(sorted(_cut_at_switches(rows, rope), key=limit_of), limit_of):
        batch: list[_Row] = []
        prompts: set[tuple[int, ...]] = set()
        widest = longest = 0
        for row in alike:
            prompts.add(row.prompt)
            widest, longest = max(widest, len(row.prompt)), max(longest, len(row.tokens))
            size = len(prompts) * widest + (len(batch) + 1) * (longest + PROMPT_SHARE * widest)
            if batch and (size > most_tokens or widest + longest - 1 > limit):
                yield batch
                batch, prompts, widest, longest = [], {row.prompt}, len(row.prompt), len(row.tokens)
            batch.append(row)
        yield batch

"""Cutting completions into micro-batches, sharing those among ranks, and running the model on one."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import groupby

import numpy as np
import torch
from torch import Tensor

from pulse_swarm.model.forward import RopeSwitches, padded
from pulse_swarm.model.kv_cache import Integers
from pulse_swarm.model.packed_attention import Packing, Segment
from pulse_swarm.model.policy import Policy

MASKED = -1  # the place of a token that is only read, such as a tool's result


@dataclass(frozen=True)
class Row:
    """One distinct completion, and for each copy of it, where each token is in the packed batch."""

    prompt: tuple[int, ...]
    tokens: tuple[int, ...]
    places: list[Integers] = field(default_factory=list, compare=False)


_FILLER = Row((0,), (0,))  # it is in no batch, so it adds nothing to a gradient


def own_micro_batches(policy: Policy, rows: Sequence[Row]) -> list[list[Row]]:
    """Returns this rank's micro-batches. Every rank gets as many, since each pass through a sharded model needs all."""
    ranks, cut = policy.ranks, list(_cut_at_switches(rows, policy.rope))
    batches = list(_micro_batches(policy, cut, sum(len(row.tokens) for row in cut) / ranks.count))
    return [*batches, *[[_FILLER]] * (-len(batches) % ranks.count)][ranks.rank :: ranks.count]


def hidden_states(policy: Policy, rows: Sequence[Row]) -> tuple[Tensor, Integers]:
    """Returns the states that tokens were drawn from, and sorted pairs of places: in those, and in the batch."""
    by_prompt: dict[tuple[int, ...], list[Row]] = {}
    for row in rows:
        by_prompt.setdefault(row.prompt, []).append(row)
    tokens, packing, wanted = (_packed if policy.takes_our_attention else _padded)(by_prompt, policy.device)

    pairs, place = list[tuple[int, int]](), 0
    for completions in by_prompt.values():
        after_prompt, place = place, place + 1
        for row in completions:
            own = [after_prompt, *range(place, place + len(row.tokens) - 1)]
            pairs += [(each, at) for copy in row.places for each, at in zip(own, copy.tolist(), strict=True)]
            place += len(row.tokens) - 1
    found = np.array(sorted(pair for pair in pairs if pair[1] != MASKED), np.int64).reshape(-1, 2)
    needed, found[:, 0] = np.unique(found[:, 0], return_inverse=True)  # so that a masked token costs no logits
    wanted = [wanted[place] for place in needed.tolist()] or wanted[:1]
    checkpointing = policy.limits.checkpointing or tokens.numel() > policy.limits.checkpoint_above
    wanted_places = torch.tensor(wanted, device=policy.device)
    states = policy.hidden_states(tokens.to(policy.device), packing, wanted_places, checkpointing)
    return states, found


def _packed(by_prompt: dict[tuple[int, ...], list[Row]], device: torch.device) -> tuple[Tensor, Packing, list[int]]:
    """Returns one row with each prompt once and no padding, and the places of the states that tokens come from."""
    tokens, segments, wanted = list[int](), list[Segment](), list[int]()
    for prompt, rows in by_prompt.items():
        first = len(tokens) + len(prompt) - 1
        tokens += [*prompt, *(token for row in rows for token in row.tokens[:-1])]
        segments += [Segment(len(prompt)), *(Segment(len(row.tokens) - 1, False) for row in rows if row.tokens[1:])]
        wanted += range(first, len(tokens))
    return torch.tensor([tokens]), Packing(segments, device), wanted


def _padded(by_prompt: dict[tuple[int, ...], list[Row]], _device: torch.device) -> tuple[Tensor, None, list[int]]:
    """Returns a row for each completion, after its prompt, which any causal model can read."""
    tokens = padded([prompt + row.tokens[:-1] for prompt, rows in by_prompt.items() for row in rows], "right")
    wanted, first = list[int](), 0
    for prompt, rows in by_prompt.items():
        wanted.append(first + len(prompt) - 1)
        for row in rows:
            wanted += range(first + len(prompt), first + len(prompt) + len(row.tokens) - 1)
            first += tokens.shape[1]
    return tokens, None, wanted


def _cut_at_switches(rows: Sequence[Row], rope: RopeSwitches) -> Iterator[Row]:
    """Cuts a row where its rotary frequencies change. The later part has the earlier in its prompt."""
    for row in rows:
        while (kept := rope.limit(len(row.prompt)) - len(row.prompt) + 1) < len(row.tokens):
            yield Row(row.prompt, row.tokens[:kept], [copy[:kept] for copy in row.places])
            row = Row(row.prompt + row.tokens[:kept], row.tokens[kept:], [copy[kept:] for copy in row.places])
        yield row


def _micro_batches(policy: Policy, rows: Sequence[Row], enough: float) -> Iterator[list[Row]]:
    """Batches rows that have the same rotary frequencies, within the limit. One ends once it has `enough` tokens."""

    def limit_of(row: Row) -> int:
        return policy.rope.limit(len(row.prompt))

    for _, alike in groupby(sorted(rows, key=limit_of), limit_of):
        batch, prompts = list[Row](), set[tuple[int, ...]]()
        new_tokens = prompt_tokens = longest = 0
        for row in alike:
            length, prompt_part = len(row.prompt) + len(row.tokens), 0 if row.prompt in prompts else len(row.prompt)
            packed = prompt_tokens + prompt_part + new_tokens + len(row.tokens)
            size = packed if policy.takes_our_attention else (len(batch) + 1) * max(longest, length)
            if batch and (size > policy.limits.tokens or new_tokens >= enough):
                yield batch
                batch, prompts, prompt_part = [], set(), len(row.prompt)
                new_tokens = prompt_tokens = longest = 0
            batch.append(row)
            prompts.add(row.prompt)
            new_tokens, prompt_tokens = new_tokens + len(row.tokens), prompt_tokens + prompt_part
            longest = max(longest, length)
        yield batch

"""The samples that are decoded together, and their prefill and decode steps."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from pulse_kernels.inference import draw
from pulse_swarm.errors import NotFiniteError
from pulse_swarm.model.paged_decoder import PagedDecoder
from pulse_swarm.model.policy import Policy
from pulse_swarm.protocol.sampling import Completion, SamplingJob

# Decode steps between two reads of the tokens. A read waits for the device, and a sample that has stopped keeps its
# place until the next one. A CPU has nothing to wait for.
STEPS_PER_READ = {"cpu": 1, "cuda": 16, "mps": 16}


@dataclass
class Sample:
    """One completion while it is generated."""

    job: SamplingJob
    prompt: tuple[int, ...]
    key: int
    """The key of its noise."""
    tokens: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    is_finished: bool = False
    is_aborted: bool = False
    row: int = 0
    """The decoder's row that holds all but its last token, while it is in a batch."""

    @property
    def length(self) -> int:
        return len(self.prompt) + len(self.tokens)

    def completion(self) -> Completion:
        return Completion(tokens=tuple(self.tokens), logprobs=tuple(self.logprobs))


class RunningBatch:
    """Draws tokens for samples that have the rotary frequencies of `first`. Identical samples share a decoder row."""

    def __init__(self, policy: Policy, first: Sample, raise_if_cancelled: Callable[[], None]) -> None:
        self.samples: list[Sample] = []
        self._policy, self._raise_if_cancelled = policy, raise_if_cancelled
        self._decoder, self._rows = policy.logits_decoder(), 0
        self._length_limit = policy.rope.limit(first.length)

    @property
    def has_prefixes(self) -> bool:
        return isinstance(self._decoder, PagedDecoder) and self._decoder.has_prefixes

    def admits(self, sample: Sample) -> bool:
        is_open = self._decoder.can_add_rows or not self._rows
        return is_open and self._policy.rope.limit(sample.length) == self._length_limit

    def prefill(self, samples: Sequence[Sample]) -> None:
        """Adds samples, and draws a token for each."""
        self.samples += samples
        self._raise_if_cancelled()
        sequences: dict[tuple[int, ...], int] = {}
        rows = [sequences.setdefault((*each.prompt, *each.tokens), len(sequences)) for each in samples]
        drawn = draw(self._decoder.prefill(list(sequences))[:, 0], self._tensor(rows), *self._draw_settings(samples))
        self._record(samples, [self._rows + row for row in rows], [drawn])
        self._rows += len(sequences)

    def decode(self) -> None:
        """Draws one or more tokens for each sample, and then reads them from the device."""
        samples = self.samples
        room = (min(each.job.max_tokens - len(each.tokens), self._length_limit + 1 - each.length) for each in samples)
        steps = min(STEPS_PER_READ[self._policy.device.type], *room)
        # Samples that may part ways before the next read cannot share a row.
        branches: dict[tuple[int, int, int], int] = {}
        names = ((each.row, each.tokens[-1], number * (steps > 1)) for number, each in enumerate(samples))
        rows = [branches.setdefault(name, len(branches)) for name in names]
        parents, tokens, _ = self._tensor(list(branches)).unbind(dim=1)
        self._decoder.reorder(parents)
        self._rows = len(branches)

        places, (temperatures, keys, positions) = self._tensor(rows), self._draw_settings(samples)
        drawn: list[tuple[Tensor, Tensor]] = []
        for step in range(steps):
            self._raise_if_cancelled()
            drawn.append(
                draw(self._decoder.decode(tokens[:, None])[:, 0], places, temperatures, keys, positions + step)
            )
            tokens = drawn[-1][0]
        self._record(samples, rows, drawn)

    def retire(self) -> list[Sample]:
        """Drops the samples that have finished or outgrown the batch's rotary frequencies, and returns the latter."""
        unfinished = [each for each in self.samples if not each.is_finished]
        if isinstance(self._decoder, PagedDecoder):
            ended = (
                each for each in self.samples if each.is_finished and each.job.is_continued and not each.is_aborted
            )
            kept = [(each.row, (*each.prompt, *each.tokens[:-1])) for each in ended]
            self._decoder.keep_prefixes(kept, self._policy.limits.samples)
        self.samples = [each for each in unfinished if each.length <= self._length_limit]
        return [each for each in unfinished if each.length > self._length_limit]

    def _draw_settings(self, samples: Sequence[Sample]) -> tuple[Tensor, Tensor, Tensor]:
        temperatures = self._tensor([each.job.temperature for each in samples]).float()
        return (
            temperatures,
            self._tensor([each.key for each in samples]),
            self._tensor([len(s.tokens) for s in samples]),
        )

    def _record(self, samples: Sequence[Sample], rows: Sequence[int], drawn: Sequence[tuple[Tensor, Tensor]]) -> None:
        """Appends each step's tokens and log-probs to the samples, up to where each one ends."""
        tokens, logprobs = (torch.stack(column, dim=1).tolist() for column in zip(*drawn, strict=True))
        for sample, row, own_tokens, own_logprobs in zip(samples, rows, tokens, logprobs, strict=True):
            sample.row = row
            for token, logprob in zip(own_tokens, own_logprobs, strict=True):
                if not math.isfinite(logprob):
                    raise NotFiniteError
                sample.tokens.append(token)
                sample.logprobs.append(logprob)
                if token in self._policy.stop_tokens or len(sample.tokens) == sample.job.max_tokens:
                    sample.is_finished = True
                    break

    def _tensor(self, values: Sequence[object]) -> Tensor:
        return torch.tensor(values, device=self._policy.device)

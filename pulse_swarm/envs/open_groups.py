"""Groups while they are sampled, a turn at a time."""

from collections.abc import Sequence
from typing import NamedTuple

from pulse_swarm.protocol.sampling import Completion, SamplingJob


class Source(NamedTuple):
    """Who has sampled a turn, and with which commit's weights."""

    sampler: str = ""
    commit: str = ""


class OpenGroup:
    """A group that one job completes. It is done when it has no `jobs` and does not need its environment."""

    def __init__(self, job: SamplingJob) -> None:
        self.job = job
        self.sources: list[Source] = []
        self._completions: Sequence[Completion] = ()

    @property
    def jobs(self) -> list[SamplingJob]:
        """What is to be sampled next."""
        return [] if self._completions else [self.job]

    @property
    def needs_environment(self) -> bool:
        """Whether `Environment.advance` must come before the next jobs."""
        return False

    @property
    def completions(self) -> Sequence[Completion]:
        return self._completions

    def add(self, completions: Sequence[Completion], source: Source) -> None:
        """Takes the completions of the first of its `jobs`, or of more of them."""
        self._completions, self.sources = completions, [source]

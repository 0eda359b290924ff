"""Training groups as text, for the organiser and admitted peers to read. No signed message carries one."""

from collections.abc import Iterable, Sequence
from itertools import islice
from math import inf
from typing import Annotated

from pydantic import Field

from pulse_swarm.protocol.identity import PeerId
from pulse_swarm.schema import Count, Figure, Frozen, Label, Many

MAX_COMPLETIONS, MAX_FUNCTIONS = 64, 32
MAX_PROMPT_CHARACTERS, MAX_ANSWER_CHARACTERS = 4000, 1000
MAX_GROUP_CHARACTERS = 32_000  # of all its completions
MAX_GROUPS_READ = 32
MAX_TURNS = 256  # of all its episodes
MAX_ROLE = 60


class TurnRecord(Frozen):
    """What the model, a tool or the environment wrote in an episode."""

    role: Label
    text: Annotated[str, Field(max_length=MAX_GROUP_CHARACTERS)]


class CompletionRecord(Frozen):
    """A completion's text, its total reward, and what each reward function gave. None is no reward."""

    text: Annotated[str, Field(max_length=MAX_GROUP_CHARACTERS)]
    tokens: Count
    reward: Figure | None
    rewards: Annotated[Many[Figure | None], Field(max_length=MAX_FUNCTIONS)]
    turns: Annotated[Many[TurnRecord], Field(max_length=MAX_TURNS)] = ()
    """An episode's. Its `text` is then empty."""


class GroupRecord(Frozen):
    """One prompt's group that a trainer has trained on."""

    round: Count
    trainer: PeerId
    trainer_name: Label
    sampler: PeerId
    sampler_name: Label
    prompt: Annotated[str, Field(max_length=MAX_PROMPT_CHARACTERS)]
    answer: Annotated[str, Field(max_length=MAX_ANSWER_CHARACTERS)] | None
    functions: Annotated[Many[Label], Field(max_length=MAX_FUNCTIONS)]
    completions: Annotated[Many[CompletionRecord], Field(max_length=MAX_COMPLETIONS)]
    size: Count
    """How many completions the group had."""


class GroupFilter(Frozen):
    """Picks the `last` groups that are of a round, and have a completion whose reward is within the limits."""

    round: Count | None = None
    min_reward: float | None = None
    max_reward: float | None = None
    last: Annotated[int, Field(ge=1, le=MAX_GROUPS_READ)] = 1

    def matches(self, group: GroupRecord) -> bool:
        if self.round not in (None, group.round):
            return False
        low, high = (
            -inf if self.min_reward is None else self.min_reward,
            inf if self.max_reward is None else self.max_reward,
        )
        rewards = (each.reward for each in group.completions if each.reward is not None)
        return (low, high) == (-inf, inf) or any(low <= reward <= high for reward in rewards)

    def pick(self, newest_first: Iterable[GroupRecord]) -> tuple[GroupRecord, ...]:
        return tuple(islice(filter(self.matches, newest_first), self.last))


def turn_records(turns: Sequence[tuple[str, str]], episodes: int) -> tuple[TurnRecord, ...]:
    """Returns an episode within its share of a group's limits. If it has too many turns, the middle ones go."""
    if len(turns) > (most := MAX_TURNS // episodes):
        first, last = most // 2, most - most // 2 - 1
        turns = [*turns[:first], (f"{len(turns) - first - last:,} more turns", "..."), *turns[-last:]]
    room, lengths = MAX_GROUP_CHARACTERS // episodes, sorted(len(text) for _, text in turns)
    longest = max(((room - sum(lengths[:short])) // (len(turns) - short) for short in range(len(turns))), default=0)
    return tuple(TurnRecord(role=_plain(role)[:MAX_ROLE], text=shortened(text, longest)) for role, text in turns)


def _plain(text: str) -> str:
    return text.encode(errors="replace").decode()


def shortened(text: str, most: int) -> str:
    """Cuts the middle out of a text that is too long. The end stays, since that is where the answer is."""
    if len(text) <= most:
        return text
    half = (most - len(mark := f" [... of {len(text):,} characters ...] ")) // 2
    return f"{text[:half]}{mark}{text[-half:]}"

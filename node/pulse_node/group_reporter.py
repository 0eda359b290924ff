"""Putting some of a trainer's groups into words, so that people can see what the model is rewarded for."""

from dataclasses import dataclass
from math import inf

from pulse_node.rollout_pool import Rollout
from pulse_swarm.condition import now
from pulse_swarm.envs.datasets.cells import as_text
from pulse_swarm.envs.environment import Environment
from pulse_swarm.envs.groups import generated_tokens
from pulse_swarm.protocol.group_records import (
    MAX_ANSWER_CHARACTERS,
    MAX_COMPLETIONS,
    MAX_FUNCTIONS,
    MAX_GROUP_CHARACTERS,
    MAX_PROMPT_CHARACTERS,
    CompletionRecord,
    GroupRecord,
    shortened,
    turn_records,
)
from pulse_swarm.schema import MAX_FIGURE, MAX_LABEL
from pulse_swarm.swarm.member import Spawn
from pulse_swarm.swarm.membership import Membership
from pulse_swarm.swarm.samples import SampleSharing

PAUSE_SECONDS = 10.0


@dataclass(eq=False)
class GroupReporter:
    """Shares a step's first group, whatever its rewards: one in each round, and then one after each pause."""

    sharing: SampleSharing
    membership: Membership
    spawn: Spawn
    _round = 0
    _reported_at = -inf

    def note(self, round_number: int, rollout: Rollout, environment: Environment) -> None:
        if round_number != self._round or now() - self._reported_at >= PAUSE_SECONDS:
            self._round, self._reported_at = round_number, now()
            self.spawn(self.sharing.share(self._record(rollout, environment)))

    def _record(self, rollout: Rollout, environment: Environment) -> GroupRecord:
        row, group, own, me = rollout.row, rollout.group, self.membership.own, self.membership.me
        assert group is not None
        shown, answer = group.completions[:MAX_COMPLETIONS], row.columns.get("answer")
        turns = [turn_records(environment.turns(row, each), len(shown)) for each in shown]
        completions = (
            CompletionRecord(
                text=""
                if turns[number]
                else shortened(environment.reply(row, each), MAX_GROUP_CHARACTERS // len(shown)),
                turns=turns[number],
                tokens=generated_tokens(each),
                reward=_figure(group.rewards[number]),
                rewards=tuple(_figure(part[number]) for part in group.parts.values())[:MAX_FUNCTIONS],
            )
            for number, each in enumerate(shown)
        )
        return GroupRecord(
            round=self._round,
            trainer=me,
            trainer_name=own.name,
            sampler=rollout.sampler,
            sampler_name=own.name if rollout.sampler == me else self.membership.names([rollout.sampler]),
            prompt=shortened(row.question, MAX_PROMPT_CHARACTERS),
            answer=None if answer is None else shortened(as_text(answer), MAX_ANSWER_CHARACTERS),
            functions=tuple(name[-MAX_LABEL:] for name in group.parts)[:MAX_FUNCTIONS],
            completions=tuple(completions),
            size=len(group.completions),
        )


def _figure(reward: float) -> float | None:
    return reward if abs(reward) < MAX_FIGURE else None  # which NaN is not

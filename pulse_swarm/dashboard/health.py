"""The run's health in one sentence: the first thing that is wrong, or else what its rounds spend their time on."""

from collections import Counter
from collections.abc import Sequence
from statistics import fmean
from typing import Literal, NamedTuple

from pulse_swarm.dashboard.scene import TYPICAL_ROUNDS, Scene
from pulse_swarm.protocol.link import Phases
from pulse_swarm.protocol.reports import WITHOUT_SIGNAL
from pulse_swarm.wording import counted

BOTTLENECK_SHARE = 1 / 3  # of a round's time
OVERDUE_ROUNDS = 3
FAR_BEHIND_ROUNDS = 3
HARDLY_ANY_SIGNAL = 0.95  # the share of groups without any
MOSTLY_FAILING = 0.5  # the share of completions
MAX_NAMES = 3


class Health(NamedTuple):
    level: Literal["good", "note", "warning", "bad"]
    text: str


def health_of(scene: Scene) -> Health:
    return (
        _disagreement(scene)
        or _failing_rewards(scene)
        or _standstill(scene)
        or _lack_of_signal(scene)
        or _bottleneck(scene)
    )


def _disagreement(scene: Scene) -> Health | None:
    if others := [peer for peer, seen in scene.peers.items() if seen.online and scene.agrees(seen.status) is False]:
        verb = "holds" if len(others) == 1 else "hold"
        return Health("bad", f"{_names(scene, others)} {verb} other weights than the chain's: is the network split?")
    return None


def _failing_rewards(scene: Scene) -> Health | None:
    """A trainer that has left over its failures counts for as long as no other is online."""
    trainers = scene.online("trainer") or {p: seen for p, seen in scene.peers.items() if seen.status.role == "trainer"}
    shares = {peer: seen.status.reward_failures for peer, seen in trainers.items() if seen.status.reward_failures}
    if not shares or scene.ending or scene.chronicle.chain.orders.state == "paused":
        return None
    worst, gone = max(shares.values()), "" if scene.online("trainer") else ", and no trainer is left"
    return Health(
        "bad" if worst >= MOSTLY_FAILING or gone else "warning",
        f"The reward functions keep failing: on {worst:.0%} of the latest completions of "
        f"{_names(scene, sorted(shares))}{gone}. A trainer's terminal names the rows and the cause.",
    )


def _standstill(scene: Scene) -> Health | None:
    chronicle, trainers = scene.chronicle, scene.online("trainer")
    head, rules = chronicle.head.round, chronicle.manifest.settings.swarm
    rounds = [seen.status.head.round for seen in trainers.values() if seen.status.head]
    waiting = sum(applicant.role == "trainer" for applicant in scene.applicants)
    remedy = f"admit {'one of those' if waiting > 1 else 'the one'} waiting" if waiting else "start one"
    if scene.ending:
        return Health("good", f"The run ended at round {head:,}: {scene.ending}.")
    if chronicle.chain.orders.state == "paused":
        return Health("note", "The organiser has paused the run.")
    if not trainers:
        return Health("bad" if head else "note", f"No trainer is online, so nothing is being learned: {remedy}.")
    if max(rounds, default=0) >= head + FAR_BEHIND_ROUNDS:
        return Health("note", f"This node is catching up: the trainers are at round {max(rounds):,}.")
    if not head and len(trainers) < rules.min_trainers:
        return Health("note", f"The first round needs {rules.min_trainers} trainers and has {len(trainers)}: {remedy}.")
    if not rounds:
        return Health("note", "The trainers are still fetching or loading the model.")
    if scene.round_seconds and scene.head_seconds > OVERDUE_ROUNDS * scene.round_seconds + rules.grace_seconds:
        whom = _names(scene, scene.under_way[1]) or "its commit"
        return Health("warning", f"Round {head + 1:,} is overdue: it is waiting for {whom}.")
    return None


def _lack_of_signal(scene: Scene) -> Health | None:
    shares = [link.figures.metrics.get(WITHOUT_SIGNAL, 0.0) for link in scene.chronicle.latest(TYPICAL_ROUNDS)]
    if shares and fmean(shares) >= HARDLY_ANY_SIGNAL:
        text = (
            "Nearly every prompt's samples get equal rewards, which teaches nothing: the task is solved, or too hard."
        )
        return Health("warning", text)
    return None


def _bottleneck(scene: Scene) -> Health:
    timed = [link.figures.phases for link in scene.chronicle.latest(TYPICAL_ROUNDS) if link.figures.phases]
    if not (whole := sum(map(sum, timed))):
        return Health("good", f"Round {scene.chronicle.head.round + 1:,} is under way.")
    shares = Phases(*(sum(seconds) / whole for seconds in zip(*timed, strict=True)))
    worst = max(shares.sampling, shares.exchanging, shares.waiting + shares.scoring)
    share = f"{worst:.0%} of each round"
    if worst < BOTTLENECK_SHARE or worst < shares.training:
        return Health(
            "good", f"Healthy: training takes {shares.training:.0%} of each round, so more trainers would help most."
        )
    if worst == shares.sampling:
        doing = "waiting for samples" if scene.online("rollout") else "sampling for themselves"
        return Health("warning", f"Trainers are {doing} for {share}: add rollout nodes.")
    if worst == shares.exchanging:
        return Health("warning", f"Exchanging updates takes {share}: faster links or more inner_steps would help.")
    if 2 * shares.scoring >= shares.waiting / max(1, len(scene.online("trainer")) - 1):
        return Health("warning", f"Scoring held-out prompts holds the trainers up for {share}: raise eval_every.")
    if slowest := _slowest(scene):
        return Health(
            "warning", f"Trainers are waiting for {scene.name_of(slowest)}, the slowest of them, for {share}."
        )
    return Health("warning", f"Packing and storing updates takes {share}: more inner_steps would help.")


def _slowest(scene: Scene) -> str | None:
    """Of several trainers, the one that has most often been."""
    votes = Counter(
        max(link.contributions, key=lambda contribution: contribution.body.pace_seconds).author
        for link in scene.chronicle.latest(TYPICAL_ROUNDS)
        if len(link.contributors) > 1
    )
    return max(votes, key=votes.__getitem__, default=None)


def _names(scene: Scene, peers: Sequence[str]) -> str:
    more = f" and {counted(len(peers) - MAX_NAMES, 'other')}" if len(peers) > MAX_NAMES else ""
    return ", ".join(map(scene.name_of, peers[:MAX_NAMES])) + more

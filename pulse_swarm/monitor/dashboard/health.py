"""The run's health: a sentence for each thing that is wrong, the worst first, or else what its rounds spend time on."""

from collections import Counter
from collections.abc import Sequence
from statistics import fmean

from pulse_swarm.monitor.dashboard.chronicle import TYPICAL_ROUNDS
from pulse_swarm.monitor.dashboard.integrity import integrity_findings
from pulse_swarm.monitor.dashboard.progress import progress_of
from pulse_swarm.monitor.dashboard.scene import Health, Scene
from pulse_swarm.protocol.header import CommitHeader, Phases
from pulse_swarm.protocol.reports import WITHOUT_SIGNAL, reward_metric

BOTTLENECK_SHARE = 1 / 3  # of a round's time
HARDLY_ANY_SIGNAL = 0.95  # the share of groups without any
SOLVED_REWARD, HOPELESS_REWARD = 0.9, 0.1  # of functions that give 0 to 1
MOSTLY_FAILING = 0.5  # the share of completions
DEPARTURE_SECONDS = 300.0  # a peer that has gone is named for this long, or for TYPICAL_ROUNDS if they take longer

_WORST_FIRST = ("bad", "warning", "note", "good")


def findings(scene: Scene) -> list[Health]:
    """Returns at least one sentence. The first has the worst level, and none is left out because of another."""
    progress, found = progress_of(scene), integrity_findings(scene)
    if progress == "finished":
        found.append(Health("good", f"The run ended at round {scene.chronicle.head.round:,}: {scene.ending}."))
    elif progress == "paused":
        doing = "has paused" if scene.chronicle.chain.orders.state == "paused" else "is stopping"
        found += [Health("note", f"The organiser {doing} the run."), *_departures(scene)]
    else:
        signal = _lack_of_signal(scene)
        found += [_failing_rewards(scene), _standstill(scene), *_departures(scene), signal]
        is_well = not signal and all(health.level == "note" for health in found if health)
        if progress == "training" and ((usage := _bottleneck(scene)).level != "good" or is_well):
            found.append(usage)
    return sorted(filter(None, found), key=lambda health: _WORST_FIRST.index(health.level))


def _failing_rewards(scene: Scene) -> Health | None:
    """A trainer that has left over its failures counts for as long as no other is online."""
    trainers = scene.online("trainer") or {p: seen for p, seen in scene.peers.items() if seen.status.role == "trainer"}
    shares = {peer: seen.status.reward_failures for peer, seen in trainers.items() if seen.status.reward_failures}
    if not shares:
        return None
    worst, gone = max(shares.values()), "" if scene.online("trainer") else ", and no trainer is left"
    return Health(
        "bad" if worst >= MOSTLY_FAILING or gone else "warning",
        f"The reward functions keep failing: on {worst:.0%} of the latest completions of "
        f"{scene.names(sorted(shares))}{gone}. A trainer's terminal names the rows and the cause.",
    )


def _standstill(scene: Scene) -> Health | None:
    """Says why a run that is neither paused nor over makes no rounds."""
    chronicle, trainers, progress = scene.chronicle, scene.online("trainer"), progress_of(scene)
    head, rules = chronicle.head.round, chronicle.manifest.settings.swarm
    if progress == "training":
        return None
    if progress == "overdue":
        whom = scene.names(scene.under_way.awaited or scene.under_way.exchanging) or "its commit"
        return Health("warning", f"Round {head + 1:,} is overdue: it is waiting for {whom}.")
    waiting = sum(applicant.role == "trainer" for applicant in scene.applicants)
    remedy = f"admit {'one of those' if waiting > 1 else 'the one'} waiting" if waiting else "start one"
    if not trainers:
        gone = [peer for peer in _absent(scene) if scene.peers[peer].status.role == "trainer"]
        since = f" since {scene.names(gone)} left" if gone else ""
        return Health("bad" if head else "note", f"No trainer is online{since}, so nothing is being learned: {remedy}.")
    if ahead := [at.round for p, seen in trainers.items() if scene.sync[p] == "ahead" and (at := seen.status.head)]:
        return Health("note", f"This node is catching up: the trainers are at round {max(ahead):,}.")
    if not head and len(trainers) < rules.min_trainers:
        return Health("note", f"The first round needs {rules.min_trainers} trainers and has {len(trainers)}: {remedy}.")
    if all(scene.sync[peer] in ("loading", "in_sync") for peer in trainers):
        return Health("note", "The trainers are still fetching or loading the model.")
    return Health("note", f"No trainer has caught up with round {head:,} yet.")


def _absent(scene: Scene) -> dict[str, float]:
    """Returns the seconds since each peer that is known to have gone was heard, the latest first."""
    gone = [(seen.age_seconds, peer) for peer, seen in scene.peers.items() if not seen.online and not seen.has_finished]
    return {peer: age for age, peer in sorted((age, peer) for age, peer in gone if age is not None)}


def _departures(scene: Scene) -> list[Health]:
    """Names those who have lately gone. Only a trainer or bootstrap that did so without a goodbye is a warning."""
    recent = max(DEPARTURE_SECONDS, TYPICAL_ROUNDS * (scene.chronicle.round_seconds or 0.0))
    is_said = not scene.online("trainer") and progress_of(scene) == "waiting"  # of the trainers, by `_standstill`
    gone = {
        peer: status
        for peer, age in _absent(scene).items()
        for status in [scene.peers[peer].status]
        if age < recent and peer not in scene.chronicle.chain.orders.banned
        if not (is_said and status.role == "trainer")
    }
    found = []
    if silent := [peer for peer, status in gone.items() if not status.leaving]:
        silent.sort(key=lambda peer: gone[peer].role == "rollout")
        text = f"{scene.names(silent)} no longer {'answers' if len(silent) == 1 else 'answer'}."
        found.append(Health("note" if gone[silent[0]].role == "rollout" else "warning", text))
    if left := [peer for peer, status in gone.items() if status.leaving]:
        found.append(Health("note", f"{scene.names(left)} {'has' if len(left) == 1 else 'have'} left."))
    return found


def _lack_of_signal(scene: Scene) -> Health | None:
    """Tells a solved task from one that is too hard, when nearly all groups have equal rewards.

    A reward function declares no best value. It is taken to be 1, unless the rewards are outside 0 to 1.
    """
    chronicle = scene.chronicle
    first, latest = chronicle.headers[1:2], chronicle.latest(TYPICAL_ROUNDS)
    if not latest or fmean(header.figures.metrics.get(WITHOUT_SIGNAL, 0.0) for header in latest) < HARDLY_ANY_SIGNAL:
        return None
    before, reward = first[0].figures.reward, fmean(header.figures.reward for header in latest)
    means, stuck = (
        _function_means(scene, latest),
        "Nearly every prompt's samples get equal rewards, which teaches nothing",
    )
    if not all(0 <= round(mean, 6) <= 1 for mean in (*means, *_function_means(scene, first))):
        if round(reward - before, 2) > 0:
            text = f"The reward has risen from {before:.2f} to {reward:.2f} and no longer varies within a prompt"
            return Health("note", f"{text}: the task is solved, unless a higher reward is possible.")
    elif min(means) >= SOLVED_REWARD:
        return Health("note", f"The task looks solved, at a reward of {reward:.2f}: more rounds will teach little.")
    elif max(means) <= HOPELESS_REWARD and max(_function_means(scene, first)) <= HOPELESS_REWARD:
        remedy = "Try easier prompts, a stronger model, or a reward that gives partial credit."
        return Health("warning", f"{stuck}: at a reward of {reward:.2f}, the task looks too hard. {remedy}")
    return Health("warning", f"{stuck}: the reward is stuck at {reward:.2f}, and began at {before:.2f}.")


def _function_means(scene: Scene, headers: Sequence[CommitHeader]) -> list[float]:
    """Returns the mean of each reward function that counts towards the reward, or else that of their total."""
    functions = scene.chronicle.functions
    weights = scene.chronicle.manifest.settings.task.reward_weights or [1.0] * len(functions)
    metrics = [reward_metric(name) for name, weight in zip(functions, weights, strict=True) if weight > 0]
    values = [
        [header.figures.metrics[name] for header in headers if name in header.figures.metrics] for name in metrics
    ]
    return [fmean(some) for some in values if some] or [fmean(header.figures.reward for header in headers)]


def _bottleneck(scene: Scene) -> Health:
    timed = [header.figures.phases for header in scene.chronicle.latest(TYPICAL_ROUNDS) if header.figures.phases]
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
        max(header.contributions, key=lambda contribution: contribution.body.pace_seconds).author
        for header in scene.chronicle.latest(TYPICAL_ROUNDS)
        if len(header.contributors) > 1
    )
    return max(votes, key=votes.__getitem__, default=None)

"""The run's health: a sentence for each thing that is wrong, the worst first, or else what its rounds spend time on."""

from collections import Counter
from collections.abc import Sequence
from statistics import fmean
from typing import Literal, NamedTuple, get_args

from pulse_swarm.monitor.dashboard.timeseries import TYPICAL_ROUNDS
from pulse_swarm.monitor.dashboard.view import SwarmView
from pulse_swarm.monitor.format import counted
from pulse_swarm.protocol.header import CommitHeader, Phases
from pulse_swarm.protocol.reports import WITHOUT_SIGNAL, reward_metric

BOTTLENECK_SHARE = 1 / 3  # of a round's time
HARDLY_ANY_SIGNAL = 0.95  # the share of groups without any
SOLVED_REWARD, HOPELESS_REWARD = 0.9, 0.1  # of functions that give 0 to 1
MOSTLY_FAILING = 0.5  # the share of completions
DEPARTURE_SECONDS = 300.0  # a peer that has gone is named for this long, or for TYPICAL_ROUNDS if they take longer
SKIPPED_STEPS = 2  # in a row, since one may be a stray overflow

Level = Literal["bad", "warning", "note", "good"]


class Health(NamedTuple):
    """One sentence of the health banner."""

    level: Level
    text: str


def findings(view: SwarmView) -> list[Health]:
    """Returns the health sentences, the worst first. There is at least one, and none hides another."""
    found = [_restoring(view), _dispute(view) or _disagreement(view), _unconfirmed(view), _skipping(view)]
    if view.progress == "finished":
        found.append(Health("good", f"The run ended at round {view.series.head.round:,}: {view.end_reason}."))
    elif view.progress == "paused":
        doing = "has paused" if view.series.chain.orders.state == "paused" else "is stopping"
        found += [Health("note", f"The organiser {doing} the run."), *_departures(view)]
    else:
        signal, is_training = _lack_of_signal(view), view.progress == "training"
        found += [_failing_rewards(view), None if is_training else _standstill(view), *_departures(view), signal]
        is_well = not signal and all(health.level == "note" for health in found if health)
        if is_training and ((usage := _bottleneck(view)).level != "good" or is_well):
            found.append(usage)
    return sorted(filter(None, found), key=lambda health: get_args(Level).index(health.level))


def _failing_rewards(view: SwarmView) -> Health | None:
    """Reports reward functions that keep failing. A trainer that left over it counts while no other is online."""
    trainers = view.online("trainer") or {p: seen for p, seen in view.peers.items() if seen.status.role == "trainer"}
    shares = {peer: seen.status.reward_failures for peer, seen in trainers.items() if seen.status.reward_failures}
    if not shares:
        return None
    worst, gone = max(shares.values()), "" if view.online("trainer") else ", and no trainer is left"
    return Health(
        "bad" if worst >= MOSTLY_FAILING or gone else "warning",
        f"The reward functions keep failing: on {worst:.0%} of the latest completions of "
        f"{view.names(sorted(shares))}{gone}. A trainer's terminal names the rows and the cause.",
    )


def _standstill(view: SwarmView) -> Health:
    """Says why a run that is neither paused nor over makes no rounds."""
    head, rules, trainers = view.series.head.round, view.series.settings.swarm, view.online("trainer")
    if view.progress == "overdue":
        whom = view.names(view.next_round.awaited or view.next_round.exchanging) or "its commit"
        return Health("warning", f"Round {head + 1:,} is overdue: it is waiting for {whom}.")
    waiting = sum(applicant.role == "trainer" for applicant in view.applicants)
    remedy = f"admit {'one of those' if waiting > 1 else 'the one'} waiting" if waiting else "start one"
    if not trainers:
        gone = [peer for peer in _absent(view) if view.peers[peer].status.role == "trainer"]
        since = f" since {view.names(gone)} left" if gone else ""
        return Health("bad" if head else "note", f"No trainer is online{since}, so nothing is being learned: {remedy}.")
    if ahead := [at.round for p, seen in trainers.items() if view.sync[p] == "ahead" and (at := seen.status.head)]:
        return Health("note", f"This node is catching up: the trainers are at round {max(ahead):,}.")
    if not head and len(trainers) < rules.min_trainers:
        return Health("note", f"The first round needs {rules.min_trainers} trainers and has {len(trainers)}: {remedy}.")
    if all(view.sync[peer] in ("loading", "in_sync") for peer in trainers):
        return Health("note", "The trainers are still fetching or loading the model.")
    return Health("note", f"No trainer has caught up with round {head:,} yet.")


def _absent(view: SwarmView) -> dict[str, float]:
    """Returns the seconds since the last heartbeat of each peer that has left, the latest first."""
    gone = [(seen.age_seconds, peer) for peer, seen in view.peers.items() if not seen.online and not seen.has_finished]
    return {peer: age for age, peer in sorted((age, peer) for age, peer in gone if age is not None)}


def _departures(view: SwarmView) -> list[Health]:
    """Names the peers that left recently. Only a trainer or bootstrap that just fell silent is a warning."""
    recent = max(DEPARTURE_SECONDS, TYPICAL_ROUNDS * (view.series.round_seconds or 0.0))
    is_said = not view.online("trainer") and view.progress == "waiting"  # of the trainers, by `_standstill`
    gone = {
        peer: status
        for peer, age in _absent(view).items()
        for status in [view.peers[peer].status]
        if age < recent and peer not in view.series.chain.orders.banned
        if not (is_said and status.role == "trainer")
    }
    found = []
    if silent := [peer for peer, status in gone.items() if not status.leaving]:
        silent.sort(key=lambda peer: gone[peer].role == "rollout")
        text = f"{view.names(silent)} no longer {'answers' if len(silent) == 1 else 'answer'}."
        found.append(Health("note" if gone[silent[0]].role == "rollout" else "warning", text))
    if left := [peer for peer, status in gone.items() if status.leaving]:
        found.append(Health("note", f"{view.names(left)} {'has' if len(left) == 1 else 'have'} left."))
    return found


def _lack_of_signal(view: SwarmView) -> Health | None:
    """Tells a solved task from one that is too hard, when nearly all groups have equal rewards.

    A reward function declares no best value. It is taken to be 1, unless the rewards are outside 0 to 1.
    """
    series = view.series
    restarts = (header for header in series.amended if header.scoring == series.head.scoring > 0)
    first = [*restarts, *series.headers[1:2]][:1]
    latest = [header for header in series.latest(TYPICAL_ROUNDS) if header.scoring == series.head.scoring]
    if not latest or fmean(header.stats.metrics.get(WITHOUT_SIGNAL, 0.0) for header in latest) < HARDLY_ANY_SIGNAL:
        return None
    before, reward = first[0].stats.reward, fmean(header.stats.reward for header in latest)
    means, first_means = _function_means(view, latest), _function_means(view, first)
    stuck = "Nearly every prompt's samples get equal rewards, which teaches nothing"
    if not all(0 <= round(mean, 6) <= 1 for mean in means + first_means):
        if round(reward - before, 2) > 0:
            text = f"The reward has risen from {before:.2f} to {reward:.2f} and no longer varies within a prompt"
            return Health("note", f"{text}: the task is solved, unless a higher reward is possible.")
    elif min(means) >= SOLVED_REWARD:
        return Health("note", f"The task looks solved, at a reward of {reward:.2f}: more rounds will teach little.")
    elif max(means + first_means) <= HOPELESS_REWARD:
        remedy = "Try easier prompts, a stronger model, or a reward that gives partial credit."
        return Health("warning", f"{stuck}: at a reward of {reward:.2f}, the task looks too hard. {remedy}")
    return Health("warning", f"{stuck}: the reward is stuck at {reward:.2f}, and began at {before:.2f}.")


def _function_means(view: SwarmView, headers: Sequence[CommitHeader]) -> list[float]:
    """Returns the mean of each reward function that counts towards the reward, or else that of their total."""
    functions = view.series.functions
    weights = view.series.settings.task.reward_weights or [1.0] * len(functions)
    metrics = [reward_metric(name) for name, weight in zip(functions, weights, strict=True) if weight > 0]
    rounds = [header.stats.metrics for header in headers]
    values = [[each[name] for each in rounds if name in each] for name in metrics]
    return [fmean(some) for some in values if some] or [fmean(header.stats.reward for header in headers)]


def _bottleneck(view: SwarmView) -> Health:
    """Names the phase that took most of the latest rounds' time, and its remedy."""
    timed = [header.stats.phases for header in view.series.latest(TYPICAL_ROUNDS)]
    if not (whole := sum(map(sum, timed))):
        return Health("good", f"Round {view.series.head.round + 1:,} is under way.")
    shares = Phases(*(sum(seconds) / whole for seconds in zip(*timed, strict=True)))
    worst = max(shares.sampling, shares.exchanging, shares.waiting + shares.scoring)
    share = f"{worst:.0%} of each round"
    training = shares.training + shares.overlapped
    if worst < BOTTLENECK_SHARE or worst < training:
        hidden = f" ({shares.overlapped:.0%} during the exchange)" if shares.overlapped >= 0.005 else ""
        usage = f"training takes {training:.0%} of each round{hidden}"
        return Health("good", f"Healthy: {usage}, so more trainers would help most.")
    if worst == shares.sampling:
        doing = "waiting for samples" if view.online("rollout") else "sampling for themselves"
        return Health("warning", f"Trainers are {doing} for {share}: add rollout nodes.")
    if worst == shares.exchanging:
        return Health(
            "warning", f"Exchanging updates idles trainers for {share}: faster links or more inner_steps would help."
        )
    if 2 * shares.scoring >= shares.waiting / max(1, len(view.online("trainer")) - 1):
        return Health("warning", f"Scoring held-out prompts holds the trainers up for {share}: raise eval_every.")
    if slowest := _slowest(view):
        return Health("warning", f"Trainers are waiting for {view.name_of(slowest)}, the slowest of them, for {share}.")
    return Health("warning", f"Packing and storing updates takes {share}: more inner_steps would help.")


def _slowest(view: SwarmView) -> str | None:
    """Returns the trainer that was most often the slowest in the latest rounds that had several."""
    votes = Counter(
        max(header.contributions, key=lambda contribution: contribution.body.pace_seconds).author
        for header in view.series.latest(TYPICAL_ROUNDS)
        if len(header.contributors) > 1
    )
    return max(votes, key=votes.__getitem__, default=None)


def _restoring(view: SwarmView) -> Health | None:
    text = (
        "This bootstrap was restored or damaged, and waits for the run's trainers. It admits nobody and gives no "
        "order until then. If they are gone for good, run pulse-swarm recover."
    )
    return Health("bad", text) if view.is_restored else None


def _dispute(view: SwarmView) -> Health | None:
    """Names both sides if trainers refuse a round of this history, since the serving node may be the one that errs."""
    chain, head = view.series.chain, view.series.head
    refusals = {
        peer: chain[refused]
        for peer, seen in view.online("trainer").items()
        if (refused := seen.status.refused) and chain.leads_to(refused, head)
    }
    if not refusals or (commit := (header := min(refusals.values(), key=lambda header: header.round)).commit) is None:
        return None
    return Health(
        "bad",
        f"{view.names(sorted(refusals))} found round {header.round:,} wrong, which {view.name_of(commit.author)} "
        "committed. One side computes wrongly: ban it, and roll back if the round is wrong and final.",
    )


def _disagreement(view: SwarmView) -> Health | None:
    if others := [peer for peer, sync in view.sync.items() if sync == "differs" and view.peers[peer].online]:
        verb = "holds" if len(others) == 1 else "hold"
        return Health("bad", f"{view.names(others)} {verb} other weights than the chain's: is the network split?")
    return None


def _unconfirmed(view: SwarmView) -> Health | None:
    """Warns once the oldest round that is not final is older than `grace_seconds`."""
    series, final, grace = view.series, view.final_round, view.series.settings.swarm.grace_seconds
    if final is None or final == series.head.round or not series.is_outdated(final, view.head_seconds, grace):
        return None
    finality = series.chain.finality
    organiser = view.peers.get(finality.body.bootstrap if finality else "")
    if not organiser or not organiser.online:
        cause = "the organiser's bootstrap is out of reach"
    else:
        cause = "the run is paused" if series.chain.has_halted else "too few trainers have confirmed"
    rounds = counted(series.head.round - final, "round")
    return Health("warning", f"Round {final:,} is the last that is final, as {cause}. {rounds} since may be undone.")


def _skipping(view: SwarmView) -> Health | None:
    trainers = [peer for peer, seen in view.online("trainer").items() if seen.status.skipped_steps >= SKIPPED_STEPS]
    text = f"The steps of {view.names(sorted(trainers))} are being skipped: their gradients are not finite."
    return Health("bad", text) if trainers else None

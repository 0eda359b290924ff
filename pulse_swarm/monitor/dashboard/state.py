"""The JSON of /api/v1/state and `pulse-swarm status`. See docs/dashboard.md."""

from collections import Counter
from collections.abc import Mapping
from heapq import nlargest
from typing import get_args

from pulse_swarm.monitor.dashboard.health import findings
from pulse_swarm.monitor.dashboard.timeseries import Json, Timeseries
from pulse_swarm.monitor.dashboard.view import PeerView, SwarmView, Sync, name_sort_key, without_addresses
from pulse_swarm.protocol.header import CommitHeader
from pulse_swarm.protocol.messages import Evaluation, Role, Status
from pulse_swarm.protocol.peer_table import MAX_PEERS
from pulse_swarm.protocol.reports import Vitals, reward_metric

ROLE_RANK = {"trainer": 0, "rollout": 1, "bootstrap": 2}


def swarm_state(view: SwarmView, last: int | None = None) -> Json:
    """Returns the run's state. With `last`, it has only that many rounds and scores, besides the first score."""
    series = view.series
    scores = [series.scores[number] for number in sorted(series.scores)]
    shown = scores if last is None else scores[:1] + scores[max(1, len(scores) - last) :]
    return {
        **run_facts(series),
        **run_status(view),
        "amendments": series.amendments(),
        "next_round": view.next_round._asdict(),
        "peers": peer_rows(view),
        "applicants": applicant_rows(view),
        "links": link_rows(view),
        "history": [round_row(series, header) for header in series.latest(last)],
        "evaluations": [score_row(series, score) for score in shown],
        "examples": [example.model_dump() for example in view.examples or ()],
        "events": view.events,
    }


def run_facts(series: Timeseries) -> Json:
    return {
        "run": series.chain.root.id,
        "name": series.settings.name,
        "model": series.manifest.model_name,
        "parameters": series.manifest.parameters,
        "exchange": series.settings.swarm.exchange,
        "rounds": series.settings.rounds,
        "reward_funcs": series.functions,
    }


def run_status(view: SwarmView) -> Json:
    series, head = view.series, view.series.head
    (worst, *others), nodes = findings(view), Counter(view.sync.values())
    pace = series.round_seconds if view.progress == "training" else None
    return {
        "round": head.round,
        "commit": head.id,
        "weights_hash": head.weights_hash,
        "final_round": view.final_round,
        "state": series.chain.orders.state,
        "ending": view.end_reason,
        "progress": view.progress,
        "round_seconds": pace and round(pace, 3),
        "seconds_left": pace and round(pace * max(0, series.settings.rounds - head.round), 1),
        "health": worst._asdict() | {"also": [health._asdict() for health in others]},
        "sync": {sync: nodes[sync] for sync in get_args(Sync)},
        "served_by": view.me,
        "rejected": view.rejected,
        "bytes": {channel: dict(sizes) for channel, sizes in series.totals.items()},
    }


def applicant_rows(view: SwarmView) -> list[Json]:
    return [{"peer_id": each.peer, "name": each.name, "role": each.role} for each in view.applicants]


def round_row(series: Timeseries, header: CommitHeader) -> Json:
    stats = header.stats
    return {
        "round": header.round,
        "commit": header.id,
        "weights_hash": header.weights_hash,
        "contributors": stats.contributors,
        "steps": stats.steps,
        "samples": stats.samples,
        "reward": stats.reward,
        "rewards": _by_function(series, stats.metrics),
        "metrics": {name: stats.metrics[name] for name in series.metric_names if name in stats.metrics},
        "changed": series.changed_share(header),
        "seconds": {phase: round(spent, 3) for phase, spent in header.stats.phases._asdict().items()},
        "bytes": series.sizes_of(header),
    }


def score_row(series: Timeseries, score: Evaluation) -> Json:
    header = series.headers[score.round]
    manifest = series.chain.orders.manifests.get(header.config, series.manifest)
    return {
        **score.model_dump(include={"round", "commit", "score", "prompts"}),
        "scoring": header.scoring,
        "samples": score.prompts * manifest.settings.task.num_generations_eval,
        "rewards": _by_function(series, score.metrics),
    }


def _by_function(series: Timeseries, metrics: Mapping[str, float]) -> dict[str, float]:
    return {name: metrics[metric] for name in series.functions if (metric := reward_metric(name)) in metrics}


def peer_rows(view: SwarmView) -> list[Json]:
    rows = [_peer_row(view, peer, seen) for peer, seen in (_credited_only(view) | dict(view.peers)).items()]
    return sorted(rows, key=lambda row: (ROLE_RANK[row["role"]], name_sort_key(row["name"]), row["peer_id"]))


def link_rows(view: SwarmView) -> list[Json]:
    """Returns a row for each direction of each network link. If both ends report it, the receiver's rate counts."""
    online = {peer: seen for peer, seen in view.peers.items() if seen.online}
    ends = [(peer, c) for peer, seen in online.items() if seen.vitals for c in seen.vitals.traffic.connections]
    flows = {(peer, c.peer): (c.relayed, c.sent_per_second) for peer, c in ends}
    flows |= {(c.peer, peer): (c.relayed, c.received_per_second) for peer, c in ends}
    return [
        {"from": source, "to": target, "relayed": relayed, "bytes_per_second": rate}
        for (source, target), (relayed, rate) in flows.items()
        if source != target and source in online and target in online
    ]


def _credited_only(view: SwarmView) -> dict[str, PeerView]:
    """Returns the peers whose work is in the chain, but that are in no peer table that this node has."""
    credits, run = view.series.credits.by_peer, view.series.chain.root.id
    unknown = (peer for peer, credit in credits.items() if peer not in view.peers and any(credit.samples.values()))
    found = {}
    for peer in nlargest(MAX_PEERS, unknown, key=lambda peer: credits[peer].samples["accepted"]):
        role: Role = "trainer" if credits[peer].rounds else "rollout"
        status = Status(run=run, serial=0, role=role, name=view.name_of(peer), device="", head=None, activity="")
        found[peer] = PeerView(status, online=False)
    return found


def _peer_row(view: SwarmView, peer: str, seen: PeerView) -> Json:
    status, at, vitals = seen.status, seen.status.head, seen.vitals or Vitals()
    refused, reason = view.refusals.get(peer, (0, ""))
    is_working = seen.online and view.progress == "training"
    reported = {
        "samples": vitals.samples,
        "samples_per_second": round(vitals.samples_per_second, 2) if is_working else 0.0,
        "sent_bytes": vitals.traffic.sent,
        "received_bytes": vitals.traffic.received,
        "relayed": any(connection.relayed for connection in vitals.traffic.connections),
    }
    return {
        "peer_id": peer,
        "name": status.name,
        "role": status.role,
        "device": status.device,
        "version": status.version,
        "online": seen.online,
        "banned": peer in view.series.chain.orders.banned,
        "activity": without_addresses(status.activity) if seen.online or seen.has_finished else "gone",
        "round": at and at.round,
        "lag": at and max(0, view.series.head.round - at.round),
        "weights_hash": at and at.weights_hash,
        "agrees": view.agrees(at) if at and status.role != "bootstrap" else None,
        "sync": view.sync.get(peer),
        **(reported if seen.vitals else dict.fromkeys(reported)),
        "work": view.series.credits.of(peer).summary,
        "refused": {"count": refused, "reason": without_addresses(reason)},
    }

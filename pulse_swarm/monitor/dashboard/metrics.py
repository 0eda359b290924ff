"""The run's state in Prometheus's text format."""

from collections import Counter
from collections.abc import Mapping
from typing import Any, get_args

from prometheus_client import CollectorRegistry, Gauge, disable_created_metrics, generate_latest
from prometheus_client import Counter as Total

from pulse_swarm.monitor.dashboard.timeseries import Json
from pulse_swarm.monitor.dashboard.view import Progress
from pulse_swarm.protocol.messages import Role
from pulse_swarm.protocol.reports import Fate


def render_metrics(state: Json) -> bytes:
    """Returns the body of /metrics. Totals from the chain are gauges, since a fork can lower them."""
    disable_created_metrics()  # type: ignore[no-untyped-call]  # each scrape would look like a restart
    registry = CollectorRegistry()

    def gauge(name: str, meaning: str, value: float | None) -> None:
        if value is not None:
            Gauge(f"pulse_{name}", meaning, registry=registry).set(value)

    def gauges(name: str, meaning: str, labels: str, values: Mapping[Any, float | None]) -> None:
        family = Gauge(f"pulse_{name}", meaning, labels.split(), registry=registry)
        for key, value in values.items():
            if value is not None:
                family.labels(*(key if isinstance(key, tuple) else [key])).set(value)

    latest: Json = state["history"][-1] if state["history"] else {}
    evaluation: Json = state["evaluations"][-1] if state["evaluations"] else {}
    gauge("round", "The latest committed round.", state["round"])
    gauge("final_round", "The latest round that only a rollback can undo.", state["final_round"])
    gauge("healthy", "0 if the health sentence is a warning or worse.", state["health"]["level"] in ("good", "note"))
    states = {progress: progress == state["progress"] for progress in get_args(Progress)}
    gauges("progress", "1 for the state that the run is in.", "state", states)
    gauge("seconds_left", "The time to go, while the run is training.", state["seconds_left"])
    gauges("nodes", "Trainers and rollout nodes, by how their weights stand.", "sync", state["sync"])
    gauge("reward", "Mean training reward in the latest round.", latest.get("reward"))
    gauges("function_reward", "The same, for each reward function.", "function", latest.get("rewards", {}))
    gauges("training_metric", "The latest round's metrics, under TRL's names.", "name", latest.get("metrics", {}))
    gauge("held_out_score", "The latest held-out score.", evaluation.get("score"))
    gauge("weights_changed_ratio", "The share of weights that the latest round changed.", latest.get("changed"))
    gauges("round_seconds", "What the latest round spent its time on.", "phase", latest.get("seconds", {}))
    sizes = {(channel, kind): size for channel, totals in state["bytes"].items() for kind, size in totals.items()}
    gauges("bytes", "Bytes that the run's commits name, as sent and if dense.", "channel size", sizes)

    online = {(peer["peer_id"], peer["name"], peer["role"]): peer for peer in state["peers"] if peer["online"]}
    roles = Counter(role for _, _, role in online)
    gauges("peers", "Peers online.", "role", {role: roles[role] for role in get_args(Role)})
    gauge("peers_disagreeing", "Peers online with other weights.", sum(p["agrees"] is False for p in online.values()))
    gauge("applicants", "Peers that await admission.", len(state["applicants"]))
    lags = {who: peer["lag"] for who, peer in online.items()}
    gauges("peer_lag_rounds", "How far a peer is behind.", "peer_id name role", lags)
    work = {(*who, fate): peer["work"][fate] for who, peer in online.items() for fate in get_args(Fate)}
    gauges("peer_samples", "A peer's samples in the chain.", "peer_id name role fate", work)

    Total("pulse_rejected", "What this node has refused from peers.", registry=registry).inc(state["rejected"])
    return generate_latest(registry)

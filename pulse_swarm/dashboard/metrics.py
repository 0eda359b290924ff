"""The state in Prometheus's text format."""

from collections import Counter

from prometheus_client import CollectorRegistry, Gauge, generate_latest
from prometheus_client import Counter as Total

from pulse_swarm.dashboard.state import Json


def render_metrics(state: Json) -> bytes:
    """What the chain says is a gauge, since a fork can take it back down."""
    registry = CollectorRegistry()

    def gauge(name: str, meaning: str, *labels: str) -> Gauge:
        return Gauge(f"pulse_{name}", meaning, labels, registry=registry)

    gauge("round", "The latest committed round.").set(state["round"])
    if state["history"]:
        gauge("reward", "Mean training reward in the latest round.").set(state["history"][-1]["reward"])
    if state["evaluations"]:
        gauge("held_out_score", "The latest held-out score.").set(state["evaluations"][-1]["score"])

    online = [peer for peer in state["peers"] if peer["online"]]
    peers, roles = gauge("peers", "Peers online.", "role"), Counter(peer["role"] for peer in online)
    for role in ("bootstrap", "trainer", "rollout"):
        peers.labels(role).set(roles[role])
    gauge("peers_disagreeing", "Peers online with other weights.").set(sum(peer["agrees"] is False for peer in online))

    Total("pulse_rejected", "What this node has refused from peers.", registry=registry).inc(state["rejected"])

    sizes = gauge("bytes", "Bytes that the run's commits name, as sent and if dense.", "channel", "size")
    for channel, totals in state["bytes"].items():
        for size, total in totals.items():
            sizes.labels(channel, size).set(total)
    return generate_latest(registry)

"""The peers and the links between them, as JSON."""

from heapq import nlargest

from pulse_swarm.monitor.dashboard.names import name_order
from pulse_swarm.monitor.dashboard.progress import progress_of
from pulse_swarm.monitor.dashboard.scene import Json, Scene, Seen, without_addresses
from pulse_swarm.protocol.messages import Role, Status
from pulse_swarm.protocol.peer_table import MAX_PEERS
from pulse_swarm.protocol.vitals import Vitals

ROLE_ORDER = {"trainer": 0, "rollout": 1, "bootstrap": 2}


def peer_rows(scene: Scene) -> list[Json]:
    is_training, known = progress_of(scene) == "training", _forgotten(scene) | dict(scene.peers)
    rows = [_row(scene, peer, seen, is_training) for peer, seen in known.items()]
    return sorted(rows, key=lambda row: (ROLE_ORDER[row["role"]], name_order(row["name"]), row["peer_id"]))


def link_rows(scene: Scene) -> list[Json]:
    """One for each direction of each connection that a peer reports. The receiver's word goes first."""
    online = {peer: seen for peer, seen in scene.peers.items() if seen.online}
    ends = [(peer, c) for peer, seen in online.items() if seen.vitals for c in seen.vitals.traffic.connections]
    flows = {(peer, c.peer): (c.relayed, c.sent_per_second) for peer, c in ends}
    flows |= {(c.peer, peer): (c.relayed, c.received_per_second) for peer, c in ends}
    return [
        {"from": source, "to": target, "relayed": relayed, "bytes_per_second": rate}
        for (source, target), (relayed, rate) in flows.items()
        if source != target and source in online and target in online
    ]


def _forgotten(scene: Scene) -> dict[str, Seen]:
    """Those whose work is in the chain, though this node has no word of them since it started."""
    credits, run = scene.credits.by_peer, scene.chronicle.chain.root.id
    unknown = (peer for peer, account in credits.items() if peer not in scene.peers and any(account.samples.values()))
    found = {}
    for peer in nlargest(MAX_PEERS, unknown, key=lambda peer: credits[peer].samples["accepted"]):
        role: Role = "trainer" if credits[peer].rounds else "rollout"
        status = Status(run=run, serial=0, role=role, name=scene.name_of(peer), device="", head=None, activity="")
        found[peer] = Seen(status, online=False)
    return found


def _row(scene: Scene, peer: str, seen: Seen, is_training: bool) -> Json:
    status, at, vitals = seen.status, seen.status.head, seen.vitals or Vitals()
    refused, reason = scene.refusals.get(peer, (0, ""))
    reported = {
        "samples": vitals.samples,
        "samples_per_second": round(vitals.samples_per_second, 2) if seen.online and is_training else 0.0,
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
        "banned": peer in scene.chronicle.chain.orders.banned,
        "activity": without_addresses(status.activity) if seen.online or seen.has_finished else "gone",
        "round": at and at.round,
        "lag": at and max(0, scene.chronicle.head.round - at.round),
        "weights_hash": at and at.weights_hash,
        "agrees": scene.agrees(status),
        "sync": scene.sync.get(peer),
        **(reported if seen.vitals else dict.fromkeys(reported)),
        "work": scene.credits.of(peer).summary,
        "refused": {"count": refused, "reason": without_addresses(reason)},
    }

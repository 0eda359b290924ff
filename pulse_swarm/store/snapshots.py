"""The list of the snapshots that a state folder holds."""

from collections.abc import Iterable

from pulse_swarm.protocol.chain import Chain
from pulse_swarm.protocol.link import Link
from pulse_swarm.protocol.messages import Snapshot
from pulse_swarm.schema import Frozen
from pulse_swarm.store.folder import StateFolder


class SnapshotList(Frozen):
    snapshots: tuple[Snapshot, ...]


def load_snapshots(folder: StateFolder) -> list[Snapshot]:
    record = folder.record("snapshots", SnapshotList)
    return list(record.snapshots) if record else []


def save_snapshots(folder: StateFolder, snapshots: Iterable[Snapshot]) -> None:
    folder.set_record("snapshots", SnapshotList(snapshots=tuple(snapshots)))


def leading_to(head: Link, chain: Chain, snapshots: Iterable[Snapshot]) -> list[Snapshot]:
    """Those on the history of `head`, the newest first."""
    found = [snapshot for snapshot in dict.fromkeys(snapshots) if chain.leads_to(snapshot.commit, head)]
    return sorted(found, key=lambda snapshot: -chain[snapshot.commit].round)

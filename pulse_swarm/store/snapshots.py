"""The list of the snapshots that a state folder holds."""

from collections.abc import Callable, Iterable, Iterator

from pulse_swarm.protocol.chain import Chain
from pulse_swarm.protocol.link import Link
from pulse_swarm.protocol.messages import BlobRef, Role, Snapshot
from pulse_swarm.protocol.route import round_blobs, snapshot_blobs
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


def blobs_to(link: Link, snapshots: Iterable[Snapshot], role: Role) -> Iterator[BlobRef]:
    """Yields what a node of this role needs to reach `link`: its rounds backwards, and then the latest snapshot."""
    starts = {snapshot.commit: snapshot for snapshot in snapshots}
    while link.parent and link.id not in starts:
        yield from round_blobs(role, link)
        link = link.parent
    if link.parent:
        yield from snapshot_blobs(role, starts[link.id])


def patches_to(
    link: Link, snapshots: Iterable[Snapshot], is_held: Callable[[BlobRef], bool] = lambda _: True
) -> tuple[BlobRef, ...] | None:
    """From the base model, by way of the latest snapshot. None unless all are held."""
    starts = {snapshot.commit: snapshot.weights for snapshot in snapshots if is_held(snapshot.weights)}
    patches: list[BlobRef] = []
    while link.parent and link.id not in starts:
        patches += round_blobs("rollout", link)
        if not is_held(patches[-1]):
            return None
        link = link.parent
    return (*([starts[link.id]] if link.parent else []), *reversed(patches))

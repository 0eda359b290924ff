"""The garbage collection policy: which snapshots and rounds a node keeps on disk."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass

from pulse_swarm.protocol.chain import Chain
from pulse_swarm.protocol.header import CommitHeader
from pulse_swarm.protocol.manifest import BlobRef
from pulse_swarm.protocol.messages import Role, Snapshot
from pulse_swarm.protocol.route import round_blobs, snapshot_blobs

# How far back a peer that is catching up can hold the history, so that one that never finishes cannot fill the disk.
MAX_HELD_ROUNDS = 1000


@dataclass(frozen=True)
class RetentionPlan:
    """The blobs and snapshots to keep, and their size."""

    blobs: set[str]
    snapshots: list[Snapshot]
    bytes: int
    drops_saved: bool = False


def plan_retention(
    chain: Chain,
    head: CommitHeader,
    snapshots: Sequence[Snapshot],
    *,
    role: Role,
    sizes: Mapping[str, int],
    pinned: Iterable[str],
    being_read: Collection[str],
    room: float,
    saved: Sequence[Collection[str]] = (),
) -> RetentionPlan:
    """Returns what to keep of the blobs on disk, which `sizes` lists. `snapshots` lead to `head`, the newest first.

    Always kept: what is pinned or being read, the newest snapshot, and the rounds since. Kept while there is `room`:
    the blobs of each `saved` round, then earlier rounds, back to the snapshot before or to where a peer is reading,
    and last that snapshot itself.
    """

    def hashes(blobs: Iterable[BlobRef]) -> set[str]:
        return {blob.hash for blob in blobs} & sizes.keys()

    def is_read(blobs: Iterable[BlobRef]) -> bool:
        return any(blob.hash in being_read for blob in blobs)

    newest, previous, *_ = [*(chain[snapshot.commit].round for snapshot in snapshots), 0, 0]
    recent = [s for s in snapshots if head.round - chain[s.commit].round <= MAX_HELD_ROUNDS]
    in_use = [snapshot for snapshot in recent if is_read(snapshot_blobs(role, snapshot))]
    floor = min([previous, *(chain[snapshot.commit].round for snapshot in in_use)])
    kept = {*pinned, *being_read} & sizes.keys()
    for snapshot in (*snapshots[:1], *in_use):
        kept |= hashes(snapshot_blobs(role, snapshot))

    earlier: list[CommitHeader] = []
    for header in chain.ancestry(head):
        blobs = round_blobs(role, header) if header.is_in_memory or header.round > floor else ()
        if header.round > newest:
            kept |= hashes(blobs)
        elif header.round > floor or (hashes(blobs) and head.round - header.round < MAX_HELD_ROUNDS):
            earlier.append(header)
            floor = min(floor, header.round - 1) if is_read(blobs) else floor
        else:
            break

    used = sum(sizes[name] for name in kept)
    spare = [round_blobs(role, header) for header in earlier if header.round > floor]
    spare += [snapshot_blobs(role, snapshot) for snapshot in snapshots[1:2]]
    for names in (*saved, *map(hashes, spare)):
        more = {name for name in names if name in sizes and name not in kept}
        if (size := sum(sizes[name] for name in more)) and used + size > room:
            break
        kept |= more
        used += size
    drops_saved = any(name in sizes and name not in kept for names in saved for name in names)
    whole = [snapshot for snapshot in snapshots[1:] if all(b.hash in kept for b in snapshot_blobs(role, snapshot))]
    return RetentionPlan(kept, [*snapshots[:1], *whole], used, drops_saved)

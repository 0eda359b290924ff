"""Planning the route from a node's head to the best commit: replay the rounds between, or start from a snapshot."""

from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass

from pulse_swarm.config.settings import SNAPSHOT_ROUNDS
from pulse_swarm.protocol.chain import Chain
from pulse_swarm.protocol.header import CommitHeader
from pulse_swarm.protocol.manifest import BlobRef
from pulse_swarm.protocol.messages import Role, Snapshot


@dataclass(frozen=True)
class Route:
    """A start, and the commits to replay from there. Without a snapshot, it starts at the head or the base model."""

    fork: CommitHeader
    """The last header that the node's own history shares with the target's."""
    start: CommitHeader
    snapshot: Snapshot | None
    headers: list[CommitHeader]


def is_snapshot_round(round_number: int, target_round: int) -> bool:
    """Returns whether to take a snapshot. All nodes use the same rounds, and so can serve the same bytes."""
    return round_number % SNAPSHOT_ROUNDS == 0 and target_round - round_number < SNAPSHOT_ROUNDS


def round_blobs(role: Role, header: CommitHeader) -> tuple[BlobRef, ...]:
    """Returns the blobs that a node of this role keeps of a round."""
    assert header.commit is not None
    commit = header.commit.body
    return (commit.outcome.patch,) if role == "rollout" else (commit.outcome.patch, *commit.sums)


def snapshot_blobs(role: Role, snapshot: Snapshot) -> tuple[BlobRef, ...]:
    return (snapshot.weights,) if role == "rollout" or snapshot.state is None else (snapshot.weights, snapshot.state)


def plan_route(
    chain: Chain,
    head: CommitHeader,
    target: CommitHeader,
    snapshots: Iterable[Snapshot],
    *,
    role: Role,
    is_held: Callable[[BlobRef], bool],
    gaps: Collection[str | Snapshot] = (),
) -> Route | None:
    """Returns the route with the fewest bytes to fetch, then the fewest rounds. `gaps` are what no peer serves."""

    def missing_bytes(blobs: Iterable[BlobRef]) -> int:
        return sum(blob.size for blob in blobs if not is_held(blob))

    fork = chain.fork_point(head, target)
    plain_start = fork if fork is head or role == "bootstrap" else chain.root  # a bootstrap has no weights to take back
    offered: dict[str, list[Snapshot]] = {}
    for snapshot in snapshots:
        if snapshot not in gaps and (snapshot.state or role == "rollout"):
            offered.setdefault(snapshot.commit, []).append(snapshot)

    is_near = fork is head and target.round - head.round < SNAPSHOT_ROUNDS // 2  # then replaying is quicker anyway
    options: list[tuple[int, CommitHeader, Snapshot | None]] = []  # the latest start first
    replayed = 0
    for header in chain.ancestry(target):
        if header is plain_start:
            options = [*([] if is_near else options), (replayed, header, None)]
            break
        options += [(replayed + missing_bytes(snapshot_blobs(role, s)), header, s) for s in offered.get(header.id, ())]
        if header.id in gaps or (not is_near and any(cost <= replayed for cost, _, _ in options)):
            break
        replayed += missing_bytes(round_blobs(role, header))
    if not options:
        return None
    _, start, chosen = min(options, key=lambda option: option[0])
    return Route(fork, start, chosen, chain.between(start, target))

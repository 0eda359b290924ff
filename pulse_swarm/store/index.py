"""A state folder's index: its records of snapshots and best rounds, and the blobs that lead from those to a round."""

from collections.abc import Callable, Collection, Iterable, Iterator
from math import inf

from pulse_swarm.protocol.chain import Chain
from pulse_swarm.protocol.header import CommitHeader
from pulse_swarm.protocol.messages import BestRound, BlobRef, Evaluation, Role, Snapshot
from pulse_swarm.protocol.route import round_blobs, snapshot_blobs
from pulse_swarm.protocol.wire import Signable
from pulse_swarm.store.folder import StateFolder

RECORDS = "best", "best-final"  # of the best round in a folder's whole history, and among its final rounds


class SnapshotList(Signable):
    """The record `snapshots` of a state folder."""

    TAG = "SnapshotList"
    snapshots: tuple[Snapshot, ...]


def load_snapshots(folder: StateFolder) -> list[Snapshot]:
    record = folder.record("snapshots", SnapshotList)
    return list(record.snapshots) if record else []


def save_snapshots(folder: StateFolder, snapshots: Iterable[Snapshot]) -> None:
    folder.set_record("snapshots", SnapshotList(snapshots=tuple(snapshots)))


def load_best(folder: StateFolder) -> dict[str, BestRound]:
    """Returns the stored best rounds, by the name of their record."""
    return {name: best for name in RECORDS if (best := folder.record(name, BestRound))}


def leading_to(head: CommitHeader, chain: Chain, snapshots: Iterable[Snapshot]) -> list[Snapshot]:
    """Returns the snapshots on the history of `head`, the newest first."""
    found = [snapshot for snapshot in dict.fromkeys(snapshots) if chain.leads_to(snapshot.commit, head)]
    return sorted(found, key=lambda snapshot: -chain[snapshot.commit].round)


def blobs_to(header: CommitHeader, snapshots: Iterable[Snapshot], role: Role) -> Iterator[BlobRef]:
    """Yields what a node of this role needs to reach `header`: its rounds backwards, and then the latest snapshot."""
    starts = {snapshot.commit: snapshot for snapshot in snapshots}
    while header.parent and header.id not in starts:
        yield from round_blobs(role, header)
        header = header.parent
    if header.parent:
        yield from snapshot_blobs(role, starts[header.id])


def patches_to(
    header: CommitHeader, snapshots: Iterable[Snapshot], is_held: Callable[[BlobRef], bool] = lambda _: True
) -> tuple[BlobRef, ...] | None:
    """Returns the patches from the base model to `header`, by way of the latest snapshot, if all are held."""
    starts = {snapshot.commit: snapshot.weights for snapshot in snapshots if is_held(snapshot.weights)}
    patches: list[BlobRef] = []
    while header.parent and header.id not in starts:
        patches += round_blobs("rollout", header)
        if not is_held(patches[-1]):
            return None
        header = header.parent
    return (*([starts[header.id]] if header.parent else []), *reversed(patches))


def best_score(chain: Chain, head: CommitHeader, scores: Iterable[Evaluation]) -> Evaluation | None:
    """Returns the best score on the history of `head`, of these and its commits'. The earlier round wins a tie."""
    ranked = sorted(filter(None, (head.scoreboard.best, *scores)), key=lambda score: (-score.score, score.round))
    return next((s for s in ranked if chain.leads_to(s.commit, head) and chain[s.commit].round == s.round), None)


def find_best(
    folder: StateFolder,
    chain: Chain,
    head: CommitHeader,
    known: Collection[BestRound],
    heard: Iterable[Evaluation] = (),
) -> BestRound | None:
    """Returns the best round on the history of `head`. `heard` has scores that no commit carries yet."""
    score = best_score(chain, head, [*(best.evaluation for best in known), *heard])
    if score is None:
        return None
    patches = patches_to(chain[score.commit], load_snapshots(folder), folder.blobs.__contains__)
    # A snapshot may arrive after the score, and then makes the way shorter.
    ways = [best for best in known if best.evaluation.commit == score.commit]
    ways.append(BestRound(evaluation=score, patches=patches))
    return min(ways, key=lambda way: inf if way.patches is None else sum(patch.size for patch in way.patches))

"""A state folder's index: its records of snapshots and best rounds, and the blobs that lead from those to a round."""

from collections.abc import Callable, Collection, Iterable, Iterator
from itertools import groupby
from math import inf

from pulse_swarm.protocol.chain import Chain
from pulse_swarm.protocol.header import CommitHeader
from pulse_swarm.protocol.manifest import BlobRef
from pulse_swarm.protocol.messages import BestRound, Evaluation, Role, Snapshot
from pulse_swarm.protocol.route import round_blobs, snapshot_blobs
from pulse_swarm.protocol.wire import Signable
from pulse_swarm.store.folder import StateFolder

RECORDS = "best", "best-final"  # of the best round in a folder's whole history, and among its final rounds


class SnapshotList(Signable):
    """The record `snapshots` of a state folder."""

    TAG = "SnapshotList"
    snapshots: tuple[Snapshot, ...]


class SavedScores(Signable):
    """The record `scores` of a state folder: those that no final commit carried when it was written."""

    TAG = "SavedScores"
    scores: tuple[Evaluation, ...]


def load_scores(folder: StateFolder) -> tuple[Evaluation, ...]:
    record = folder.record("scores", SavedScores)
    return record.scores if record else ()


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


def stored_patches(folder: StateFolder, header: CommitHeader, bests: Iterable[BestRound]) -> tuple[BlobRef, ...] | None:
    """Returns patches from the base model to `header` that the folder holds, or None."""
    ways = [best.patches for best in bests if best.evaluation.commit == header.id]
    ways.append(patches_to(header, load_snapshots(folder), folder.blobs.__contains__))
    return next((way for way in ways if way is not None and all(blob in folder.blobs for blob in way)), None)


def kept_rounds(folder: StateFolder, chain: Chain, head: CommitHeader, role: Role) -> str:
    """Lists the rounds that the folder could bring a node of this role to, as in "0, 20, 40 to 47"."""
    starts, kept = {snapshot.commit: snapshot for snapshot in load_snapshots(folder)}, [0]
    for header in chain.between(chain.root, head):
        ways = [snapshot_blobs(role, starts[header.id])] if header.id in starts else []
        ways += [round_blobs(role, header)] if kept[-1] == header.round - 1 else []
        kept += [header.round] * any(all(blob in folder.blobs for blob in blobs) for blobs in ways)
    runs = ([number for _, number in run] for _, run in groupby(enumerate(kept), lambda pair: pair[1] - pair[0]))
    return ", ".join(f"{run[0]} to {run[-1]}" if run[1:] else str(run[0]) for run in runs)


def best_score(chain: Chain, head: CommitHeader, scores: Iterable[Evaluation]) -> Evaluation | None:
    """Returns the best score that compares with one of `head`, of these and its history's. The earlier wins a tie."""
    ranked = sorted(filter(None, (head.scoreboard.best, *scores)), key=lambda score: (-score.score, score.round))
    of_history = (s for s in ranked if chain.leads_to(s.commit, head) and chain[s.commit].round == s.round)
    return next((score for score in of_history if chain[score.commit].scoring == head.scoring), None)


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

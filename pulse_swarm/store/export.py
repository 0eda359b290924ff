"""Writing one round of a run as a model folder."""

import shutil
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from pathlib import Path

from safetensors.torch import save_file
from torch import Tensor

from pulse_swarm.atomic import staged_folder, writing_to
from pulse_swarm.errors import DamageError, PatchError, UserError
from pulse_swarm.protocol.chain import Chain
from pulse_swarm.protocol.header import CommitHeader
from pulse_swarm.protocol.messages import WEIGHTS_FILE, BestRound, BlobRef, Manifest, Snapshot
from pulse_swarm.protocol.wire import Signed
from pulse_swarm.store.folder import StateFolder
from pulse_swarm.store.index import best_score, load_best, load_snapshots, patches_to
from pulse_swarm.store.weights import BaseWeights
from pulse_swarm.sync.replica import Replica

EXPORT_TRIES = 3  # a running process may prune a patch just as it is wanted


@dataclass(frozen=True)
class Wanted:
    """Which round to export. By default it is the latest final one."""

    best: bool = False
    unconfirmed: bool = False  # whether rounds that are not final count too


@dataclass(frozen=True)
class Choice:
    """The round to export, and the patches that lead there from the base model."""

    header: CommitHeader
    patches: tuple[BlobRef, ...]
    remark: str = ""  # what the user should know of the rounds that are not final


def choose_round(
    chain: Chain,
    head: CommitHeader,
    final: CommitHeader | None,
    snapshots: Sequence[Snapshot],
    bests: Collection[BestRound],
    wanted: Wanted,
    is_held: Callable[[BlobRef], bool] = lambda _: True,
) -> Choice:
    """Picks the round on the history of `head`. Where no finality is known, every round counts."""
    final = chain.fork_point(head, final) if final else head
    header = tip = head if wanted.unconfirmed else final
    if wanted.best:
        if (score := best_score(chain, tip, (best.evaluation for best in bests))) is None:
            rounds = "round" if tip is head else "final round"
            raise UserError(f"No {rounds} of this run has a held-out score yet. Leave out --best to export the latest.")
        header = chain[score.commit]
    ways = [best.patches for best in bests if best.evaluation.commit == header.id]
    ways.append(patches_to(header, snapshots, is_held))
    if (patches := next((way for way in ways if way is not None and all(map(is_held, way))), None)) is None:
        if header is head:
            raise DamageError(f"a patch that leads to round {header.round} is missing")
        raise UserError(
            f"Round {header.round} is not stored here. A running bootstrap fetches it from any trainer that has it: "
            "try again in a moment, or export from a trainer's state folder."
        )
    if header.round > final.round:
        remark = f"Round {header.round} is not final, and may yet be undone. Round {final.round} is."
        return Choice(header, patches, remark)
    remark = f"The run is at round {head.round} here, which is not final. To include that, add --unconfirmed."
    return Choice(header, patches, "" if tip is head else remark)


def export(folder: StateFolder, out: Path, wanted: Wanted, on_progress: Callable[[int, int], None]) -> Choice:
    """Writes a round that the folder holds as a model for `from_pretrained`."""
    run = folder.run()
    if run is None or not all(blob in folder.blobs for blob in run.body.model_files.values()):
        raise UserError(f"{folder.path} holds no model yet. Let its process join a run and download one first.")
    for tries_left in reversed(range(EXPORT_TRIES)):
        try:
            choice, weights = _weights_of(folder, run, wanted, on_progress)
            break
        except (DamageError, PatchError) as error:
            if not tries_left:
                raise folder.damaged(str(error)) from None

    with writing_to(out), staged_folder(out) as staged:
        for name, blob in run.body.model_files.items():
            if name != WEIGHTS_FILE:
                shutil.copyfile(folder.blobs.path(blob), staged / name)
        save_file(weights, staged / WEIGHTS_FILE, {"format": "pt"})
    return choice


def _weights_of(
    folder: StateFolder, run: Signed[Manifest], wanted: Wanted, on_progress: Callable[[int, int], None]
) -> tuple[Choice, dict[str, Tensor]]:
    weights, chain = BaseWeights(folder, run.body).load(), Chain(run)
    head = folder.load_head(chain)
    if not chain.finality and folder.has_finality() and not wanted.unconfirmed:
        raise DamageError("the record of its final commit is not whole")
    final, snapshots, bests = chain.final if chain.finality else None, load_snapshots(folder), load_best(folder)
    choice = choose_round(chain, head, final, snapshots, bests.values(), wanted, folder.blobs.__contains__)
    patches = list(map(folder.blobs.read, choice.patches))  # all at once, before the folder's process prunes any
    replica = Replica(weights)
    for done, patch in enumerate(patches):
        on_progress(done, len(patches))
        replica.apply(patch)
    if replica.hash != choice.header.weights_hash:
        raise DamageError(f"its patches do not lead to the weights of round {choice.header.round}")
    return choice, weights

"""Writing one round of a run as a model folder."""

import shutil
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from safetensors.torch import save_file

from pulse_swarm.atomic import staged_folder, writing_to
from pulse_swarm.errors import DamageError, PatchError, UserError
from pulse_swarm.monitor.events import EventReader
from pulse_swarm.protocol.chain import Chain
from pulse_swarm.protocol.header import CommitHeader
from pulse_swarm.protocol.manifest import WEIGHTS_FILE, BlobRef
from pulse_swarm.protocol.messages import BestRound
from pulse_swarm.store.folder import StateFolder
from pulse_swarm.store.index import best_score, kept_rounds, load_best, load_scores, stored_patches
from pulse_swarm.store.model_card import export_texts
from pulse_swarm.store.weights import BaseWeights
from pulse_swarm.sync.replica import Replica

EXPORT_TRIES = 3  # a running process may prune a patch just as it is wanted

OnProgress = Callable[[int, int], None]


@dataclass(frozen=True)
class Wanted:
    """Which round to export. By default it is the latest final one."""

    best: bool = False
    unconfirmed: bool = False  # whether rounds that are not final count too
    round: int | None = None


@dataclass(frozen=True)
class Choice:
    """The round to export."""

    header: CommitHeader
    remark: str = ""  # what the user should know of the rounds that are not final


def choose_round(
    chain: Chain, head: CommitHeader, final: CommitHeader | None, bests: Collection[BestRound], wanted: Wanted
) -> Choice:
    """Picks the round on the history of `head`. Where no finality is known, every round counts."""
    final = chain.fork_point(head, final) if final else head
    header = tip = head if wanted.unconfirmed else final
    if wanted.round is not None:
        if wanted.round > head.round:
            raise UserError(f"There is no round {wanted.round} yet: the run is at round {head.round}.")
        if wanted.round > tip.round:
            raise UserError(f"Round {wanted.round} is not final yet. To export it all the same, add --unconfirmed.")
        header = chain.ancestor_at(tip, wanted.round)
    elif wanted.best:
        if (score := best_score(chain, tip, (best.evaluation for best in bests))) is None:
            rounds = ("round" if tip is head else "final round") + " since the scores began afresh" * bool(tip.scoring)
            raise UserError(f"No {rounds} of this run has a held-out score yet. Leave out --best to export the latest.")
        header = chain[score.commit]
    if header.round > final.round:
        return Choice(header, f"Round {header.round} is not final, and may yet be undone. Round {final.round} is.")
    remark = f"The run is at round {head.round} here, which is not final. To include that, add --unconfirmed."
    return Choice(header, "" if tip is head or wanted.round is not None else remark)


def not_stored(header: CommitHeader, kept: str, wanted: Wanted) -> UserError:
    if wanted.round is not None:
        return UserError(
            f"Round {header.round} is not stored there. These rounds are: {kept}. "
            "The organiser's bootstrap keeps every swarm.save_every-th."
        )
    return UserError(
        f"Round {header.round} is not stored here. A running bootstrap fetches it from any trainer that has it: "
        "try again in a moment, or export from a trainer's state folder."
    )


def export(folder: StateFolder, out: Path, wanted: Wanted, on_progress: OnProgress) -> Choice:
    """Writes a round that the folder holds as a model for `from_pretrained`."""
    run = folder.run()
    if run is None or not all(blob in folder.blobs for blob in run.body.model_files.values()):
        raise UserError(f"{folder.path} holds no model yet. Let its process join a run and download one first.")
    met = (event for event in EventReader(folder.events_file).new_events() if event["event"] in ("met", "listening"))
    names = {event["peer_id"]: event.get("name", "") for event in met}
    for tries_left in reversed(range(EXPORT_TRIES)):
        try:
            choice, patches = _find(folder, chain := Chain(run), wanted)
            texts = export_texts(chain, choice.header, load_scores(folder), names)
            write_model(folder, choice.header, patches, texts, out, on_progress)
            break
        except (DamageError, PatchError) as error:
            if not tries_left:
                raise folder.damaged(str(error)) from None
    return choice


def write_model(
    folder: StateFolder,
    header: CommitHeader,
    patches: Sequence[BlobRef],
    texts: Mapping[str, str],
    out: Path,
    on_progress: OnProgress,
) -> None:
    """Applies the patches to the folder's base model, checks the result against the commit, and writes it."""
    run = folder.run()
    assert run is not None
    contents = list(map(folder.blobs.read, patches))  # all at once, before the folder's process prunes any
    replica = Replica(weights := BaseWeights(folder, run.body).load())
    for done, patch in enumerate(contents):
        on_progress(done, len(contents))
        replica.apply(patch)
    if replica.hash != header.weights_hash:
        raise DamageError(f"its patches do not lead to the weights of round {header.round}")
    with writing_to(out), staged_folder(out) as staged:
        for name, blob in run.body.model_files.items():
            if name != WEIGHTS_FILE:
                shutil.copyfile(folder.blobs.path(blob), staged / name)
        save_file(weights, staged / WEIGHTS_FILE, {"format": "pt"})
        (staged / WEIGHTS_FILE).chmod(staged.stat().st_mode & 0o666)  # as the umask says, which safetensors ignores
        for name, text in texts.items():
            (staged / name).write_text(text, encoding="utf-8")


def _find(folder: StateFolder, chain: Chain, wanted: Wanted) -> tuple[Choice, tuple[BlobRef, ...]]:
    head, bests = folder.load_head(chain), load_best(folder).values()
    if not chain.finality and folder.has_finality() and not wanted.unconfirmed:
        raise DamageError("the record of its final commit is not whole")
    choice = choose_round(chain, head, chain.final if chain.finality else None, bests, wanted)
    if (patches := stored_patches(folder, choice.header, bests)) is not None:
        return choice, patches
    if choice.header is head:
        raise DamageError(f"a patch that leads to round {head.round} is missing")
    raise not_stored(choice.header, kept_rounds(folder, chain, head, "rollout"), wanted)

"""A run's weights on disk: the base model's, and an export of a later round's."""

import shutil
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import IO

from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from pulse_swarm.atomic import staged_folder, writing_to
from pulse_swarm.errors import DamageError, PatchError, UserError
from pulse_swarm.protocol.chain import Chain
from pulse_swarm.protocol.link import Link
from pulse_swarm.protocol.messages import WEIGHTS_FILE, BestRound, BlobRef, Manifest, Snapshot
from pulse_swarm.protocol.wire import Signed
from pulse_swarm.store.best import find_best, load_best
from pulse_swarm.store.folder import StateFolder
from pulse_swarm.store.snapshots import load_snapshots, patches_to
from pulse_swarm.sync.checkpoints import OnDisk
from pulse_swarm.sync.hashing import hash_chunks, weights_hash
from pulse_swarm.sync.publisher import write_patch
from pulse_swarm.sync.replica import Replica
from pulse_swarm.sync.tensors import InMemory, State

EXPORT_TRIES = 3  # a running process may prune a patch just as it is wanted


def load_base(folder: StateFolder, manifest: Manifest) -> dict[str, Tensor]:
    """Checked against the manifest. The tensors are mapped copy-on-write, so changing them leaves the file alone."""
    try:
        weights = load_file(folder.blobs.path(manifest.model_files[WEIGHTS_FILE]))
    except (FileNotFoundError, SafetensorError):
        raise folder.damaged("the base model is missing or unreadable") from None
    if weights_hash(weights) != manifest.weights_hash:
        raise folder.damaged("the base model does not have the run's hash")
    return weights


def write_weights(folder: StateFolder, manifest: Manifest, weights: State, file: IO[bytes]) -> None:
    """A snapshot of BF16 weights: one patch against the base model, which is read a chunk at a time."""
    path = folder.blobs.path(manifest.model_files[WEIGHTS_FILE])
    if not path.exists() or hash_chunks(base := OnDisk(path)) != manifest.weights_hash:
        raise folder.damaged("the base model does not have the run's hash")
    write_patch(base, manifest.weights_hash, InMemory(weights), "compact", file.write)


def export(folder: StateFolder, out: Path, on_progress: Callable[[int, int], None], *, best: bool = False) -> Link:
    """Writes the folder's latest or best round as a model for `from_pretrained`, and returns that round."""
    run = folder.run()
    if run is None or not all(blob in folder.blobs for blob in run.body.model_files.values()):
        raise UserError(f"{folder.path} holds no model yet. Let its process join a run and download one first.")
    for tries_left in reversed(range(EXPORT_TRIES)):
        try:
            head, weights = _weights_of(folder, run, on_progress, best)
            break
        except (DamageError, PatchError) as error:
            if not tries_left:
                raise folder.damaged(str(error)) from None

    with writing_to(out), staged_folder(out) as staged:
        for name, blob in run.body.model_files.items():
            if name != WEIGHTS_FILE:
                shutil.copyfile(folder.blobs.path(blob), staged / name)
        save_file(weights, staged / WEIGHTS_FILE, {"format": "pt"})
    return head


def _weights_of(
    folder: StateFolder, run: Signed[Manifest], on_progress: Callable[[int, int], None], best: bool
) -> tuple[Link, dict[str, Tensor]]:
    weights, chain = load_base(folder, run.body), Chain(run)
    head = folder.load_head(chain)
    known = find_best(folder, chain, head, load_best(folder)) if best else None
    link, blobs = way_to_export(chain, head, load_snapshots(folder), known, best=best)
    if best and not all(blob in folder.blobs for blob in blobs):
        raise _pruned(link)
    patches = list(map(folder.blobs.read, blobs))  # all at once, before the folder's process prunes any
    replica = Replica(weights)
    for done, patch in enumerate(patches):
        on_progress(done, len(patches))
        replica.apply(patch)
    if replica.hash != link.weights_hash:
        raise DamageError(f"its patches do not lead to the weights of round {link.round}")
    return link, weights


def way_to_export(
    chain: Chain, head: Link, snapshots: Sequence[Snapshot], known: BestRound | None, *, best: bool
) -> tuple[Link, tuple[BlobRef, ...]]:
    """The round, and the patches that lead there from the base model."""
    if not best:
        return head, patches_to(head, snapshots) or ()
    if known is None or known.evaluation.commit not in chain:
        raise UserError("No round of this run has a held-out score yet. Leave out --best to export the latest.")
    if known.patches is None:
        raise _pruned(chain[known.evaluation.commit])
    return chain[known.evaluation.commit], known.patches


def _pruned(link: Link) -> UserError:
    return UserError(f"The best round, {link.round}, has been pruned here. Export it from the run's first bootstrap.")

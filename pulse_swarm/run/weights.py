"""A run's weights on disk: the base model's, and an export of the latest round's."""

import shutil
from collections.abc import Callable
from pathlib import Path
from typing import IO

from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from pulse_swarm.errors import DamageError, PatchError, UserError
from pulse_swarm.protocol.chain import Chain
from pulse_swarm.protocol.link import Link
from pulse_swarm.protocol.messages import WEIGHTS_FILE, Manifest
from pulse_swarm.protocol.route import round_blobs
from pulse_swarm.protocol.wire import Signed
from pulse_swarm.store.atomic import staged_folder
from pulse_swarm.store.folder import StateFolder
from pulse_swarm.store.snapshots import leading_to, load_snapshots
from pulse_swarm.sync.hashing import weights_hash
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
    """A snapshot of BF16 weights: one patch against the base model."""
    write_patch(InMemory(load_base(folder, manifest)), manifest.weights_hash, InMemory(weights), "compact", file.write)


def export(folder: StateFolder, out: Path, on_progress: Callable[[int, int], None]) -> Link:
    """Writes the folder's latest round as a model for `from_pretrained`, and returns that round."""
    run = folder.run()
    if run is None or not all(blob in folder.blobs for blob in run.body.model_files.values()):
        raise UserError(f"{folder.path} holds no model yet. Let its process join a run and download one first.")
    for tries_left in reversed(range(EXPORT_TRIES)):
        try:
            head, weights = _latest_weights(folder, run, on_progress)
            break
        except (DamageError, PatchError) as error:
            if not tries_left:
                raise folder.damaged(str(error)) from None

    with staged_folder(out) as staged:
        for name, blob in run.body.model_files.items():
            if name != WEIGHTS_FILE:
                shutil.copyfile(folder.blobs.path(blob), staged / name)
        save_file(weights, staged / WEIGHTS_FILE, {"format": "pt"})
    return head


def _latest_weights(
    folder: StateFolder, run: Signed[Manifest], on_progress: Callable[[int, int], None]
) -> tuple[Link, dict[str, Tensor]]:
    weights, chain = load_base(folder, run.body), Chain(run)
    head = folder.load_head(chain)
    snapshots = leading_to(head, chain, load_snapshots(folder))[:1]
    links = chain.between(chain[snapshots[0].commit] if snapshots else chain.root, head)
    blobs = [snapshot.weights for snapshot in snapshots] + [b for link in links for b in round_blobs("rollout", link)]
    patches = list(map(folder.blobs.read, blobs))  # all at once, before the folder's process prunes any
    replica = Replica(weights)
    for done, patch in enumerate(patches):
        on_progress(done, len(patches))
        replica.apply(patch)
    if replica.hash != head.weights_hash:
        raise DamageError(f"its patches do not lead to the weights of round {head.round}")
    return head, weights

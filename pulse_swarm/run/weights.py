"""A run's weights on disk: the base model's, and an export of the latest round's."""

import shutil
from collections.abc import Callable
from pathlib import Path

from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from pulse_swarm.errors import PatchError, UserError
from pulse_swarm.protocol.chain import Chain, Link
from pulse_swarm.protocol.messages import Manifest
from pulse_swarm.store.atomic import staged_folder
from pulse_swarm.store.folder import StateFolder
from pulse_swarm.sync.hashing import weights_hash
from pulse_swarm.sync.replica import Replica

WEIGHTS_FILE = "model.safetensors"


def load_base(folder: StateFolder, manifest: Manifest) -> dict[str, Tensor]:
    """Checked against the manifest. The tensors are mapped copy-on-write, so changing them leaves the file alone."""
    try:
        weights = load_file(folder.blobs.path(manifest.model_files[WEIGHTS_FILE]))
    except (FileNotFoundError, SafetensorError):
        raise folder.damaged("the base model is missing or unreadable") from None
    if weights_hash(weights) != manifest.weights_hash:
        raise folder.damaged("the base model does not have the run's hash")
    return weights


def export(folder: StateFolder, out: Path, on_progress: Callable[[int, int], None]) -> Link:
    """Writes the folder's latest round as a model for `from_pretrained`, and returns that round."""
    run = folder.run()
    if run is None or not all(blob in folder.blobs for blob in run.body.model_files.values()):
        raise UserError(f"{folder.path} holds no model yet. Let its process join a run and download one first.")
    chain = Chain(run)
    head = folder.load_head(chain)
    weights = load_base(folder, run.body)
    replica = Replica(weights)
    for commit in chain.commits():
        on_progress(commit.body.round - 1, head.round)
        try:
            replica.apply(folder.blobs.read(commit.body.outcome.patch))
        except (FileNotFoundError, PatchError):
            raise folder.damaged(f"the patch of round {commit.body.round} is missing or altered") from None
    if replica.hash != head.weights_hash:
        raise folder.damaged(f"its patches do not lead to the weights of round {head.round}")

    with staged_folder(out) as staged:
        for name, blob in run.body.model_files.items():
            if name != WEIGHTS_FILE:
                shutil.copyfile(folder.blobs.path(blob), staged / name)
        save_file(weights, staged / WEIGHTS_FILE, {"format": "pt"})
    return head

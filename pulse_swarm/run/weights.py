"""A run's weights on disk: the base model's, and snapshots against it."""

from typing import IO

from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from pulse_swarm.protocol.messages import WEIGHTS_FILE, Manifest
from pulse_swarm.store.folder import StateFolder
from pulse_swarm.sync.checkpoints import OnDisk
from pulse_swarm.sync.hashing import hash_chunks, weights_hash
from pulse_swarm.sync.publisher import write_patch
from pulse_swarm.sync.tensors import InMemory, State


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

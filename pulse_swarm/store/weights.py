"""A run's weights on disk: the base model's, and snapshots against it."""

from dataclasses import dataclass
from typing import IO

from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from pulse_swarm.protocol.messages import WEIGHTS_FILE, Manifest
from pulse_swarm.store.folder import StateFolder
from pulse_swarm.sync.hashing import hash_chunks, weights_hash
from pulse_swarm.sync.on_disk import OnDisk
from pulse_swarm.sync.publisher import write_patch
from pulse_swarm.sync.tensors import InMemory, State


@dataclass(frozen=True)
class BaseWeights:
    """The base model's weights in a state folder. They are checked against the manifest whenever they are read."""

    folder: StateFolder
    manifest: Manifest

    def load(self) -> dict[str, Tensor]:
        """Maps the tensors copy-on-write, so that changing them leaves the file alone."""
        try:
            weights = load_file(self.folder.blobs.path(self.manifest.model_files[WEIGHTS_FILE]))
        except (FileNotFoundError, SafetensorError):
            raise self.folder.damaged("the base model is missing or unreadable") from None
        if weights_hash(weights) != self.manifest.weights_hash:
            raise self.folder.damaged("the base model does not have the run's hash")
        return weights

    def write_patch_to(self, weights: State, file: IO[bytes]) -> None:
        """Writes the patch from the base model, which it reads a chunk at a time, to these BF16 weights."""
        path, base_hash = self.folder.blobs.path(self.manifest.model_files[WEIGHTS_FILE]), self.manifest.weights_hash
        if not path.exists() or hash_chunks(base := OnDisk(path)) != base_hash:
            raise self.folder.damaged("the base model does not have the run's hash")
        write_patch(base, base_hash, InMemory(weights), "compact", file.write)

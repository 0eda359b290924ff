"""A run's weights on disk: the base model's, and snapshots against it."""

from dataclasses import dataclass
from pathlib import Path
from typing import IO

from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from pulse_swarm.errors import UserError
from pulse_swarm.protocol.manifest import WEIGHTS_FILE, Manifest
from pulse_swarm.store.folder import StateFolder
from pulse_swarm.sync.hashing import hash_chunks, weights_hash
from pulse_swarm.sync.on_disk import OnDisk
from pulse_swarm.sync.publisher import write_patch
from pulse_swarm.sync.tensors import Weights


@dataclass(frozen=True)
class BaseWeights:
    """The base model's weights in a state folder. They are checked against the manifest whenever they are read."""

    folder: StateFolder
    manifest: Manifest

    @property
    def path(self) -> Path:
        return self.folder.blobs.path(self.manifest.model_files[WEIGHTS_FILE])

    def load(self) -> dict[str, Tensor]:
        """Maps the tensors copy-on-write, so that changing them leaves the file alone."""
        try:
            weights = load_file(self.path)
        except (FileNotFoundError, SafetensorError):
            raise self.folder.damaged("the base model is missing or unreadable") from None
        self.check(weights_hash(weights))
        return weights

    def on_disk(self) -> OnDisk:
        """Opens the file, to be read a chunk at a time. The caller has to `check` the hash of what it reads."""
        try:
            return OnDisk(self.path)
        except (FileNotFoundError, UserError):
            raise self.folder.damaged("the base model is missing or unreadable") from None

    def checked(self) -> OnDisk:
        """Opens the file, after reading it once to check its hash."""
        self.check(hash_chunks(base := self.on_disk()))
        return base

    def check(self, found_hash: str | None) -> None:
        if found_hash != self.manifest.weights_hash:
            raise self.folder.damaged("the base model does not have the run's hash")

    def write_patch_to(self, weights: Weights, file: IO[bytes]) -> None:
        """Writes the patch from the base model to these BF16 weights."""
        write_patch(self.checked(), self.manifest.weights_hash, weights, "compact", file.write)

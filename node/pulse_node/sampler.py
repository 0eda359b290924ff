"""A rollout node's model and weights. It knows nothing of rounds or peers."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import IO

import torch

from pulse_node.tuning import UNTUNED, Tuning
from pulse_swarm.errors import NotFiniteError, PeerError
from pulse_swarm.needs import Needs
from pulse_swarm.protocol.jobs import Completion, SamplingJob
from pulse_swarm.protocol.messages import Manifest
from pulse_swarm.rl.policy import Policy
from pulse_swarm.rl.sampling import sample
from pulse_swarm.run.weights import load_base, write_weights
from pulse_swarm.store.folder import StateFolder
from pulse_swarm.sync.hashing import weights_hash
from pulse_swarm.sync.patch import Patch
from pulse_swarm.sync.replica import Replica


class Sampler:
    def __init__(
        self,
        manifest: Manifest,
        folder: StateFolder,
        model: Path,
        device: str,
        check_in: Callable[[], None],
        tuning: Tuning = UNTUNED,
    ) -> None:
        self._manifest = manifest
        self._folder = folder
        self._check_in = check_in
        budget = tuning.budget(Needs("rollout", manifest.parameters, manifest.settings), torch.device(device))
        self._policy = Policy(model, torch.device(device), trainable=False, bf16=tuning.bf16, budget=budget)
        self._loaded: str | None = None
        self.reset()

    def reset(self) -> None:
        self._weights = load_base(self._folder, self._manifest)
        self._replica = Replica(self._weights)

    def apply(self, patch: bytes, result_hash: str) -> None:
        """Raises, and changes nothing, unless the patch leads to `result_hash`."""
        if Patch.from_bytes(patch).result_hash != result_hash:
            raise PeerError("its patch leads to other weights than it names")
        self._replica.apply(patch)

    def hash_weights(self) -> str:
        """Returns the weights hash of what is in memory now."""
        return weights_hash(self._weights)

    def write_weights(self, file: IO[bytes]) -> None:
        write_weights(self._folder, self._manifest, self._weights, file)

    def problem_with(self, sequences: Sequence[Sequence[int]], new_tokens: int) -> str | None:
        return self._policy.problem_with(sequences, new_tokens)

    def sample(self, job: SamplingJob) -> list[Completion]:
        if self._loaded != self._replica.hash:
            self._policy.load(self._weights)
            self._loaded = self._replica.hash
        try:
            return sample(self._policy, job, self._check_in)
        except NotFiniteError:
            self._loaded = None  # the model's copy of the weights may be corrupt
            raise

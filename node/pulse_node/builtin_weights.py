"""The built-in engine's weights on a rollout node."""

from typing import IO

from pulse_swarm.store.weights import BaseWeights
from pulse_swarm.sync.live import LiveWeights
from pulse_swarm.sync.patch import Patch


class BuiltinWeights:
    """`RolloutWeights` that are the model's own tensors, on its device. The host has no copy."""

    def __init__(self, live: LiveWeights, base: BaseWeights) -> None:
        self._live, self._base = live, base

    def reset(self) -> None:
        self._base.check(self._live.load(self._base.on_disk()))

    def apply(self, patch: bytes, result_hash: str) -> None:
        self._live.apply(Patch.leading_to(result_hash, patch))

    def weights_hash(self) -> str:
        return self._live.hash()

    def write_weights(self, file: IO[bytes]) -> None:
        self._base.write_patch_to(self._live, file)

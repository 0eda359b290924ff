"""pulse-swarm: reinforcement-learning post-training across volunteers' machines.

The names exported here are the public library, PULSESync. Everything in the subpackages is internal.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from pulse_swarm.errors import PatchError

if TYPE_CHECKING:
    from pulse_swarm.inference.vllm.replica import VllmReplica
    from pulse_swarm.sync.hashing import weights_hash
    from pulse_swarm.sync.publisher import Publisher
    from pulse_swarm.sync.reading import read_patch
    from pulse_swarm.sync.replica import Replica

__version__ = "0.2.0"
__all__ = ["PatchError", "Publisher", "Replica", "VllmReplica", "read_patch", "weights_hash"]

# These are imported on first use, so that the commands can start without importing torch.
_MODULES = {
    "Publisher": "sync.publisher",
    "Replica": "sync.replica",
    "VllmReplica": "inference.vllm.replica",
    "read_patch": "sync.reading",
    "weights_hash": "sync.hashing",
}


def __getattr__(name: str) -> object:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"pulse_swarm.{_MODULES[name]}"), name)

"""Publishing a model that FSDP2 has sharded. Every rank makes each call, and one of them does the work."""

import sys
from collections.abc import Callable
from typing import Any, TypeGuard, TypeVar

from torch import Tensor
from torch.nn import Module

from pulse_swarm.errors import PatchError
from pulse_swarm.sync.binding import Conversion
from pulse_swarm.sync.modules import raw_state_of
from pulse_swarm.sync.tensors import State, validated

Result = TypeVar("Result")


def is_sharded(weights: object) -> TypeGuard[Module]:
    """Checks for an FSDP2 model without importing FSDP: none exists until it has been imported."""
    kind = getattr(sys.modules.get("torch.distributed.fsdp"), "FSDPModule", ())
    return isinstance(weights, Module) and any(isinstance(module, kind) for module in weights.modules())


def on_first_rank(model: Module, work: Callable[[State], Result]) -> Result:
    """Gathers the model's checkpoint tensors in the first rank's host memory, and runs `work` on them there.

    Every rank gets its result, or its `PatchError`. A device holds one whole tensor at a time.
    """
    import torch.distributed as dist

    state: dict[str, Any] = raw_state_of(model)
    mesh = next(tensor.device_mesh for tensor in state.values() if hasattr(tensor, "device_mesh"))
    is_first, gathered = not any(mesh.get_coordinate()), dict[int, Tensor]()
    for identity, tensor in {id(tensor): tensor for tensor in state.values()}.items():  # tied ones stay so
        whole = tensor.detach().full_tensor() if hasattr(tensor, "full_tensor") else tensor
        if is_first:
            gathered[identity] = whole.cpu() if isinstance(whole, Tensor) else whole

    outcome: list[Any] = [None]
    if is_first:
        try:
            conversion = Conversion(model, validated({name: gathered[id(each)] for name, each in state.items()}))
            outcome = [work(conversion.tensors())]
        except PatchError as error:
            outcome = [error]
    for group in mesh.get_all_groups():
        dist.broadcast_object_list(outcome, group=group, group_src=0)
    if isinstance(outcome[0], PatchError):
        raise outcome[0]
    result: Result = outcome[0]
    return result

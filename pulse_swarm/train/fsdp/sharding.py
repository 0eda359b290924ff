"""Sharding a model over the ranks with FSDP2: a unit for each layer, and one for the embeddings and the head."""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from pulse_swarm.errors import UserError
from pulse_swarm.model.loading import LoadedModel, allocate_model, layers_of
from pulse_swarm.train.fsdp.group import RankGroup


def allocate_sharded(group: RankGroup, folder: Path, device: torch.device, dtype: torch.dtype) -> LoadedModel:
    """Builds this rank's shard of a model, without its values. Nothing writes the whole, so it takes no memory."""
    model, bindings, specs, _ = allocate_model(folder, torch.device("cpu"), dtype)
    if any(parameter.dtype != dtype for parameter in model.parameters()):
        raise UserError("This model keeps some parameters in FP32, which FSDP2 cannot mix in. Use --dtype float32.")
    names = {id(tensor): name for name, tensor in model.state_dict(keep_vars=True).items()}
    owners = {name: names[id(binding.base)] for name, binding in bindings.items()}
    bindings = {name: replace(binding, base=torch.empty(0)) for name, binding in bindings.items()}

    warnings.filterwarnings("ignore", "FSDP2-wrapped module .* returned a view")  # the logits, which are empty
    mesh = init_device_mesh(device.type, (group.count,))
    for module in (*layers_of(model), model):
        # The head computes one table of log-probs after another, outside the model's forward pass.
        unit: Any = fully_shard(module, mesh=mesh, reshard_after_forward=module is not model)
        unit.set_custom_all_gather(_AllGather(group))
        unit.set_custom_reduce_scatter(_ReduceScatter(group))
        unit.set_gradient_divide_factor(1.0)  # each token's loss is divided by all ranks' tokens already
        unit.set_force_sum_reduction_for_comms(True)
        unit.set_reduce_scatter_unused_params(True, recurse=False)

    def vote(*_: object) -> None:  # or a gathered model would never hear of another rank's failure
        with group.collective():
            pass

    model.register_forward_pre_hook(vote, prepend=True)
    tensors = model.state_dict(keep_vars=True)
    return LoadedModel(
        model, {name: replace(each, base=tensors[owners[name]]) for name, each in bindings.items()}, specs
    )


@contextmanager
def staying_gathered(model: torch.nn.Module, is_wanted: bool) -> Iterator[None]:
    """Keeps each layer whole after its first forward pass. Otherwise every decode step all-gathers the model."""
    layers: list[Any] = layers_of(model) if is_wanted else []
    for layer in layers:
        layer.set_reshard_after_forward(False)
    try:
        yield
    finally:
        for layer in layers:
            layer.set_reshard_after_forward(True)


class _Collective:
    """One of FSDP2's collectives, after the group's vote."""

    def __init__(self, group: RankGroup) -> None:
        self._group = group

    def allocate(self, size: Sequence[int], *, dtype: torch.dtype, device: torch.device) -> Tensor:
        return torch.empty(size, dtype=dtype, device=device)


class _AllGather(_Collective):
    def __call__(self, output_tensor: Tensor, input_tensor: Tensor, group: Any, async_op: bool = False) -> Any:
        with self._group.collective():
            return dist.all_gather_single(output_tensor, input_tensor, group, async_op)


class _ReduceScatter(_Collective):
    def __call__(self, output_tensor: Tensor, input_tensor: Tensor, group: Any, op: Any, async_op: bool = False) -> Any:
        with self._group.collective():
            return dist.reduce_scatter_single(output_tensor, input_tensor, op, group, async_op)

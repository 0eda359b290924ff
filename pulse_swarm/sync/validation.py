"""Refusing, by name, the entries of a mapping whose bits cannot be read or written."""

from collections.abc import Mapping

import torch
from torch import Tensor

from pulse_swarm.errors import PatchError
from pulse_swarm.sync.tensors import MAX_DIMENSIONS, State, extent

_PLAIN_TYPES = (Tensor, torch.nn.Parameter)


def validated(state: State) -> dict[str, Tensor]:
    """Returns the entries, or raises `PatchError` for the first that is not a dense tensor under a string."""
    if not isinstance(state, Mapping):
        raise PatchError(f"weights are a torch.nn.Module or a mapping of names to tensors, not {type(state).__name__}")
    entries = dict(state)
    for name, value in entries.items():
        if not isinstance(name, str):
            raise PatchError(f"the name {name!r} is of type {type(name).__name__}, and names must be strings")
        if not name.isascii() and any("\ud800" <= char <= "\udfff" for char in name):
            raise PatchError(f"the name {name!r} is not valid Unicode")
        if problem := problem_with(value):
            raise PatchError(f"entry {name!r} {problem}")
    return entries


def problem_with(value: object) -> str | None:
    """Says what keeps a value from being hashed and patched, and what to do about it."""
    if not isinstance(value, Tensor):
        return f"is of type {type(value).__name__}, not a tensor: pass a mapping without it, or convert it"
    if type(value) not in _PLAIN_TYPES and (problem := _problem_with_subclass(value)):
        return problem
    if value.is_meta:
        return "is on the meta device, and has no values: load it first, without offloading"
    if value.is_nested:
        return "is a nested tensor: pass its parts"
    if value.layout != torch.strided:
        return f"has the layout {value.layout}: call to_dense() on it"
    if value.is_quantized:
        return "is a quantized tensor: pass its int_repr() and scales, or dequantize() it"
    if value.is_conj() or value.is_neg():
        return "is a lazily conjugated or negated view: call resolve_conj() and resolve_neg() on it"
    if value.ndim > MAX_DIMENSIONS:
        return f"has more than {MAX_DIMENSIONS} dimensions"
    if value.numel() and not _has_memory(value):
        return "has no memory behind it: if it is sharded or offloaded, gather it first"
    return None


def _problem_with_subclass(tensor: Tensor) -> str | None:
    kind = type(tensor)
    if torch.nn.parameter.is_lazy(tensor):
        return "is not initialized yet: run the module once"
    if hasattr(kind, "full_tensor"):
        return f"is a {kind.__name__}, which is spread over ranks: gather it first, with full_tensor()"
    if hasattr(kind, "local_shards"):
        return f"is a {kind.__name__}, which is spread over ranks: gather it first"
    if kind.__torch_dispatch__ is not Tensor.__torch_dispatch__:
        return f"is a {kind.__name__}, which has no bits of its own: pass the plain tensors that it stands for"
    return None


def _has_memory(tensor: Tensor) -> bool:
    """Sharding libraries free a tensor's storage and keep its shape. Reading it then would crash the process."""
    try:
        end = int(tensor.storage_offset()) * tensor.itemsize + extent(tensor)
        return bool(tensor.data_ptr()) and end <= tensor.untyped_storage().nbytes()
    except RuntimeError:
        return False

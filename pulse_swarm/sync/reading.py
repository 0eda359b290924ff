"""Reading a patch without applying it: checking where it leads, and listing what it changes."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import Module

from pulse_kernels.jit import Array
from pulse_swarm.errors import PatchError
from pulse_swarm.sync.binding import namings
from pulse_swarm.sync.chunks import ChunkEntries, ChunkId, diff, on_host, write
from pulse_swarm.sync.codecs import decode_block
from pulse_swarm.sync.hashing import hash_tree
from pulse_swarm.sync.matching import TensorMatch
from pulse_swarm.sync.patch import Patch
from pulse_swarm.sync.tensors import CHUNK_BYTES, InMemory, Spec, State, Weights


class Changes(NamedTuple):
    """What a patch does to one tensor: `tensor.view(-1)[indices] = values`. The indices increase."""

    indices: Tensor
    values: Tensor


def read_patch(patch: bytes, base: Module | State) -> dict[str, Changes]:
    """Returns the changes to each tensor that a patch alters, by name, on the CPU. `base` stays as it is.

    A patch is coded against the weights that it is for, so it cannot be read without them. Raises `PatchError` if
    `base` has others, or if the changes do not lead to the patch's hash.
    """
    parsed, found = Patch.from_bytes(patch), dict[ChunkId, ChunkEntries]()
    weights, match = _first_match(parsed, base)

    def note(chunk_id: ChunkId, old: Array, new: Array) -> None:
        found[chunk_id] = diff(old, new)

    check_patch(parsed, weights, match, note)
    by_tensor: dict[str, dict[int, ChunkEntries]] = {}
    for name, number in sorted(found):
        by_tensor.setdefault(name, {})[number] = found[name, number]
    changes = {name: _joined(chunks, weights.specs[name]) for name, chunks in by_tensor.items()}
    return {name: changes[first] for name, first in weights.first.items() if first in changes}


def check_patch(
    patch: Patch,
    weights: Weights,
    match: TensorMatch,
    on_change: Callable[[ChunkId, Array, Array], None] = lambda *_: None,
) -> None:
    """Raises `PatchError` unless a patch leads from these weights to its result. It shows each changed chunk."""

    def patched(name: str, number: int) -> Array:
        old = on_host(weights.chunk(name, number))
        if not (block := match.block(name, number)):
            return old
        write(new := old.copy(), decode_block(patch.directory.codec, weights.specs[name].dtype, old, block))
        on_change((name, number), old, new)
        return new

    match.check_base(hash_tree(weights))
    match.check_result(hash_tree(weights, patched))


def _first_match(patch: Patch, base: Module | State) -> tuple[Weights, TensorMatch]:
    """Finds the naming of `base` that the patch uses. If none fits, it raises the error of the default one."""
    errors = []
    for naming in namings(base, {}):
        try:
            return (weights := InMemory(naming.tensors)), TensorMatch(patch, weights)
        except PatchError as error:
            errors.append(str(error))
    raise PatchError(errors[0])


def _joined(chunks: dict[int, ChunkEntries], spec: Spec) -> Changes:
    if spec.dtype.itemsize > 8:
        raise PatchError(f"the changes to a tensor of {spec} cannot be listed: its halves change apart")
    length = CHUNK_BYTES // spec.dtype.itemsize
    indices = np.concatenate([number * length + each.indices.astype(np.int64) for number, each in chunks.items()])
    values = np.concatenate([each.values for each in chunks.values()])
    return Changes(torch.from_numpy(indices), torch.from_numpy(values).view(spec.dtype))

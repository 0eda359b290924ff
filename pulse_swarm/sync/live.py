"""Loading, hashing and patching the weights that an engine computes with, a chunk at a time and with no copy of them.

Unlike a `Replica`, this takes tensors of a wider dtype than the weights', and keeps no undo log, which for a snapshot
would be as large as the model. It reads a patch twice instead: once to check it, and once to write.
"""

import threading
from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext

import numpy as np
import torch
from torch import Tensor

from pulse_kernels.jit import Array
from pulse_swarm.errors import CorruptStateError
from pulse_swarm.sync.chunks import ChunkEntries, on_host
from pulse_swarm.sync.codecs import decode_block
from pulse_swarm.sync.hashing import hash_chunks, hash_tree
from pulse_swarm.sync.matching import TensorMatch
from pulse_swarm.sync.patch import Patch
from pulse_swarm.sync.reading import check_patch
from pulse_swarm.sync.tensors import CHUNK_BYTES, Spec, State, Weights, integer_type


class LiveWeights:
    """The `Weights` that have `specs`, held in tensors of any strides, on any device, in any dtype that is as wide."""

    def __init__(self, tensors: State, specs: Mapping[str, Spec]) -> None:
        self.specs: Mapping[str, Spec] = dict(sorted(specs.items()))
        self.first: Mapping[str, str] = {name: name for name in self.specs}
        self._tensors = {name: tensors[name].detach() for name in self.specs}
        self._accelerators = {tensor.device for tensor in self._tensors.values() if not tensor.is_cpu}
        # Apple's GPU backend is not thread-safe. Hashing and decoding still run on all threads.
        self._device_access: AbstractContextManager[object] = threading.Lock() if self._accelerators else nullcontext()

    def chunk(self, name: str, number: int) -> Array:
        """Returns a chunk on the host. It shares memory with a tensor that is stored just so."""
        (tensor, places), dtype = self._locate(name, number), self.specs[name].dtype
        with self._device_access:
            return tensor[places].to(dtype).cpu().view(integer_type(dtype)).numpy()

    def hash(self) -> str:
        self._synchronize()
        return hash_chunks(self)

    def load(self, source: Weights) -> str:
        """Overwrites the weights, and returns the hash of what it then reads back."""

        def loaded(name: str, number: int) -> Array:
            self._write(name, number, on_host(source.chunk(name, number)))
            return self.chunk(name, number)

        self._synchronize()
        return hash_chunks(self, loaded)

    def apply(self, patch: Patch) -> None:
        """Writes the elements that a patch changes. On `PatchError` it has written none.

        Raises `CorruptStateError` if what it then reads back is not the patch's result.
        """

        def patched(name: str, number: int) -> Array:
            if block := match.block(name, number):
                old = self.chunk(name, number)
                self._write(name, number, decode_block(patch.directory.codec, self.specs[name].dtype, old, block))
            return self.chunk(name, number)

        self._synchronize()
        check_patch(patch, self, match := TensorMatch(patch, self))
        if not match.is_result(hash_tree(self, patched)):
            raise CorruptStateError("the weights")

    def _write(self, name: str, number: int, change: ChunkEntries | Array) -> None:
        indices, bits = change if isinstance(change, ChunkEntries) else (None, change)
        (tensor, places), values = self._locate(name, number, indices), torch.from_numpy(bits)
        with self._device_access, torch.inference_mode():  # the only mode in which a server's tensors can be written
            tensor[places] = values.view(self.specs[name].dtype).to(tensor.device).to(tensor.dtype)

    def _locate(
        self, name: str, number: int, indices: Array | None = None
    ) -> tuple[Tensor, tuple[Tensor | slice, ...]]:
        """Returns a tensor and the index of a chunk's elements in it, or of some of them."""
        tensor, length = self._tensors[name], CHUNK_BYTES // self.specs[name].dtype.itemsize
        start, end = number * length, min((number + 1) * length, tensor.numel())
        if tensor.is_contiguous():
            tensor = tensor.view(-1)
            if indices is None:
                return tensor, (slice(start, end),)
        flat = np.arange(start, end) if indices is None else start + indices.astype(np.int64)
        return tensor, tuple(map(torch.from_numpy, np.unravel_index(flat, tensor.shape)))

    def _synchronize(self) -> None:
        """Waits for the engine's streams, which the worker threads do not wait for."""
        for device in self._accelerators:
            torch.accelerator.synchronize(device)

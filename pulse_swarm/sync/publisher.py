"""The sending side of PULSESync: compares two versions of the weights, and writes the patch."""

from collections.abc import Callable
from io import BytesIO
from typing import get_args

from torch.nn import Module

from pulse_swarm.sync.binding import tensors_named, tensors_of
from pulse_swarm.sync.chunks import ChunkId, UndoLog, diff, on_host
from pulse_swarm.sync.codecs import Codec, encode_block
from pulse_swarm.sync.hashing import HashTree, Progress, digest, hash_chunks
from pulse_swarm.sync.modules import state_of, ties_in
from pulse_swarm.sync.patch import PatchWriter
from pulse_swarm.sync.sharded import is_sharded, on_first_rank
from pulse_swarm.sync.tensors import InMemory, State, Weights, check_same_specs, copy_of, map_chunks


class Publisher:
    """Turns each new version of a module, or of a mapping of tensors, into a patch against the version before.

    It keeps its own copy. A module's tensors have the names that its `save_pretrained` writes. `compact` patches are
    the smallest. `fast` ones take less time where a large share of the weights change.

    With a model that FSDP2 has sharded, every rank makes each call and gets the same result. Only the first has a copy.
    """

    def __init__(self, state: Module | State, *, codec: Codec = "compact") -> None:
        if codec not in get_args(Codec):
            raise ValueError(f"there is no codec {codec!r}; use {' or '.join(get_args(Codec))}")
        self._codec = codec
        self._hash = on_first_rank(state, self._start) if is_sharded(state) else self._start(state)

    @property
    def hash(self) -> str:
        """The weights hash of the version published last."""
        return self._hash

    def publish(self, new_state: Module | State) -> bytes:
        """Returns the patch to the weights as they are now.

        Raises `PatchError`, and stays as it was, if names, dtypes or shapes have changed.
        """
        if not is_sharded(new_state):
            return self._publish(new_state)[1]
        self._hash, patch = on_first_rank(new_state, self._publish)
        return patch

    def _start(self, state: Module | State) -> str:
        self._copy = copy_of(tensors_of(state))
        self._ties = ties_in(state_of(state)) if isinstance(state, Module) else {}
        return hash_chunks(self._copy)

    def _publish(self, new_state: Module | State) -> tuple[str, bytes]:
        tensors = tensors_named(new_state, self._copy.specs.keys(), self._ties)
        new, patch = InMemory(tensors), BytesIO()
        tied_alike = new.first == self._copy.first
        with UndoLog() as undo_log:
            in_place = undo_log if tied_alike else None
            result = write_patch(self._copy, self._hash, new, self._codec, patch.write, in_place)
            self._copy, self._hash = self._copy if tied_alike else copy_of(tensors), result
        return result, patch.getvalue()


def write_patch(
    old: Weights,
    old_hash: str | None,
    new: Weights,
    codec: Codec,
    write: Callable[[bytes], object],
    undo_log: UndoLog | None = None,
    advance: Progress | None = None,
) -> str:
    """Writes the patch in one pass, and returns the new weights hash. With an `undo_log`, it also updates `old`."""
    check_same_specs(old.specs, new.specs.items(), "the old weights", "the new weights")
    twins = {name: first for name, first in old.first.items() if name != first == new.first[name]}
    writer = PatchWriter(write)
    old_leaves: dict[ChunkId, bytes] = {}
    new_leaves: dict[ChunkId, bytes] = {}

    def work(chunk_id: ChunkId) -> tuple[bytes, int]:
        before, after = old.chunk(*chunk_id), new.chunk(*chunk_id)
        changes, after = diff(before, after), on_host(after)
        new_leaves[chunk_id] = digest(after)
        if old_hash is None:
            old_leaves[chunk_id] = digest(before)
        if not len(changes.indices):
            return b"", after.nbytes
        block = encode_block(codec, old.specs[chunk_id[0]].dtype, on_host(before), after, changes)
        if undo_log:
            undo_log.write(before, changes)
        return block, after.nbytes

    def take(result: tuple[bytes, int]) -> None:
        writer.add(result[0])
        if advance:
            advance(result[1])

    map_chunks(work, old, (name for name in old.specs if name not in twins), take)
    new_hash = HashTree(new.specs, new.first, new_leaves).root
    writer.finish(codec, old_hash or HashTree(old.specs, old.first, old_leaves).root, new_hash, old.specs, twins)
    return new_hash

"""The ranks that torchrun has started: their collectives, and the votes that keep those from ever hanging.

A collective waits for all ranks, so one that has run out of memory, or of work, would hang the others.
So in `in_lockstep`, each collective comes after a vote on the host, in which such a rank says so.
"""

import atexit
import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from enum import IntEnum
from typing import Any, NamedTuple, TypeVar

import psutil
import torch
import torch.distributed as dist
from torch import Tensor

from pulse_swarm.errors import NotFiniteError, UserError
from pulse_swarm.model.devices import computes_in_bf16, is_out_of_memory
from pulse_swarm.model.ranks import Ranks, Reduction

Result = TypeVar("Result")

# A rank waits for rank 0 for as long as a run is paused. One that has died is noticed at once, by its closed sockets.
TIMEOUT = timedelta(days=3650)

# gloo's threads take the GIL to free a collective's tensors, and abort the process if Python is shutting down by then.
# `destroy_process_group` does not join them while a device mesh exists, so a rank leaves the GIL free before it exits.
EXIT_SECONDS = 0.5

_OPERATIONS = {"sum": dist.ReduceOp.SUM, "min": dist.ReduceOp.MIN, "max": dist.ReduceOp.MAX}


class RankLostError(UserError):
    """Another rank's process has ended."""

    def __init__(self) -> None:
        super().__init__(
            "Another rank of this trainer has ended, so it cannot go on or save. Run the same command to resume "
            "from its last checkpoint. No round is lost."
        )


class AbandonedError(UserError):
    """Another rank has given up the present job: rank 0 because it is stopping, or any because of a bug."""

    def __init__(self) -> None:
        super().__init__("Another rank of this trainer has failed, with the error above.")


class _Failure(IntEnum):
    NONE = 0
    OUT_OF_MEMORY = 1
    NOT_FINITE = 2
    OTHER = 3

    @classmethod
    def of(cls, error: Exception) -> "_Failure":
        if is_out_of_memory(error):
            return cls.OUT_OF_MEMORY
        return cls.NOT_FINITE if isinstance(error, NotFiniteError) else cls.OTHER


class _VotedFailureError(Exception):
    """Unwinds a pass in which another rank has failed."""


class _Vote(NamedTuple):
    """One rank's state, or the maximum of all ranks'."""

    failure: int = _Failure.NONE
    is_busy: int = False
    is_done: int = False


class RankGroup(Ranks):
    """This process among those that torchrun has started on one machine."""

    def __init__(self, device: torch.device) -> None:
        loopback = next(name for name in psutil.net_if_addrs() if name in ("lo", "lo0"))
        for library in ("GLOO", "NCCL"):
            os.environ.setdefault(f"{library}_SOCKET_IFNAME", loopback)
        if device.type == "cuda":
            torch.cuda.set_device(device)
        dist.init_process_group("nccl" if device.type == "cuda" else "gloo", timeout=TIMEOUT)
        atexit.register(time.sleep, EXIT_SECONDS)
        self.device, self.rank, self.count = device, dist.get_rank(), dist.get_world_size()
        self._commands, self._votes = (dist.new_group(backend="gloo", timeout=TIMEOUT) for _ in range(2))
        self._is_in_lockstep = self._is_broken = False
        self._is_in_step = True
        is_card = device.type == "cuda"
        self.free_gpu_memory = self._least(torch.cuda.mem_get_info(device)[0]) if is_card else None
        """Of the card that has the least."""
        self.has_bf16 = bool(self._least(computes_in_bf16(device)))

    def all_reduce(self, tensor: Tensor, reduction: Reduction = "sum") -> Tensor:
        with self.collective():
            dist.all_reduce(tensor, _OPERATIONS[reduction])
        return tensor

    def broadcast(self, tensor: Tensor) -> Tensor:
        with self.collective():
            dist.broadcast(tensor, 0)
        return tensor

    def _least(self, value: int) -> int:
        with self._noticing_loss():
            dist.all_reduce(values := torch.tensor([int(value)]), dist.ReduceOp.MIN, self._votes)
        return int(values)

    def share(self, message: bytes = b"") -> bytes:
        """Returns rank 0's message. The other ranks wait here between jobs."""
        with self._noticing_loss():
            dist.broadcast(length := torch.tensor([len(message)]), 0, self._commands)
            content = bytearray(message or int(length))
            if content:
                dist.broadcast(torch.frombuffer(content, dtype=torch.uint8), 0, self._commands)
        return bytes(content)

    @contextmanager
    def job(self, message: bytes) -> Iterator[None]:
        """Announces rank 0's next job. After an error that the other ranks have not had, they cannot be told more."""
        self.share(message)
        self._is_in_step = False
        yield
        self._is_in_step = True

    def close(self) -> None:
        """Dismisses the other ranks. If they are in the middle of a job, they end when this process does."""
        if self._is_in_step:
            self.share(b"")

    @contextmanager
    def collective(self) -> Iterator[None]:
        """Enters the block once all ranks have reached it."""
        while self._is_in_lockstep and self._agree(_Vote(is_busy=True)).is_done:
            pass  # a rank that was done has begun a filler pass, and votes again at its first collective
        with self._noticing_loss():
            yield

    def in_lockstep(self, model: Any, work: Callable[[], Result], filler: Callable[[], object] | None = None) -> Result:
        self._is_in_lockstep, self._is_in_step = True, False
        try:
            result = work()
            while self._agree(_Vote(is_done=True)).is_busy:
                assert filler, "the ranks have made different calls"
                filler()
            return result
        except _VotedFailureError as voted:
            failure, self._is_in_step = voted.args[0], True
        except Exception as error:  # every failure has to reach the other ranks
            failure, self._is_in_step = self._vote(_Vote(own := _Failure.of(error))).failure, True
            if failure == own:
                raise
        finally:
            self._is_in_lockstep = False
            model.zero_grad()  # of what is gathered now, which a pass that was cut short leaves behind
            model.reset_iter_state()
        if failure == _Failure.OUT_OF_MEMORY:
            raise torch.OutOfMemoryError("another rank has run out of memory")
        raise NotFiniteError if failure == _Failure.NOT_FINITE else AbandonedError

    def _agree(self, own: _Vote) -> _Vote:
        if (vote := self._vote(own)).failure:
            raise _VotedFailureError(vote.failure)
        return vote

    def _vote(self, own: _Vote) -> _Vote:
        with self._noticing_loss():
            dist.all_reduce(votes := torch.tensor(own, dtype=torch.int64), dist.ReduceOp.MAX, self._votes)
        return _Vote(*votes.tolist())

    @contextmanager
    def _noticing_loss(self) -> Iterator[None]:
        if self._is_broken:
            raise RankLostError
        try:
            yield
        except RuntimeError as error:  # gloo has no class of its own for a closed connection
            self._is_broken = True
            raise RankLostError from error

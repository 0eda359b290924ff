"""Running under torchrun, as one of several ranks that together are one trainer."""

import os
import signal
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, NamedTuple

import psutil

from pulse_swarm.cli.process import start_collecting_garbage
from pulse_swarm.errors import UserError
from pulse_swarm.heap import trim_heap

if TYPE_CHECKING:
    from pulse_swarm.train.fsdp.group import RankGroup


class Launch(NamedTuple):
    """This process's place among those that torchrun has started. Without torchrun it is rank 0 of 1."""

    rank: int = 0
    ranks: int = 1

    @classmethod
    def read(cls, role: str, device: str) -> "Launch":
        """Reads torchrun's variables. Raises `UserError` for what several ranks cannot do."""
        if "TORCHELASTIC_RUN_ID" not in os.environ or (ranks := int(os.environ["WORLD_SIZE"])) == 1:
            return cls()
        if role != "trainer":
            raise UserError("torchrun is for trainers. Start a rollout node for each card, with --device cuda:N.")
        if int(os.environ["LOCAL_WORLD_SIZE"]) != ranks:
            raise UserError("A trainer's ranks must be on one machine. Start a trainer on each, without --nnodes.")
        if device not in ("auto", "cpu", "cuda"):
            raise UserError("Under torchrun, --device is auto, cpu or cuda. CUDA_VISIBLE_DEVICES chooses the cards.")
        return cls(int(os.environ["RANK"]), ranks)

    @property
    def threads(self) -> int | None:
        """A rank's share of the cores. torchrun would leave each with one thread."""
        return max(1, (psutil.cpu_count(logical=False) or 1) // self.ranks) if self.ranks > 1 else None

    def join(self, device: str) -> "RankGroup":
        """Connects to the other ranks."""
        import torch
        from torch.distributed.fsdp import FSDPModule

        from pulse_swarm.train.fsdp.group import RankGroup

        if not hasattr(FSDPModule, "reset_iter_state"):
            raise UserError(f"Several ranks need PyTorch 2.13 or later, and this is {torch.__version__}.")
        cards = 0 if device == "cpu" else torch.cuda.device_count()
        if cards < self.ranks and (cards or device == "cuda"):
            raise UserError(
                f"Each rank needs a card of its own: --nproc-per-node is {self.ranks}, and there are {cards}."
            )
        return RankGroup(torch.device("cuda", self.rank) if cards else torch.device("cpu"))

    @contextmanager
    def leading(self, device: str) -> Iterator["RankGroup | None"]:
        """Yields rank 0's group, if there are other ranks, and dismisses those at the end."""
        group = self.join(device) if self.ranks > 1 else None
        try:
            yield group
        finally:
            with suppress(UserError):
                if group:
                    group.close()

    def follow(self, device: str) -> None:
        """Works for rank 0 until that ends. torchrun passes a signal to every rank, and rank 0 needs them to save."""
        from pulse_swarm.train.fsdp.rank import follow

        group = self.join(device)
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            signal.signal(number, signal.SIG_IGN)
        start_collecting_garbage()
        follow(group, trim_heap)

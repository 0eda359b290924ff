"""Measures this machine's free memory and disk, and compares them with what a role needs."""

import shutil
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

import psutil

from pulse_swarm.config.planner import NO_FLAGS, MemoryFlags, plan_memory
from pulse_swarm.config.resources import PROCESS_BYTES, MemoryEstimate, MemoryPlan
from pulse_swarm.monitor.format import size


@dataclass(frozen=True)
class Machine:
    """A machine's free memory and disk, in bytes. What this process and its state folder use counts as free."""

    memory: int
    disk: int
    gpu_memory: int | None = None
    flags: MemoryFlags = NO_FLAGS

    @classmethod
    def probe(cls, device: str, folder: Path, max_disk: int | None = None) -> Self:
        """Measures this machine. The state folder need not exist yet."""
        import torch

        held = [path for pattern in ("blobs/*", "*.safetensors") for path in folder.glob(pattern)]
        disk = shutil.disk_usage(existing_part(folder)).free + sum(path.stat().st_size for path in held)
        gpu_memory = torch.cuda.mem_get_info(device)[0] if device.startswith("cuda") else None
        return cls(int(available_memory() + own_memory()), min(disk, max_disk or disk), gpu_memory)

    def with_ranks(self, ranks: int, gpu_memory: int | None) -> Self:
        """Returns the machine as several ranks have it, given their smallest card. They have all started."""
        return replace(self, memory=int(self.memory + (ranks - 1) * PROCESS_BYTES), gpu_memory=gpu_memory)

    @property
    def device_memory(self) -> int:
        return self.memory if self.gpu_memory is None else self.gpu_memory

    def plan(self, needs: MemoryEstimate) -> MemoryPlan:
        return plan_memory(needs, self.memory, self.gpu_memory, self.flags)

    def wanted(self, needs: MemoryEstimate) -> int:
        """Returns how many bytes of `device_memory` the role would use."""
        return needs.cpu_memory(self.plan(needs)) if self.gpu_memory is None else needs.gpu_memory(self.plan(needs))

    def shortage(self, needs: MemoryEstimate) -> str | None:
        """Returns a sentence on what the role lacks here, or None if it fits."""
        wants = [("memory", self.wanted(needs), self.memory), ("disk", needs.least_disk, self.disk)]
        if self.gpu_memory is not None:
            host_memory = needs.host_memory(self.plan(needs).placement)
            wants[:1] = ("GPU memory", self.wanted(needs), self.gpu_memory), ("memory", host_memory, self.memory)
        who = "A trainer" if needs.role == "trainer" else "A rollout node"
        for what, wanted, free in wants:
            if wanted > free:
                return f"{who} of this run needs {size(wanted)} of {what}, and {size(free)} is free here."
        return None

    def advice(self, needs: MemoryEstimate) -> str:
        """Returns what to try when the role does not fit."""
        rollout = replace(needs, role="rollout", ranks=1)
        if needs.role == "trainer" and not self.shortage(rollout):
            return f"Use --role rollout, which fits: it needs {size(self.wanted(rollout))} of memory."
        if self.gpu_memory is not None and not replace(self, gpu_memory=None).shortage(replace(needs, bf16=False)):
            return "It fits with --device cpu, which is far slower."
        if needs.role == "trainer":
            return f"Even --role rollout does not fit. {self.shortage(rollout)}"
        return "No role needs less."


def existing_part(folder: Path) -> Path:
    return next(path for path in (folder.absolute(), *folder.absolute().parents) if path.exists())


def available_memory() -> float:
    """Returns the free memory in bytes, within the limit of a container's control group."""
    limits = [float(psutil.virtual_memory().available)]
    for path in ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"):
        with suppress(OSError, ValueError):
            limits.append(float(Path(path).read_text()) - own_memory())
    return min(limits)


def own_memory() -> int:
    return psutil.Process().memory_info().rss

"""What this machine has free, held against what a role needs."""

import shutil
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

from pulse_swarm.cli.memory import available_memory, own_memory
from pulse_swarm.needs import Needs
from pulse_swarm.wording import size


@dataclass(frozen=True)
class Machine:
    """In bytes. What this process and its state folder have taken already counts as free."""

    memory: int
    disk: int
    gpu_memory: int | None = None

    @classmethod
    def probe(cls, device: str, folder: Path, max_disk: int | None = None) -> Self:
        """The folder need not exist yet."""
        import torch

        held = [path for pattern in ("blobs/*", "*.safetensors") for path in folder.glob(pattern)]
        disk = shutil.disk_usage(existing_part(folder)).free + sum(path.stat().st_size for path in held)
        gpu_memory = torch.cuda.mem_get_info(device)[0] if device.startswith("cuda") else None
        return cls(int(available_memory() + own_memory()), min(disk, max_disk or disk), gpu_memory)

    @property
    def device_memory(self) -> int:
        return self.memory if self.gpu_memory is None else self.gpu_memory

    def wanted(self, needs: Needs) -> int:
        """Of `device_memory`."""
        if self.gpu_memory is not None:
            return needs.least_gpu_memory
        return max(needs.least_memory, min(needs.memory, self.memory))

    def shortage(self, needs: Needs) -> str | None:
        wants = [("disk", needs.least_disk, self.disk)]
        if self.gpu_memory is None:
            wants += [("memory", needs.least_memory, self.memory)]
        else:
            wants += [
                ("memory", needs.host_memory, self.memory),
                ("GPU memory", needs.least_gpu_memory, self.gpu_memory),
            ]
        who = "A trainer" if needs.role == "trainer" else "A rollout node"
        for what, wanted, free in reversed(wants):
            if wanted > free:
                return f"{who} of this run needs {size(wanted)} of {what}, and {size(free)} is free here."
        return None

    def advice(self, needs: Needs) -> str:
        """For a role that does not fit."""
        rollout = replace(needs, role="rollout")
        if needs.role == "trainer" and not self.shortage(rollout):
            return f"Use --role rollout, which fits: it needs {size(self.wanted(rollout))} of memory."
        if self.gpu_memory is not None and not replace(self, gpu_memory=None).shortage(needs):
            return "It fits with --device cpu, which is far slower."
        if needs.role == "trainer":
            return f"Even --role rollout does not fit. {self.shortage(rollout)}"
        return "No role needs less."


def existing_part(folder: Path) -> Path:
    return next(path for path in (folder.absolute(), *folder.absolute().parents) if path.exists())

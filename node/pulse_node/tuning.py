"""A volunteer's choices of how to compute. None of them changes a result by more than rounding."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import torch

from pulse_swarm.cli.memory import available_memory
from pulse_swarm.needs import Needs
from pulse_swarm.rl.budget import Budget

# Training takes 20 bytes a parameter and the outer state 12 more. The rest is room for activations.
ROOMY_GPU_BYTES_PER_PARAMETER = 48


@dataclass(frozen=True)
class Tuning:
    micro_batch_tokens: int | None = None
    gradient_checkpointing: bool = False
    outer_state_on_host: bool = False
    warn: Callable[[str], None] = lambda _: None
    """Any thread may call it."""
    dtype: Literal["auto", "float32", "bfloat16"] = "auto"

    @property
    def bf16(self) -> bool | None:
        """Whether to compute in BF16. None leaves it to the device."""
        return None if self.dtype == "auto" else self.dtype == "bfloat16"

    def budget(self, needs: Needs, device: torch.device) -> Budget:
        """Call before the model is loaded. A GPU starts at full size, since it says when it runs out."""
        tokens, samples = needs.batch_sizes(available_memory() - needs.least_memory if device.type == "cpu" else 1e30)
        return Budget(self.micro_batch_tokens or tokens, self.gradient_checkpointing, samples, self.warn)

    def home_of_outer_state(self, parameters: int, device: torch.device) -> torch.device:
        """A GPU that has no room to spare leaves `theta`, momentum and the residual in host memory."""
        has_room = (
            device.type == "cuda" and torch.cuda.mem_get_info(device)[0] >= ROOMY_GPU_BYTES_PER_PARAMETER * parameters
        )
        return device if has_room and not self.outer_state_on_host else torch.device("cpu")


UNTUNED = Tuning()

"""Choosing a device, and what to compute in there."""

from typing import Literal

import torch

from pulse_swarm.errors import UserError

DtypeChoice = Literal["auto", "float32", "bfloat16"]


def choose_device(name: str) -> torch.device:
    """Returns the device that --device names."""
    gpus = [kind for kind, backend in (("cuda", torch.cuda), ("mps", torch.mps)) if backend.is_available()]
    if name == "auto":
        return torch.device(gpus[0] if gpus else "cpu")
    available = ["cpu", *gpus, *(f"cuda:{index}" for index in range(torch.cuda.device_count()))]
    if name not in available:
        raise UserError(f"There is no device {name!r} here. Use --device with one of: auto, {', '.join(available)}.")
    return torch.device(name)


def computes_in_bf16(device: torch.device | str, choice: DtypeChoice = "auto") -> bool:
    """Returns whether --dtype means BF16 here. `auto` does on a GPU that has it."""
    device = torch.device(device)
    if choice == "float32" or device.type != "cuda":
        return choice == "bfloat16" or (choice == "auto" and device.type == "mps")
    with torch.cuda.device(device):
        has_bf16 = bool(torch.cuda.is_bf16_supported(including_emulation=False))
    if choice == "bfloat16" and not has_bf16:
        raise UserError(f"The {torch.cuda.get_device_name(device)} has no BF16. Leave out --dtype, for FP32.")
    return has_bf16


def is_out_of_memory(error: Exception) -> bool:
    """Recognises a failed allocation. PyTorch raises a plain `RuntimeError` for one on a CPU or an Apple GPU."""
    is_said = any(words in str(error) for words in ("can't allocate memory", "MPS backend out of memory"))
    return is_said or isinstance(error, MemoryError | torch.OutOfMemoryError)


def release_cached_memory() -> None:
    """Returns the GPU memory that PyTorch holds for later tensors."""
    torch.cuda.empty_cache()
    if torch.mps.is_available():
        torch.mps.empty_cache()

"""Whether Triton's kernels run on a device. Triton needs a C compiler at run time, which many machines lack."""

from functools import cache
from importlib import import_module

import torch


def runs_triton(device: torch.device) -> bool:
    return device.type == "cuda" and problem_with_triton(device) is None


def fallback_notice(device: torch.device) -> str | None:
    """Returns what to tell the user if a CUDA device has to do with the reference kernels."""
    if device.type != "cuda" or not (problem := problem_with_triton(device)):
        return None
    return (
        f"Triton does not run here, so slower PyTorch kernels stand in. It needs a C compiler, such as gcc: {problem}"
    )


@cache
def problem_with_triton(device: torch.device) -> str | None:
    """Launches a kernel on a CUDA device, and returns why that failed, if it did."""
    zeros = torch.zeros(8, dtype=torch.int16, device=device)
    ones = torch.ones_like(zeros)
    try:
        import_module("pulse_kernels.gpu").diff(zeros, ones)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # from the import, the compiler, the assembler or the driver, with no common class
        return str(error).partition("\n")[0] or type(error).__name__
    return None

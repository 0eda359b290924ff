"""Times the kernels against their PyTorch reference, on a GPU if there is one. Needs only torch, numba and triton."""

import threading
from collections.abc import Callable
from functools import partial
from types import ModuleType

import torch

import pulse_kernels
from pulse_kernels import Gate, Nesterov, reference
from timing import print_machine, print_table, race

ELEMENTS = 135_000_000
TURNS = 5
GATE, OUTER = Gate(reach=1e-5, quantum=2.0**-20), Nesterov(scale=2.0**-21, rate=0.7, momentum=0.9)
SAMPLE_SECONDS = 0.001


def passes(device: str) -> dict[str, Callable[[ModuleType], object]]:
    """Returns each pass as a call, on weights and pseudo-gradients sized so that about 1% of entries pass the gate."""
    theta = torch.randn(ELEMENTS, device=device).mul_(0.15).bfloat16().float()
    local = torch.randn_like(theta).mul_(5e-6).add_(theta)
    error_buffer, moving = torch.zeros_like(theta), theta.to("cpu", copy=True)  # the outer step is on the host
    momentum, weights = torch.zeros_like(moving), moving.bfloat16()
    total = pulse_kernels.gate(theta, local, error_buffer, GATE).to("cpu")
    old, new = (tensor.bfloat16().view(torch.int16) for tensor in (theta, local))
    changes, target = pulse_kernels.diff(old, new), old.clone()
    print(f"{ELEMENTS:,} weights, of which {len(total.indices) / ELEMENTS:.2%} pass the gate\n")
    return {
        "clearing": lambda _: error_buffer.zero_(),
        "gate": lambda kernels: kernels.gate(theta, local, error_buffer, GATE),
        "outer step": lambda kernels: kernels.outer_step(moving, momentum, weights, total, OUTER),
        "diff": lambda kernels: kernels.diff(old, new),
        "apply": lambda kernels: kernels.apply(target, changes),
    }


def extra_bytes(work: Callable[[], object]) -> int:
    """Measures the peak memory that `work` allocates, its result included."""
    if torch.cuda.is_available():
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        work()
        return torch.cuda.max_memory_allocated() - before
    import psutil

    process, thread = psutil.Process(), threading.Thread(target=work)
    before = peak = process.memory_info().rss
    thread.start()
    while thread.is_alive():
        peak = max(peak, process.memory_info().rss)
        thread.join(SAMPLE_SECONDS)
    return peak - before


def measure() -> list[list[str]]:
    torch.manual_seed(0)
    kernels = passes("cuda" if torch.cuda.is_available() else "cpu")
    backends = {"ours": pulse_kernels, "reference": reference}
    work = {f"{who} {name}": partial(run, module) for who, module in backends.items() for name, run in kernels.items()}
    seconds, memory = race(work, TURNS), {name: extra_bytes(run) for name, run in work.items()}
    rows = []
    for names in (["gate"], ["outer step"], ["gate", "outer step"], ["diff"], ["apply"]):
        ours, theirs = (sum(seconds[f"{who} {name}"] for name in names) for who in backends)
        held = (f"{max(memory[f'{who} {name}'] for name in names) / 1e6:,.0f}" for who in backends)
        rows.append([" + ".join(names), f"{ours * 1e3:,.1f}", f"{theirs * 1e3:,.1f}", f"{theirs / ours:.1f}x", *held])
    return rows


def main() -> None:
    print_machine()
    print_table(["", "Ours, ms", "PyTorch, ms", "Faster", "Ours, extra MB", "PyTorch, extra MB"], measure())


if __name__ == "__main__":
    main()

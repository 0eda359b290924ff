"""A trainer's share of a card, without a card: the real step runs on fake tensors, and their bytes are counted.

Fake tensors have shapes and no memory. So this sees every tensor of the step, but no workspace of a CUDA kernel.
"""

import weakref
from collections.abc import Iterable
from dataclasses import replace
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from pulse_kernels import inference, optimizer
from pulse_swarm.config.planner import plan_memory
from pulse_swarm.config.resources import LEANEST, MemoryEstimate, MemoryPlan
from pulse_swarm.config.settings import GrpoSettings, Settings
from pulse_swarm.model import packed_attention
from pulse_swarm.train.backend import train_step
from shapes import TARGETS, Pc, describe, needs_of, random_backend, random_groups
from timing import print_table

LENGTHS = 1024, 4096, 16384


class Allocations(TorchDispatchMode):
    """Counts the bytes of the live tensors that were made in its block. It makes up the values that are read."""

    def __init__(self, known: Iterable[torch.Tensor]) -> None:
        super().__init__()
        self.live = self.peak = 0
        self._seen = weakref.WeakSet(tensor.untyped_storage() for tensor in known)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (torch.ops.aten._local_scalar_dense.default, torch.ops.aten.equal.default):
            return 1.0 if func is not torch.ops.aten.equal.default and args[0].is_floating_point() else True
        result = func(*args, **kwargs or {})
        for storage in (each.untyped_storage() for each in tree_leaves(result) if isinstance(each, torch.Tensor)):
            if storage not in self._seen:
                self._seen.add(storage)
                self.live += storage.nbytes()
                weakref.finalize(storage, self._release, storage.nbytes())
        self.peak = max(self.peak, self.live)
        return result

    def _release(self, size: int) -> None:
        self.live -= size


def traced_bytes(name: str, needs: MemoryEstimate, plan: MemoryPlan) -> int:
    """Returns the most bytes of tensors on the card during one step."""
    in_place = SimpleNamespace(adam_step=lambda *_: None, accumulate=lambda *_: None)  # as Triton's kernels are
    with (
        patch.object(optimizer, "cpu", in_place),
        patch.object(inference, "cpu", inference.reference),
        patch.dict(packed_attention.BLOCK_TOKENS, cpu=packed_attention.BLOCK_TOKENS["cuda"]),
        FakeTensorMode(allow_non_fake_inputs=True),
    ):
        backend = random_backend(name, torch.device("cpu"), plan, needs.bf16)
        vars(backend.policy).update(takes_our_attention=True, _is_head_last=True)  # as their probes find of Qwen2
        weights, on_host = list(backend.policy.model.parameters()), list(backend.gradients._offloaded.values())
        state = [
            each for tensors in (backend.master_weights.low_bits, *backend.adam.moments.values()) for each in tensors
        ]
        with Allocations([*weights, *state, *on_host]) as allocations:
            train_step(backend, random_groups(needs.settings.grpo))
    return allocations.peak + sum(each.nbytes for each in weights + state * (not plan.placement.optimizer_on_host))


def gigabytes(*sizes: float) -> list[str]:
    return [f"{size / 1e9:.1f}" for size in sizes]


def main() -> None:
    rows = []
    for name, pc, bf16 in (*((name, pc, True) for name, pc in TARGETS.items()), ("1.5B", Pc(16, 64), False)):
        plan = plan_memory(needs := needs_of(name, Settings(), bf16), *pc.free)
        estimate = needs.device_tensors(replace(plan, samples=1))
        sizes = traced_bytes(name, needs, plan), estimate, needs.gpu_memory(plan), needs.host_memory(plan.placement)
        rows.append([name + ", FP32" * (not bf16), f"{pc.card} and {pc.host}", describe(plan), *gigabytes(*sizes)])
    print_table(["Model", "Card and host, GB", "On the host", "Traced", "Estimated", "With spare", "Host"], rows)

    rows = []
    for length in LENGTHS:
        settings = Settings(grpo=GrpoSettings(prompts_per_step=1, num_generations=2, max_completion_length=length))
        needs, plan = needs_of("1.5B", settings), MemoryPlan(LEANEST, length, 1)
        rows.append([f"{length:,}", *gigabytes(traced_bytes("1.5B", needs, plan), needs.device_tensors(plan))])
    print_table(["Tokens in a completion, 1.5B", "Traced", "Estimated"], rows)


if __name__ == "__main__":
    main()

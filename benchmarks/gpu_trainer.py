"""One line on a trainer's step on this machine's device, for gpu_check.py. Usage: gpu_trainer.py SHAPE ours|trl.

Both take the default batch of made-up samples, and the second step is timed. Ours may use no more of the card than its
target has. TRL's `GRPOTrainer` may use all of it, with BF16 weights and moments and gradient checkpointing.
"""

import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import torch

from pulse_swarm.config.machine import available_memory
from pulse_swarm.config.planner import plan_memory
from pulse_swarm.config.settings import GrpoSettings, Settings
from pulse_swarm.model.devices import choose_device, computes_in_bf16
from pulse_swarm.model.tiny import write_tiny_model
from pulse_swarm.train.backend import train_step
from shapes import TARGETS, Pc, describe, needs_of, random_backend, random_groups, random_model

STEPS = 2
DEVICE = choose_device("auto")
BF16 = computes_in_bf16(DEVICE)


def now() -> float:
    if DEVICE.type != "cpu":
        torch.accelerator.synchronize()
    return time.perf_counter()


def ours(name: str, grpo: GrpoSettings) -> tuple[list[float], str]:
    """Returns when each step ended, and how the step was planned."""
    host, card = TARGETS.get(name, Pc(8, 32)).free
    if DEVICE.type == "cuda":
        free, total = torch.cuda.mem_get_info()
        torch.cuda.set_per_process_memory_fraction((card := min(card, free)) / total)
    plan = plan_memory(needs := needs_of(name, Settings(grpo=grpo), BF16), host, card)
    offloaded = (
        needs.host_memory(plan.placement) - (4 + 4 * plan.placement.outer_on_host) * needs.shape.parameters
    )  # a step needs no outer state
    if needs.gpu_memory(plan) > card or offloaded > available_memory():
        raise MemoryError
    backend, groups, times = random_backend(name, DEVICE, plan, BF16), random_groups(grpo), []
    for _ in range(STEPS):
        if train_step(backend, groups).is_skipped:
            sys.exit("Its gradient is not finite.")
        times.append(now())
    retried = f", then {backend.policy.limits.tokens:,} after running out" * (
        backend.policy.limits.tokens < plan.tokens
    )
    return times, f"estimated {needs.gpu_memory(plan) / 1e9:.1f} GB; on the host: {describe(plan)}{retried}"


def trl(name: str, grpo: GrpoSettings) -> tuple[list[float], str]:
    from datasets import Dataset
    from transformers import AutoTokenizer, TrainerCallback
    from trl import GRPOConfig, GRPOTrainer

    pairs = [(group.prompt, each.tokens) for group in random_groups(grpo) for each in group.completions]
    prompts, completions = (torch.tensor(column, device=DEVICE) for column in zip(*pairs, strict=True))
    times: list[float] = []

    class Clock(TrainerCallback):
        def on_step_end(self, *_: object, **__: object) -> None:
            times.append(now())

    class WithoutSampling(GRPOTrainer):
        def _generate_and_score_completions(self, inputs: Any) -> dict[str, Any]:
            batch = {"prompt_ids": prompts, "completion_ids": completions}
            masks = {key.replace("ids", "mask"): torch.ones_like(ids) for key, ids in batch.items()}
            tokens = torch.tensor(completions.numel(), device=DEVICE)
            return batch | masks | {"advantages": torch.randn(len(pairs), device=DEVICE), "num_items_in_batch": tokens}

    with tempfile.TemporaryDirectory() as folder:
        write_tiny_model(Path(folder))
        config = GRPOConfig(
            folder,
            per_device_train_batch_size=grpo.num_generations,
            gradient_accumulation_steps=grpo.prompts_per_step,
            num_generations=grpo.num_generations,
            max_steps=STEPS,
            use_cpu=DEVICE.type == "cpu",
            bf16=BF16,
            gradient_checkpointing=True,
            save_strategy="no",
            report_to=[],
        )
        WithoutSampling(
            random_model(name, DEVICE, torch.bfloat16 if BF16 else torch.float32),
            lambda completions, **_: [0.0] * len(completions),
            config,
            Dataset.from_list([{"prompt": "1"}] * len(pairs)),
            processing_class=AutoTokenizer.from_pretrained(folder, pad_token="<unknown>"),
            callbacks=[Clock()],
        ).train()
    return times, "no cap"


def main() -> None:
    name, who = sys.argv[1:]
    grpo = GrpoSettings() if name in TARGETS else GrpoSettings(prompts_per_step=2, max_completion_length=16)
    try:
        times, remark = {"ours": ours, "trl": trl}[who](name, grpo)
    except (MemoryError, torch.OutOfMemoryError):
        print("does not fit this machine")
    except ModuleNotFoundError as error:
        print(f"skipped, since {error.name} is not installed")
    else:
        rate = grpo.prompts_per_step * grpo.num_generations * grpo.max_completion_length / (times[-1] - times[-2])
        peak = f"peak {torch.cuda.max_memory_reserved() / 1e9:.1f} GB, " if DEVICE.type == "cuda" else ""
        print(f"{rate:,.0f} completion tokens a second; {peak}{remark}")


if __name__ == "__main__":
    main()

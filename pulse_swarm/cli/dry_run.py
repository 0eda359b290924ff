"""Samples a first batch of a run from its base model, and reports whether the run can learn."""

import random
import time
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from itertools import count
from math import ceil, isnan
from pathlib import Path
from statistics import fmean, pstdev
from typing import Any

import torch
from safetensors.torch import load_file

from pulse_swarm.config.draft import Draft
from pulse_swarm.config.learning_rate import effective_rates, rate_warning
from pulse_swarm.config.model_shape import CONFIG_FILE, ModelShape
from pulse_swarm.config.resources import MemoryEstimate
from pulse_swarm.config.staging import stage_model, staged_reward_process
from pulse_swarm.config.traffic import TrafficEstimate
from pulse_swarm.envs.datasets.cells import as_text
from pulse_swarm.envs.datasets.rows import Row
from pulse_swarm.envs.datasets.table import OnProgress
from pulse_swarm.envs.environment import SingleTurnEnvironment, play, why_unrewarded
from pulse_swarm.envs.groups import Group, failures_in, generated_tokens, parts_in, rewards_in, turns_of
from pulse_swarm.envs.multi_turn import environment_for
from pulse_swarm.envs.reward_workers.process import RewardError
from pulse_swarm.inference.builtin import BuiltinEngine
from pulse_swarm.inference.engine import generate
from pulse_swarm.model.policy import Policy
from pulse_swarm.protocol.manifest import WEIGHTS_FILE

Json = dict[str, Any]

EXAMPLE_PROMPTS = 3
MAX_WITHOUT_SIGNAL = 0.75
MAX_TRUNCATED = 0.5


def try_run(
    draft: Draft, prompts: int, device: torch.device, scratch: Path, say: OnProgress, variables: Collection[str] = ()
) -> Json:
    """Returns what `check --json` prints. `variables` are passed on to the reward code."""
    settings, folder = draft.file.settings(), scratch / "model"
    say("loading the reward functions")
    with staged_reward_process(draft, scratch / "code", variables) as reward_process:
        stage_model(draft, folder, say)
        policy = Policy(folder, device, trainable=False)
        environment = environment_for(
            folder, draft.rows, settings, policy.stop_tokens, reward_process, draft.file.has_own_held_out
        )
        rows = random.Random(settings.seed).sample(environment.training, min(prompts, len(environment.training)))
        job, positions = environment.training_job(rows, settings.seed), count()
        total = job.max_tokens * ceil(len(rows) * job.samples_per_prompt / policy.limits.samples)
        engine = BuiltinEngine(policy, lambda: say("sampling", min(next(positions), total), total))
        play(
            environment, played := list(map(environment.begin, rows, job.split())), lambda jobs: generate(engine, *jobs)
        )
        say("computing rewards")
        completions, began = [each for group in played for each in group.completions], time.monotonic()
        groups = environment.reward(rows, job, completions)
        reward_seconds = time.monotonic() - began
    if not (rewards := rewards_in(groups)):
        raise RewardError(f"No completion got a reward. {why_unrewarded(groups)}")

    parameters = sum(tensor.numel() for tensor in load_file(folder / WEIGHTS_FILE).values())
    shape = ModelShape.of(parameters, (folder / CONFIG_FILE).read_bytes())
    trainer, traffic = MemoryEstimate("trainer", shape, settings), TrafficEstimate.of(parameters, settings)
    download = sum(path.stat().st_size for path in folder.iterdir())
    signal_first = sorted(zip(rows, groups, strict=True), key=lambda pair: not pair[1].has_signal)
    report: Json = {
        "name": settings.name,
        "model": draft.model_name,
        "parameters": parameters,
        "prompts": len(draft.rows),
        "training": len(environment.training),
        "held_out": len(environment.held_out),
        "notes": draft.notes,
        "code_files": list(draft.code),
        "groups": len(groups),
        "samples": len(completions),
        "reward": _spread(rewards),
        "rewards": {name: _spread(part) for name, part in parts_in(groups).items()},
        "unscored": 1 - len(rewards) / len(completions),
        "no_signal": fmean(not group.has_signal for group in groups),
        "truncated": fmean(map(environment.is_truncated, completions)),
        "completion_tokens": fmean(map(generated_tokens, completions)),
        "turns": fmean(len(turns_of(completion)) for completion in completions),
        "tools": {name: value for name, value in groups[0].logged.items() if name.startswith("tools/")},
        "reward_seconds": reward_seconds,
        "step_reward_seconds": reward_seconds * settings.grpo.prompts_per_step / len(groups),
        "allowed_hosts": settings.task.allowed_hosts,
        "examples": [_example(environment, row, group) for row, group in signal_first[:EXAMPLE_PROMPTS]],
        "learning_rate": settings.grpo.learning_rate,
        "effective_learning_rate": effective_rates(settings),
        "roles": {
            "trainer": _costs(trainer, download + draft.rows.size_bytes, traffic.trainer, traffic.trainer),
            "rollout": _costs(replace(trainer, role="rollout"), download, traffic.patch, 2 * traffic.patch),
        },
    }
    return report | {"can_learn": report["no_signal"] < 1, "warnings": list(_warnings(report, draft, groups))}


def _example(environment: SingleTurnEnvironment, row: Row, group: Group) -> Json:
    """Returns a row's prompt and answer, with its group's best completion and its worst."""
    pairs = [pair for pair in zip(group.rewards, group.completions, strict=True) if not isnan(pair[0])]
    pairs.sort(key=lambda pair: -pair[0])
    shown = [
        {"text": environment.reply(row, each), "reward": reward}
        | (
            {"turns": [{"role": role, "text": text} for role, text in turns]}
            if (turns := environment.turns(row, each))
            else {}
        )
        for reward, each in pairs[:1] + pairs[1:][-1:]
    ]
    answer = row.columns.get("answer")
    return {"prompt": row.question, "answer": None if answer is None else as_text(answer), "completions": shown}


def _spread(rewards: Sequence[float]) -> Json:
    return {"mean": fmean(rewards), "std": pstdev(rewards), "min": min(rewards), "max": max(rewards)}


def _costs(needs: MemoryEstimate, download: int, down: int, up: int) -> Json:
    on_gpu = replace(needs, bf16=True)
    return {
        "memory_bytes": needs.cpu_memory(needs.usual_plan),
        "gpu_memory_bytes": on_gpu.gpu_memory(needs.leanest_plan),
        "gpu_host_memory_bytes": on_gpu.host_memory(needs.leanest_plan.placement),
        "disk_bytes": needs.least_disk,
        "download_bytes": download,
        "round_down_bytes": down,
        "round_up_bytes": up,
    }


def _warnings(report: Json, draft: Draft, groups: Sequence[Group]) -> Iterator[str]:
    task, grpo = draft.file.task, draft.file.grpo
    remedy = "Try easier prompts, a stronger model, or a reward that gives partial credit."
    if failures := failures_in(groups):
        cause = why_unrewarded(groups)
        yield f"A reward function failed on {len(failures)} of {report['samples']} completions. {cause}"
    if report["no_signal"] == 1:
        yield f"The run cannot learn from samples like these: no group has two different rewards. {remedy}"
    elif report["no_signal"] > MAX_WITHOUT_SIGNAL:
        yield f"The run will learn slowly: {report['no_signal']:.0%} of groups have no signal. {remedy}"
    if report["truncated"] > MAX_TRUNCATED and (task.require_stop or grpo.max_completion_length > 1):
        yield (
            f"{report['truncated']:.0%} of completions were cut off{', which caps rewards at 0' * task.require_stop}. "
            "Raise grpo.max_completion_length, or ask for short answers."
        )
    if report["step_reward_seconds"] > task.reward_timeout_seconds / 2:
        yield f"A step's rewards take {report['step_reward_seconds']:.0f} s here. Raise task.reward_timeout_seconds."
    if task.tools and not report["tools"].get("tools/call_frequency"):
        yield "No episode called a tool. Show a call in the prompt, or choose a model that was trained to call tools."
    if len(report["rewards"]) < len(task.reward_funcs):
        yield "A reward function returned None for every completion, and is missing above."
    if warning := rate_warning(draft.file, report["parameters"]):
        yield warning
    if not task.held_out:
        yield "No prompts are held out, so nothing will show whether the model improves."

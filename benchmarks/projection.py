"""Larger models on paper: the bytes and seconds that links.py measured for each weight, scaled up."""

from statistics import fmean

import records
from pulse_swarm.config.presets import DEMO_SHAPE
from pulse_swarm.config.resources import TYPICAL_PROMPT_TOKENS
from pulse_swarm.config.settings import Settings
from pulse_swarm.monitor.format import size
from timing import print_table

MODELS = {"1.5B": 1.5e9, "7B": 7e9}
LINKS = {"20 Mbit/s": 20e6, "100 Mbit/s": 100e6}
# Assumed of a volunteer's machine.
GPU_FLOPS = 50e12
CORES = 8


def column(parameters: float) -> dict[str, str]:
    measured, scale, settings = records.steady_links(), parameters / DEMO_SHAPE.parameters, Settings()
    traffic = {role: [scale * way for way in ways] for role, ways in records.bytes_a_round(measured["packed"]).items()}
    grpo = settings.grpo
    tokens = grpo.prompts_per_step * (TYPICAL_PROMPT_TOKENS + grpo.num_generations * grpo.max_completion_length)
    training = 6 * parameters * tokens * settings.swarm.inner_steps / GPU_FLOPS
    coding = scale * fmean(mark["seconds"]["exchanging"] for mark in measured["unthrottled"][1:]) / CORES
    found = {
        "A trainer's traffic a round, up / down": " / ".join(map(size, traffic["trainer"])),
        "A rollout node's download a round": size(traffic["rollout"][1]),
        "Training a round": _time(training),
        "Coding, checking and the outer step": _time(coding),
    }
    for name, rate in LINKS.items():
        sparse, dense = (training + coding + 8 * sent / rate for sent in (traffic["trainer"][0], 4 * parameters))
        found[f"A round at {name}, `packed` and `dense`"] = f"{_time(sparse)}, {_time(dense)}"
        found[f"Fetching the base model at {name}"] = _time(16 * parameters / rate)
    return found


def _time(seconds: float) -> str:
    return f"{seconds:.0f} s" if seconds < 120 else f"{seconds / 60:.0f} min"


if __name__ == "__main__":
    columns = [column(parameters) for parameters in MODELS.values()]
    print_table(["Projected", *MODELS], ([what, *(found[what] for found in columns)] for what in columns[0]))

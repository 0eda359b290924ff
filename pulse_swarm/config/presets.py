"""The two ready-made runs: the demo, and the tiny run that needs no download."""

from dataclasses import dataclass
from itertools import product

from pulse_swarm.config.model_shape import ModelShape
from pulse_swarm.config.settings import GrpoSettings, Settings, SwarmSettings, TaskSettings
from pulse_swarm.envs.datasets.rows import Row

DEMO_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
DEMO_SHAPE = ModelShape(134_515_008, layers=30, hidden=576, mlp=1536, queries=576, keys=192, vocabulary=49152)
TINY_SHAPE = ModelShape(75_584, layers=2, hidden=64, mlp=128, queries=64, keys=32, vocabulary=12, is_tied=False)


@dataclass(frozen=True)
class Preset:
    """A ready-made run's settings and data."""

    settings: Settings
    rows: list[Row]


def sums() -> Preset:
    """Teaches a small chat model to give single-digit sums briefly. The learning rate is 20 times the paper's."""
    settings = Settings(
        name="sums",
        rounds=10,
        task=TaskSettings(system_prompt="Be brief.", held_out=24, eval_every=3),
        grpo=GrpoSettings(learning_rate=2e-5, prompts_per_step=4, max_completion_length=9),
        swarm=SwarmSettings(inner_steps=2),
    )
    return Preset(settings, [Row(f"What is {a}+{b}?", {"answer": str(a + b)}) for a, b in product(range(10), repeat=2)])


def successor() -> Preset:
    """Teaches an untrained toy model to name the digit that follows the last of three."""
    settings = Settings(
        name="tiny",
        rounds=12,
        task=TaskSettings(require_stop=False, held_out=64, eval_every=2),
        grpo=GrpoSettings(learning_rate=3e-3, prompts_per_step=16, num_generations=32, max_completion_length=1),
        swarm=SwarmSettings(inner_steps=4, shards=4, grace_seconds=10.0),
    )
    rows = [Row(f"{a} {b} {c}", {"answer": str((c + 1) % 10)}) for a, b, c in product(range(10), repeat=3)]
    return Preset(settings, rows)

"""Samples a second of a lone `pulse-node` trainer and of TRL's GRPOTrainer, on the same model, data and reward.

Usage: beside_trl.py [DATA]. The data has questions, such as GSM8K's. Without it, the script makes up word problems.
"""

import json
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

from lone import events_in, hosting, started
from pulse_swarm.config.presets import DEMO_MODEL
from pulse_swarm.config.run_file import RunFile
from timing import print_machine, print_table

TURNS, STEPS, PROMPTS, GENERATIONS = 2, 4, 2, 8
LENGTHS = 16, 128
# It differs within nearly every group, so the trainer here cannot skip a backward pass that TRL makes.
REWARD = "def checksum(completion_ids, **kwargs):\n    return [sum(ids) % 97 / 97 for ids in completion_ids]\n"


def ours(folder: Path, length: int) -> float:
    """Over a whole round: its steps, the exchange, the outer step and the commit. The first round warms up."""
    grpo = {"prompts_per_step": PROMPTS, "num_generations": GENERATIONS, "max_completion_length": length}
    task = {"reward_funcs": "../reward.py:checksum", "held_out": 0, "require_stop": False}
    table = {"model": DEMO_MODEL, "data": "../data.jsonl", "open": True, "rounds": 2, "task": task, "grpo": grpo}
    run = RunFile.model_validate(table | {"swarm": {"inner_steps": STEPS}})
    with tempfile.TemporaryDirectory(dir=folder) as name, hosting(run, scratch := Path(name)) as flags:
        with started("pulse_node", scratch / "trainer", "--role", "trainer", *flags) as trainer:
            trainer.wait()
        _, first, second = events_in(scratch / "trainer", "synced")
        steps = sum(step["round"] == 2 for step in events_in(scratch / "trainer", "step"))
        return steps * PROMPTS * GENERATIONS / (second["time"] - first["time"])


def theirs(folder: Path, length: int) -> float:
    command = [sys.executable, __file__, "--trl", str(folder), str(length)]
    return float(subprocess.run(command, capture_output=True, text=True, check=True).stdout.split()[-1])


def train_with_trl(folder: Path, length: int) -> None:
    """In FP32 and without gradient checkpointing, which is its fastest on a CPU. The first step warms up."""
    from datasets import Dataset
    from transformers import TrainerCallback
    from trl import GRPOConfig, GRPOTrainer

    class Clock(TrainerCallback):
        def on_step_end(self, *_: object, **__: object) -> None:
            times.append(time.monotonic())

    times: list[float] = []
    exec(REWARD, code := {})
    rows = map(json.loads, (folder / "data.jsonl").read_text().splitlines())
    config = GRPOConfig(
        str(folder / "trl"),
        per_device_train_batch_size=PROMPTS * GENERATIONS,
        num_generations=GENERATIONS,
        max_completion_length=length,
        max_steps=1 + STEPS,
        use_cpu=True,
        bf16=False,
        gradient_checkpointing=False,
        model_init_kwargs={"dtype": "float32"},
        save_strategy="no",
        report_to=[],
    )
    data = Dataset.from_list([{"prompt": [{"role": "user", "content": row["question"]}]} for row in rows])
    GRPOTrainer(DEMO_MODEL, code["checksum"], config, data, callbacks=[Clock()]).train()
    print(STEPS * PROMPTS * GENERATIONS / (times[-1] - times[0]))


def word_problems() -> str:
    pick = random.Random(0).randrange
    texts = (
        f"A baker makes {pick(20, 90)} rolls a day for {pick(3, 9)} days. She keeps {pick(2, 19)} of them, and sells "
        f"the rest at {pick(2, 6)} dollars each. Her flour costs {pick(10, 40)} dollars. How much does she earn?"
        for _ in range(100)
    )
    return "".join(json.dumps({"question": text}) + "\n" for text in texts)


def main() -> None:
    print_machine()
    rows = []
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "reward.py").write_text(REWARD)
        (folder / "data.jsonl").write_text(Path(sys.argv[1]).read_text() if sys.argv[1:] else word_problems())
        for length in LENGTHS:
            turns = [(ours(folder, length), theirs(folder, length)) for _ in range(TURNS)]
            mine, trl = map(median, zip(*turns, strict=True))
            rows.append([length, f"{mine:.2f}", f"{trl:.2f}", f"{mine / trl:.2f}x"])
    print_table(["New tokens", "A lone trainer", "GRPOTrainer", "Ratio"], rows)


if __name__ == "__main__":
    train_with_trl(Path(sys.argv[2]), int(sys.argv[3])) if "--trl" in sys.argv else main()

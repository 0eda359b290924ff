"""Tokens a second of the built-in engine, of the first release's, of transformers' `generate_batch` and of vLLM.

Usage: sampling.py [DATA]. The data has questions, such as GSM8K's. Without it, the script makes up word problems.
Each turn of each engine is a fresh process of sampling_turn.py. vLLM's has the Python that VLLM_PYTHON names.
"""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import median

from transformers import AutoTokenizer

from beside_trl import word_problems
from pulse_swarm.config.presets import DEMO_MODEL
from pulse_swarm.config.settings import GrpoSettings
from pulse_swarm.model.base_model import write_base_model
from pulse_swarm.protocol.sampling import SamplingJob
from release import RELEASE, release_path
from timing import print_machine, print_table

TURNS, PROMPTS = 3, 4
HERE = Path(__file__).parent


def write_job(folder: Path, data: str) -> None:
    """Writes the model, and a job with the default group size, length and temperature."""
    write_base_model(DEMO_MODEL, None, folder / "model")
    tokenizer, grpo = AutoTokenizer.from_pretrained(folder / "model"), GrpoSettings()
    questions = [json.loads(line)["question"] for line in data.splitlines()[:PROMPTS]]
    chats = [[{"role": "user", "content": question}] for question in questions]
    job = SamplingJob(
        prompts=[tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"] for chat in chats],
        samples_per_prompt=grpo.num_generations,
        max_tokens=grpo.max_completion_length,
        temperature=grpo.temperature,
        seed=0,
    )
    (folder / "job.json").write_text(job.model_dump_json())


def turn(engine: str, folder: Path, python: str, variables: dict[str, str]) -> tuple[int, float]:
    """Returns how many tokens an engine made, and how many a second."""
    command = [python, HERE / "sampling_turn.py", engine, folder]
    done = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"{engine} failed:\n{done.stdout[-2000:]}{done.stderr[-4000:]}")
    tokens, seconds = json.loads((folder / "result.json").read_text())
    return tokens, tokens / seconds


def main() -> None:
    print_machine()
    with tempfile.TemporaryDirectory() as name:
        write_job(folder := Path(name), Path(sys.argv[1]).read_text() if sys.argv[1:] else word_problems())
        engines = {
            "Built in": ("builtin", folder, sys.executable, {}),
            RELEASE: ("release", folder, sys.executable, {"PYTHONPATH": release_path(folder / "release")}),
            "`generate_batch`": ("transformers", folder, sys.executable, {}),
            "vLLM's CPU build": ("vllm", folder, os.environ["VLLM_PYTHON"], {}),
            "The same, with our draw": ("vllm_with_our_draw", folder, os.environ["VLLM_PYTHON"], {}),
        }
        turns = [[turn(*arguments) for arguments in engines.values()] for _ in range(TURNS)]
        draw_seconds = sum(map(float, (folder / "draw_seconds").read_text().split()))
    tokens, rate = turns[-1][-1]
    print(f"In its last turn, vLLM spent {draw_seconds * rate / tokens:.1%} of its time in our draw.\n")
    rows, ours = [], median(each[0][1] for each in turns)
    for title, results in zip(engines, zip(*turns, strict=True), strict=True):
        tokens, rates = zip(*results, strict=True)
        spread = f"{min(rates):.0f} to {max(rates):.0f}"
        rows.append([title, f"{median(tokens):,}", f"{median(rates):.0f}", spread, f"{ours / median(rates):.2f}x"])
    print_table(["Engine", "Tokens", "Tokens a second", "Range", "The built-in one's lead"], rows)


if __name__ == "__main__":
    main()

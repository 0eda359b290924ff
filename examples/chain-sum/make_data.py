"""Writes this run's problems with Reasoning Gym's `chain_sum` generator: https://github.com/open-thought/reasoning-gym"""

import json
from pathlib import Path

import reasoning_gym

HELD_OUT = 48

entries = reasoning_gym.create_dataset("chain_sum", size=1000, seed=0, min_terms=2, max_terms=2, max_digits=1)
answers = {entry["question"]: entry["answer"] for entry in entries}
lines = [json.dumps({"question": question, "answer": answer}) + "\n" for question, answer in answers.items()]
for name, part in (("test.jsonl", lines[:HELD_OUT]), ("train.jsonl", lines[HELD_OUT:])):
    Path(__file__).with_name(name).write_text("".join(part))
    print(f"Wrote {len(part)} problems to {name}")

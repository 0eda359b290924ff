"""Peak memory and time to load a model as a rollout node does and patch it, beside `from_pretrained`. Needs Linux.

The models are random. Each measurement is a fresh process, and leaves out what that holds before it loads.
"""

import multiprocessing
import re
import tempfile
import time
from pathlib import Path

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from pulse_swarm import Publisher
from pulse_swarm.model.base_model import quiet_transformers
from pulse_swarm.model.policy import Policy
from pulse_swarm.sync.patch import Patch
from timing import print_machine, print_table

SHAPE = {"vocab_size": 32000, "hidden_size": 1024, "num_attention_heads": 16, "num_key_value_heads": 4}
MODELS = {
    "llama": SHAPE | {"num_hidden_layers": 24, "intermediate_size": 5120},
    "qwen3_moe": SHAPE | {"num_hidden_layers": 8, "num_experts": 32, "moe_intermediate_size": 512},
}
CHANGED_SHARE = 0.01


def memory(field: str) -> int:
    return 1024 * int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def write_model(folder: Path, kind: str) -> int:
    quiet_transformers()
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(kind, **MODELS[kind]), dtype=torch.bfloat16)
    model.save_pretrained(folder, max_shard_size=2**60)
    publisher = Publisher(model)
    for weight in model.parameters():
        weight.data.view(torch.int16).bitwise_xor_((torch.rand(weight.shape) < CHANGED_SHARE).short())
    (folder / "patch").write_bytes(publisher.publish(model))
    return model.num_parameters()


def measure(folder: Path, bf16: bool, is_ours: bool) -> tuple[int, float]:
    """Returns the peak's bytes, and the patch's seconds."""
    quiet_transformers()
    before, seconds = memory("VmRSS"), 0.0
    if is_ours:
        weights = Policy(folder, torch.device("cpu"), trainable=False, bf16=bf16).weights
        began = time.perf_counter()
        weights.apply(Patch.from_bytes((folder / "patch").read_bytes()))
        seconds = time.perf_counter() - began
    else:
        model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16 if bf16 else torch.float32)
        sum(weight.sum() for weight in model.state_dict().values())  # it may only have mapped them
    return memory("VmHWM") - before, seconds


def main() -> None:
    print_machine()
    rows = []
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        for kind in MODELS:
            with tempfile.TemporaryDirectory() as name:
                parameters = pool.apply(write_model, (folder := Path(name), kind))
                for bf16 in (True, False):
                    (ours, seconds), (theirs, _) = (pool.apply(measure, (folder, bf16, who)) for who in (True, False))
                    figures = (f"{each:.1f}" for each in (ours / parameters, theirs / parameters, seconds))
                    rows.append([f"{kind}, {parameters / 1e6:.0f}M", "BF16" if bf16 else "FP32", *figures])
    print_table(["Model", "Computes in", "Bytes a parameter", "`from_pretrained` alone", "The patch, s"], rows)


if __name__ == "__main__":
    main()

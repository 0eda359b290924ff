"""Tests and times the kernels, the engines and a trainer on this machine's device, and prints one table to send us.

Usage: gpu_check.py [SHAPE], which is 1.5B or tiny. The weights are random, so it needs no network.
"""

import gc
import platform
import subprocess
import sys
import tempfile
import time
import traceback
from collections.abc import Iterator
from contextlib import closing
from importlib.metadata import PackageNotFoundError, version
from importlib.util import find_spec
from pathlib import Path

import torch

import passes
from pulse_kernels.triton_check import fallback_notice
from timing import describe_machine, print_table

TESTS = [f"tests/kernels/test_{name}.py" for name in ("kernels", "inference_kernels", "optimizer_kernels", "on_device")]
JOBS = {"1.5B": (16, 128, 256), "tiny": (2, 40, 8)}  # groups of 8, and the tokens of a prompt and of a completion
CHANGED_SHARE = 0.01

Rows = Iterator[tuple[str, str]]


class CheckError(Exception):
    """A check has run, and found a fault."""


def machine(device: torch.device) -> Rows:
    def installed(package: str) -> str:
        try:
            return f"{package} {version(package)}"
        except PackageNotFoundError:
            return f"no {package}"

    yield "Machine", describe_machine()
    packages = map(installed, ("triton", "transformers", "vllm"))
    yield "Software", ", ".join([platform.system(), f"Python {platform.python_version()}", *packages])
    if device.type == "cuda":
        free, total = torch.cuda.mem_get_info(device)
        yield "GPU memory", f"{free / 1e9:.1f} of {total / 1e9:.1f} GB is free"
        yield "Triton", fallback_notice(device) or "runs"


def kernels(device: torch.device) -> Rows:
    done = subprocess.run([sys.executable, "-m", "pytest", "-qrs", *TESTS], capture_output=True, text=True)
    print(done.stdout, done.stderr, file=sys.stderr)
    if done.returncode:
        raise CheckError(done.stdout.strip().rpartition("\n")[2])
    yield "Kernel tests", done.stdout.strip().rpartition("\n")[2]
    for name, ours, _, faster, *_ in passes.measure():
        yield f"{name.capitalize()}, 135M weights", f"{ours} ms, {faster} as fast as PyTorch"


def write_model(folder: Path, shape: str, device: torch.device) -> tuple[bytes, str, str]:
    """Writes a random model. Returns a patch of it, and the weights hashes before and after."""
    from pulse_swarm import Publisher, read_patch
    from shapes import random_model

    small = {"weight": torch.randn(1000).bfloat16()}
    read_patch(Publisher(small).publish({"weight": small["weight"] + 0.002}), small)  # to compile the decoder
    model = random_model(shape, device, torch.bfloat16)
    model.save_pretrained(folder, max_shard_size=2**60)
    base_hash = (publisher := Publisher(model)).hash
    for weight in model.parameters():
        weight.data.view(torch.int16).bitwise_xor_((torch.rand_like(weight) < CHANGED_SHARE).short())
    return publisher.publish(model), base_hash, publisher.hash


def engines(device: torch.device, shape: str) -> Rows:
    from pulse_node.builtin_weights import BuiltinWeights
    from pulse_swarm.config.resources import SAMPLES_AT_ONCE
    from pulse_swarm.config.settings import Settings
    from pulse_swarm.envs.groups import Group
    from pulse_swarm.inference.builtin import BuiltinEngine
    from pulse_swarm.inference.engine import generate
    from pulse_swarm.inference.vllm.engine import VllmEngine
    from pulse_swarm.model.devices import computes_in_bf16, release_cached_memory
    from pulse_swarm.model.policy import Policy
    from pulse_swarm.protocol.sampling import SamplingJob
    from pulse_swarm.verify.replay import replay
    from pulse_swarm.verify.self_test import SelfTest
    from shapes import config_of

    groups, prompt_tokens, new_tokens = JOBS[shape]
    prompts = torch.randint(1, config_of(shape).vocab_size, (groups, prompt_tokens)).tolist()
    job = SamplingJob(prompts=prompts, samples_per_prompt=8, max_tokens=new_tokens, temperature=1.0, seed=0)
    first_groups = {}

    def exercise(name: str, engine, weights) -> Rows:
        if problem := self_test.problem_with(engine):
            raise CheckError(f"{name}'s self-test found {problem}")
        began = time.perf_counter()
        weights.apply(patch, result_hash)
        yield f"{name}: a patch of 1% of {shape} weights", f"{time.perf_counter() - began:.1f} s, hash checked"
        generate(engine, job.model_copy(update={"max_tokens": 3}))  # to compile the kernels
        began = time.perf_counter()
        completions = generate(engine, job)
        rate = sum(len(each.tokens) for each in completions) / (time.perf_counter() - began)
        yield f"{name}: {job.samples} samples of up to {new_tokens} tokens", f"{rate:,.0f} tokens a second"
        first_groups[name] = Group(job.prompts[0], tuple(completions[:8]), ())

    def free_memory() -> None:
        gc.collect()
        release_cached_memory()

    with tempfile.TemporaryDirectory() as scratch:
        patch, base_hash, result_hash = write_model(folder := Path(scratch, "model"), shape, device)
        free_memory()
        if device.type == "cuda":
            torch.cuda.reset_peak_memory_stats(device)
        self_test = SelfTest(policy := Policy(folder, device, trainable=False), Settings())
        yield from exercise("Built in", BuiltinEngine(policy), BuiltinWeights(policy.weights, None))
        if device.type == "cuda":
            yield "Built in: peak GPU memory", f"{torch.cuda.max_memory_allocated(device) / 1e9:.1f} GB"
        del policy
        free_memory()

        if find_spec("vllm"):
            log = Path(tempfile.mkstemp(prefix="vllm-", suffix=".log")[1])  # kept, in case vLLM fails
            with closing(VllmEngine(folder, base_hash, device, computes_in_bf16(device), SAMPLES_AT_ONCE, log)) as vllm:
                vllm.reset()
                yield from exercise("vLLM", vllm, vllm)
            log.unlink()

        auditor = Policy(folder, device, trainable=False, bf16=False)
        BuiltinWeights(auditor.weights, None).apply(patch, result_hash)
        for name, group in first_groups.items():
            ((_, deviation),) = replay(auditor, {0: job.split()[0]}, {0: group})
            if (finding := deviation.finding(job.temperature)).severity > 1:
                raise CheckError(f"{name} fails an audit, with {finding.reason}")
            yield f"{name}: an audit in FP32", f"passed, with a severity of {finding.severity:.2f}"


def trainers(shape: str) -> Rows:
    from shapes import TARGETS

    for name in TARGETS if shape in TARGETS else [shape]:
        cap = f", in {TARGETS[name].card} GB" if name in TARGETS else ""
        for who, label in (("ours", f"A trainer's step, {name}{cap}"), ("trl", f"TRL's step, {name}")):
            script = Path(__file__).with_name("gpu_trainer.py")
            done = subprocess.run([sys.executable, script, name, who], stdout=subprocess.PIPE, text=True)
            if done.returncode and who == "ours":
                raise CheckError(f"{label} has failed, with the error above")
            yield label, "failed" if done.returncode else done.stdout.strip().rpartition("\n")[2]


def main() -> None:
    torch.manual_seed(0)
    device = torch.device("cuda" if torch.cuda.is_available() else "mps" if torch.mps.is_available() else "cpu")
    shape, rows, has_failed = (*sys.argv[1:], "1.5B")[0], [], False
    if shape not in JOBS or (device.type == "cpu" and shape != "tiny"):
        sys.exit("The shape is 1.5B, which needs a GPU that PyTorch sees, or tiny: make gpu-check ARGS=tiny")
    for name, check in (
        ("Machine", machine(device)),
        ("Kernels", kernels(device)),
        ("Trainers", trainers(shape)),  # before this process holds any of the card
        ("Engines", engines(device, shape)),
    ):
        try:
            for row in check:
                print(*row, sep=": ", file=sys.stderr)
                rows.append(row)
        except ModuleNotFoundError as error:
            rows.append((name, f"skipped, since {error.name} is not installed"))
        except Exception as error:  # the rest of the table is still worth having
            traceback.print_exc()
            rows.append((name, f"FAILED: {type(error).__name__}: {str(error).partition(chr(10))[0]}"))
            has_failed = True
    print()
    print_table(["Check", "Result"], rows)
    sys.exit(has_failed)


if __name__ == "__main__":
    main()

"""One engine's turn in sampling.py: it samples FOLDER's job in FP32 on the CPU. Usage: sampling_turn.py ENGINE FOLDER

Each engine has its own environment, and so imports only what it needs. Each samples from the whole vocabulary and
returns log-probs, as a rollout node must.
"""

import json
import os
import sys
import time
from collections.abc import Callable
from pathlib import Path

Generate = Callable[[dict], int]
"""Samples a job, and returns the number of tokens."""


def builtin(model: Path) -> Generate:
    import torch

    from pulse_swarm.inference.builtin import sample
    from pulse_swarm.model.policy import Policy
    from pulse_swarm.protocol.sampling import SamplingJob

    policy = Policy(model, torch.device("cpu"), trainable=False)
    return lambda job: sum(len(completion.tokens) for completion in sample(policy, SamplingJob(**job)))


def release(model: Path) -> Generate:
    import torch
    from pulse_swarm.protocol.jobs import SamplingJob
    from pulse_swarm.rl.policy import Policy
    from pulse_swarm.rl.sampling import sample

    policy = Policy(model, torch.device("cpu"), trainable=False)
    return lambda job: sum(len(completion.tokens) for completion in sample(policy, SamplingJob(**job)))


def transformers(model: Path) -> Generate:
    import torch
    from transformers import AutoModelForCausalLM, ContinuousBatchingConfig, GenerationConfig

    loaded = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)

    def generate(job: dict) -> int:
        settings = GenerationConfig(
            do_sample=True,
            top_k=0,
            temperature=job["temperature"],
            max_new_tokens=job["max_tokens"],
            num_return_sequences=job["samples_per_prompt"],
            eos_token_id=loaded.generation_config.eos_token_id,
        )
        batching = ContinuousBatchingConfig(return_logprobs=True, seed=job["seed"], max_memory_percent=0.3)
        outputs = loaded.generate_batch(job["prompts"], settings, batching)
        assert len(outputs) == len(job["prompts"]) * job["samples_per_prompt"]
        return sum(len(output.generated_tokens) for output in outputs.values())

    return generate


def vllm_engine(model: Path, **options: object):
    os.environ |= {"VLLM_NO_USAGE_STATS": "1", "DO_NOT_TRACK": "1", "VLLM_HOST_IP": "127.0.0.1"}
    # By default it keeps a core for its front end, and would compute on one fewer than the others.
    os.environ |= {"GLOO_SOCKET_IFNAME": "lo", "VLLM_CPU_NUM_OF_RESERVED_CPU": "0"}
    from vllm import LLM

    limits = {"max_model_len": 1024, "kv_cache_memory_bytes": 2 << 30, "block_size": 32}
    return LLM(
        str(model),
        dtype="float32",
        generation_config="vllm",
        enforce_eager=True,
        **limits,
        **options,
    )


def vllm(model: Path) -> Generate:
    engine = vllm_engine(model)
    from vllm import SamplingParams

    def generate(job: dict) -> int:
        settings = {"temperature": job["temperature"], "max_tokens": job["max_tokens"], "logprobs": 0}
        prompts = [{"prompt_token_ids": prompt} for prompt in job["prompts"]]
        engine.reset_prefix_cache()
        outputs = engine.generate(prompts, SamplingParams(job["samples_per_prompt"], detokenize=False, **settings))
        return sum(len(completion.token_ids) for output in outputs for completion in output.outputs)

    return generate


def vllm_with_our_draw(model: Path) -> Generate:
    os.environ["DRAW_SECONDS_FILE"] = str(times := model.with_name("draw_seconds"))
    engine = vllm_engine(model, logits_processors=["vllm_draw:KeyedDraw"], logprobs_mode="processed_logits")
    from vllm import SamplingParams

    from pulse_swarm.inference.engine import noise_keys
    from pulse_swarm.inference.vllm.processor import DRAW
    from pulse_swarm.protocol.sampling import SamplingJob

    def generate(job: dict) -> int:
        settings = {"temperature": 0, "max_tokens": job["max_tokens"], "logprobs": 0, "detokenize": False}
        prompts = [{"prompt_token_ids": prompt} for prompt in job["prompts"] for _ in range(job["samples_per_prompt"])]
        draws = [{DRAW: (key, job["temperature"])} for key in noise_keys(SamplingJob(**job)).tolist()]
        engine.reset_prefix_cache()
        times.write_text("")
        outputs = engine.generate(prompts, [SamplingParams(**settings, extra_args=each) for each in draws])
        return sum(len(output.outputs[0].token_ids) for output in outputs)

    return generate


if __name__ == "__main__":
    folder = Path(sys.argv[2])
    generate, job = globals()[sys.argv[1]](folder / "model"), json.loads((folder / "job.json").read_text())
    generate(job | {"max_tokens": 3})  # to warm up
    began = time.perf_counter()
    (folder / "result.json").write_text(json.dumps([generate(job), time.perf_counter() - began]))

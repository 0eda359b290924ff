"""What docs/vllm.md shows a library user, with checks. It has a process of its own, as vLLM alters transformers."""

import sys

import pytest
import torch
from safetensors.torch import load_file
from vllm import LLM, SamplingParams

from pulse_swarm import PatchError, VllmReplica

if __name__ == "__main__":
    folder = sys.argv[1]
    small = {"enforce_eager": True, "kv_cache_memory_bytes": 1 << 28, "block_size": 32}
    llm = LLM(folder, dtype="bfloat16", worker_extension_cls=VllmReplica.WORKER_EXTENSION, **small)
    replica = VllmReplica(llm)

    from pulse_swarm import Publisher

    def logprobs():
        """The prompt fills whole blocks of the prefix cache."""
        prompt, settings = {"prompt_token_ids": [n % 10 for n in range(70)]}, SamplingParams(max_tokens=1, logprobs=12)
        found = llm.generate(prompt, settings, use_tqdm=False)[0].outputs[0].logprobs[0]
        return [found[token].logprob for token in range(12)]

    weights = load_file(f"{folder}/model.safetensors")
    publisher, before = Publisher(weights), logprobs()
    assert replica.hash == publisher.hash
    patch = publisher.publish({name: tensor + torch.randn_like(tensor) / 10 for name, tensor in weights.items()})
    replica.apply(patch)
    assert replica.hash == publisher.hash
    after = logprobs()
    assert after != pytest.approx(before, abs=0.1)
    llm.reset_prefix_cache()
    assert after == logprobs(), "the prefix cache still had what the old weights computed"
    with pytest.raises(PatchError, match="applied already"):
        replica.apply(patch)
    replica.apply(publisher.publish(weights))
    assert logprobs() == before
    print("in step")

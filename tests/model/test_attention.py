"""Rotary frequencies that switch with length, and capped attention, against transformers reading one row eagerly."""

import pytest
import torch
from transformers import AutoModelForCausalLM

from pulse_swarm.config.settings import GrpoSettings
from pulse_swarm.inference.builtin import sample
from pulse_swarm.model.policy import Policy
from pulse_swarm.train import grpo, losses
from support.architectures import GROUPED, random_model
from support.groups import gradient_error, job, logprobs_of, sampled_groups, worst_severity
from support.policies import take_gradients

CPU = torch.device("cpu")
SWITCH = 8
LONGROPE = {
    "rope_type": "longrope",
    "rope_theta": 1e4,
    "original_max_position_embeddings": SWITCH,
    "short_factor": [1.0] * 4,
    "long_factor": [1.5, 3.0, 8.0, 40.0],
}
PHI = GROUPED | {"pad_token_id": 0, "max_position_embeddings": 64, "original_max_position_embeddings": SWITCH}
CONFIGS = {
    "phi3": PHI | {"rope_parameters": LONGROPE},
    "gemma2": GROUPED | {"attn_logit_softcapping": 0.5, "query_pre_attn_scalar": 1},
}
# With 5 new tokens: far below the switch, up to it, across it at two places, at it, and beyond it.
PROMPTS = tuple(tuple(range(length, 0, -1)) for length in (1, 4, 5, 7, 8, 9))
REQUEST = {"prompts": PROMPTS, "samples_per_prompt": 3, "max_tokens": 5}


@pytest.fixture(scope="module", params=CONFIGS)
def folder(request, tmp_path_factory):
    random_model(request.param, CONFIGS[request.param]).save_pretrained(folder := tmp_path_factory.mktemp("model"))
    return folder


def plain_log_probs(model, prompt, tokens):
    """Each from a forward pass over just the tokens before it."""
    prefixes = [torch.tensor([prompt + tokens[:position]]) for position in range(len(tokens))]
    logits = torch.stack([model(prefix, use_cache=False).logits[0, -1] for prefix in prefixes])
    return logits.log_softmax(dim=1)[range(len(tokens)), tokens]


def test_log_probs_and_gradients_are_those_of_each_prefix_read_alone(folder):
    policy, settings = Policy(folder, CPU, trainable=True), GrpoSettings()
    plain = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")
    groups = sampled_groups(policy, **REQUEST)
    rows = [(group, n, completion) for group in groups for n, completion in enumerate(group.completions)]
    expected = torch.cat([plain_log_probs(plain, group.prompt, completion.tokens) for group, _, completion in rows])
    claimed = torch.tensor([log_prob for *_, completion in rows for log_prob in completion.logprobs])
    advantages = torch.tensor([losses.advantages([group])[0][n] for group, n, c in rows for _ in c.tokens])
    losses.policy_losses(expected, expected - claimed, advantages, settings).losses.mean().backward()

    torch.testing.assert_close(claimed, expected, rtol=0, atol=1e-4)
    torch.testing.assert_close(logprobs_of(policy, groups, 1.0), expected, rtol=0, atol=1e-4)
    for policy.limits.checkpointing in (False, True):
        grpo.backward(policy, groups, settings)
        assert gradient_error(take_gradients(policy), {name: p.grad for name, p in plain.named_parameters()}) < 1e-4


def test_a_sample_does_not_depend_on_its_batch(folder):
    policy, request = Policy(folder, CPU, trainable=False), job(**REQUEST)
    together = sample(policy, request)
    policy.limits.samples = 1
    assert [completion.tokens for completion in sample(policy, request)] == [c.tokens for c in together]
    assert worst_severity(policy, request, together) < 0.01


def test_no_sequence_reaches_the_length_at_which_dynamic_rope_begins(tmp_path):
    rope = {"rope_type": "dynamic", "rope_theta": 1e4, "factor": 8.0}
    random_model("llama", GROUPED | {"max_position_embeddings": 14, "rope_parameters": rope}).save_pretrained(tmp_path)
    policy = Policy(tmp_path, CPU, trainable=False)
    assert policy.problem_with(PROMPTS, 5) is None
    assert "context is 14" in policy.problem_with(PROMPTS, 6)
    logprobs_of(policy, sampled_groups(policy, **REQUEST), 1.0)
    assert policy.model.model.rotary_emb.max_seq_len_cached == 14

"""Attention over packed sequences, against each sequence read alone, and how its memory grows."""

import math

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from pulse_kernels.types import Attention
from pulse_swarm.config.settings import GrpoSettings
from pulse_swarm.envs.groups import Group
from pulse_swarm.model import packed_attention
from pulse_swarm.model.packed_attention import Packing, Segment
from pulse_swarm.protocol.sampling import Completion
from pulse_swarm.train import grpo

GROUPS = [(9, [4, 13, 1]), (1, [2]), (6, []), (3, [7, 7])]  # the lengths of a prompt and of its completions


def read_alone(queries, entries, rule):
    keys, values = entries.repeat_interleave(queries.shape[1] // entries.shape[2], dim=2).permute(1, 2, 0, 3)
    scores = queries.transpose(0, 1) @ keys.mT * rule.scale
    scores = (scores / rule.softcap).tanh() * rule.softcap if rule.softcap else scores
    is_seen = torch.ones_like(scores, dtype=torch.bool).tril().triu(1 - min(rule.window, len(queries)))
    return (scores.masked_fill(~is_seen, -math.inf).softmax(dim=-1) @ values).transpose(0, 1)


@pytest.mark.parametrize("block", [1, 5, 16, 1000])
@pytest.mark.parametrize("rule", [Attention(0.4), Attention(0.4, window=5), Attention(0.7, 1.5, 11)])
def test_each_completion_sees_its_prompt_and_itself_in_blocks_of_any_size(monkeypatch, block, rule):
    monkeypatch.setitem(packed_attention.BLOCK_TOKENS, "cpu", block)
    segments = [each for prompt, rest in GROUPS for each in (Segment(prompt), *(Segment(n, False) for n in rest))]
    lengths = [segment.length for segment in segments]
    inputs = torch.randn(sum(lengths), 6, 8, requires_grad=True), torch.randn(sum(lengths), 2, 2, 8, requires_grad=True)
    expected, positions = [], []
    for segment, own in zip(segments, torch.arange(sum(lengths)).split(lengths), strict=True):
        seen = (prompt := own) if segment.is_prompt else torch.cat([prompt, own])
        expected.append(read_alone(*(each[seen] for each in inputs), rule)[-len(own) :])
        positions += range(len(seen) - len(own), len(seen))

    packing, weights = Packing(segments, torch.device("cpu")), torch.randn_like(inputs[0])
    results = packing.attend(0, *inputs, rule), torch.cat(expected)
    assert packing.positions.tolist() == positions
    torch.testing.assert_close(*results)
    torch.testing.assert_close(*(torch.autograd.grad(result, inputs, weights) for result in results))


def test_neither_the_largest_tensor_nor_all_that_is_kept_grows_faster_than_the_length(policy):
    class Largest(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            result = func(*args, **kwargs or {})
            made.extend(each.untyped_storage().nbytes() for each in tree_leaves(result) if torch.is_tensor(each))
            return result

    def keep(tensor):
        if torch._C._current_graph_task_id() < 0:  # not what the backward pass keeps for one block at a time
            kept.append(tensor.nbytes)
        return tensor

    found, policy.limits.tokens = [], 10_000
    for length in (256, 1024):
        made, kept = [], []
        completions = tuple(Completion(tokens=[token] * length, logprobs=[-1.0] * length) for token in (1, 2))
        with Largest(), torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
            grpo.backward(policy, [Group((3,) * 9, completions, (0.0, 1.0))], GrpoSettings())
        found.append((max(made), sum(kept)))
    assert all(long < 4.1 * short for short, long in zip(*found, strict=True))


def test_a_micro_batch_has_each_prompt_once_and_no_padding(policy):
    policy.run_probes()
    read = []
    policy.model.model.layers[0].register_forward_pre_hook(lambda _, given: read.append(given[0].shape[:2]))
    completions = tuple(Completion(tokens=[1] * length, logprobs=[-1.0] * length) for length in (2, 30, 1))
    groups = [Group(prompt, completions, (0.0, 1.0, 2.0)) for prompt in ((3,) * 20, (4,))]
    grpo.backward(policy, groups, GrpoSettings())
    assert read == [(1, 20 + 1 + 2 * (1 + 29))]

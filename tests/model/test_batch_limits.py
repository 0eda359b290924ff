"""Running out of memory changes how much is computed at once, and no result."""

from itertools import cycle

import pytest
import torch

from pulse_swarm.config.settings import GrpoSettings
from pulse_swarm.errors import UserError
from pulse_swarm.inference.builtin import sample
from pulse_swarm.model import logprobs
from pulse_swarm.model.batch_limits import BatchLimits
from support.groups import job, sampled_groups
from support.policies import backend_of, gradient_in


def run_out_when(policy, is_too_much):
    """Asks the real allocator for the impossible."""

    def hook(_layer, given):
        if is_too_much(given[0]):
            torch.empty(1 << 60, dtype=torch.uint8)

    policy.model.model.layers[1].register_forward_pre_hook(hook)


def gradient_of(policy, groups):
    backend = backend_of(policy, GrpoSettings())
    return backend.forward_backward(groups).value, gradient_in(backend)


def test_a_step_that_runs_out_halfway_shrinks_and_gives_the_same_gradient(policy):
    groups = sampled_groups(policy, samples_per_prompt=10)
    expected, notices = gradient_of(policy, groups), []
    policy.limits = BatchLimits(tokens=64, on_shrink=notices.append)
    is_second_micro_batch = cycle([False, True]).__next__
    run_out_when(policy, lambda _: is_second_micro_batch() and not policy.limits.checkpointing)
    torch.testing.assert_close(gradient_of(policy, groups), expected, rtol=1e-3, atol=1e-6)
    assert [notice.partition(" with ")[2] for notice in notices] == [
        "micro-batches of 32 tokens",
        "micro-batches of 16 tokens",
        "gradient checkpointing",
    ]


def test_sampling_shrinks_and_gives_the_same_tokens(policy):
    expected = [completion.tokens for completion in sample(policy, job())]
    run_out_when(policy, lambda hidden: len(hidden) > 4)
    assert [completion.tokens for completion in sample(policy, job())] == expected
    assert policy.limits.samples == 4


def test_when_nothing_fits_the_other_role_is_recommended(policy):
    groups = sampled_groups(policy)
    run_out_when(policy, lambda _: True)
    with pytest.raises(UserError, match="--role rollout"):
        gradient_of(policy, groups)


def test_no_micro_batch_or_table_of_log_probs_is_above_its_limit(policy, monkeypatch):
    groups, read, tables = sampled_groups(policy, samples_per_prompt=30), [], []
    gradient_of(policy, groups)
    monkeypatch.setattr(logprobs, "TABLE_ELEMENTS", 10 * policy.vocabulary_size)
    policy.limits.tokens = 40
    policy.model.model.layers[0].register_forward_pre_hook(lambda _, given: read.append(given[0][..., 0].numel()))
    policy.model.lm_head.register_forward_hook(lambda _, given, logits: tables.append(logits[..., 0].numel()))
    gradient_of(policy, groups)
    assert 20 < max(read) <= 40 < sum(read)
    assert max(tables) == 10


@pytest.mark.parametrize("lean", [BatchLimits(checkpointing=True), BatchLimits(checkpoint_above=20)])
def test_checkpointing_keeps_less_for_the_backward_pass(policy, lean):
    groups, kept = sampled_groups(policy), {False: 0, True: 0}

    def keep(tensor):
        kept[policy.limits is lean] += tensor.numel() * (torch._C._current_graph_task_id() < 0)  # in a forward pass
        return tensor

    for policy.limits in (BatchLimits(), lean):
        with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
            gradient_of(policy, groups)
    assert kept[True] < kept[False] / 4

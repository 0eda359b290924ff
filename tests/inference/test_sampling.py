import math

import pytest
import torch

from pulse_kernels.inference import gumbel_noise, sample_keys
from pulse_swarm.errors import NotFiniteError
from pulse_swarm.inference import running_batch
from pulse_swarm.inference.builtin import BuiltinEngine, sample
from pulse_swarm.inference.engine import generate
from pulse_swarm.model.paged_decoder import PagedDecoder
from support.groups import job


@pytest.fixture(params=[1, 3], ids=["as on a CPU", "as on a GPU"])
def steps_per_read(request, monkeypatch):
    monkeypatch.setitem(running_batch.STEPS_PER_READ, "cpu", request.param)
    return request.param


def tokens_of(completions):
    return [completion.tokens for completion in completions]


def finish(sampler, jobs):
    finished = {}
    while len(finished) < jobs:
        finished |= sampler.step()
    return finished


def watch_inputs(policy):
    """Returns a list that collects the shape of each forward pass's tokens, once the policy has probed its model."""
    shapes = []
    policy.logits_decoder()
    policy.model.get_input_embeddings().register_forward_pre_hook(lambda _, given: shapes.append(tuple(given[0].shape)))
    return shapes


def naive_sample(policy, request, number):
    prompt, tokens = request.prompts[number // request.samples_per_prompt], ()
    key = sample_keys(request.seed, torch.tensor([number]))
    while len(tokens) < request.max_tokens and not policy.stop_tokens.intersection(tokens):
        logits = policy.model(torch.tensor([prompt + tokens])).logits[0, -1] / request.temperature
        noise = gumbel_noise(key, torch.tensor([len(tokens)]), torch.arange(len(logits)))[0]
        tokens += (int((logits + noise).argmax()),)
    return tokens


@pytest.mark.parametrize("batch_rows", [256, 5, 1])
def test_batched_cached_sampling_can_be_replayed_one_token_at_a_time(policy, batch_rows, steps_per_read):
    policy.limits.samples = batch_rows
    request = job(temperature=0.8, seed=2**63 - 1, samples_per_prompt=8)
    tokens = [completion.tokens for completion in sample(policy, request)]
    assert tokens == [naive_sample(policy, request, number) for number in range(24)]
    assert min(map(len, tokens)) < max(map(len, tokens)) == request.max_tokens


def test_samples_follow_the_models_distribution(policy):
    completions = sample(policy, job(prompts=[(1, 2)], samples_per_prompt=20_000, max_tokens=1, temperature=0.6))
    expected = (policy.model(torch.tensor([[1, 2]])).logits[0, -1] / 0.6).softmax(dim=0)
    seen = torch.tensor([completion.tokens[0] for completion in completions]).bincount(minlength=12) / 20_000
    assert (seen - expected).abs().max() < 0.01


def test_jobs_that_join_a_running_batch_get_the_tokens_that_they_get_alone(policy, steps_per_read):
    policy.stop_tokens, policy.limits.samples = frozenset(), 30
    jobs = [
        job(max_tokens=60, seed=1),
        job(prompts=[(4, 4)], temperature=0.5, max_tokens=3),
        job(max_tokens=20, seed=2),
    ]
    sampler, finished = BuiltinEngine(policy), {}
    for number, each in enumerate(jobs):
        sampler.add(number, each)
        finished |= sampler.step()
    finished |= finish(sampler, len(jobs) - len(finished))
    assert list(finished) == [1, 2, 0]
    for number, each in enumerate(jobs):
        alone = sample(policy, each)
        assert tokens_of(finished[number]) == tokens_of(alone)
        assert finished[number][-1].logprobs == pytest.approx(alone[-1].logprobs, abs=1e-4)


def test_a_prompt_is_prefilled_once_and_a_waiting_group_takes_freed_places(policy):
    policy.limits.samples, shapes = 9, watch_inputs(policy)
    sample(policy, job(prompts=[(1, 2, 3), (4, 5, 6, 7), (8, 9)], max_tokens=40, temperature=3.0))
    prefills = [number for number, (_, length) in enumerate(shapes) if length > 1]
    assert [shapes[number] for number in prefills] == [(1, 3), (1, 4), (1, 2)]
    assert max(rows for rows, _ in shapes) in (7, 8, 9), "samples of two groups were decoded together"


def test_identical_samples_are_decoded_once(policy):
    policy.stop_tokens, shapes = frozenset(), watch_inputs(policy)
    completions = sample(policy, job(prompts=[(1, 2)], temperature=0.01, max_tokens=4))
    assert len(set(tokens_of(completions))) == 1
    assert shapes == [(1, 2), (1, 1), (1, 1), (1, 1)]


def test_no_token_is_read_from_the_device_between_reads(policy, monkeypatch):
    policy.stop_tokens, reads = frozenset(), []
    monkeypatch.setitem(running_batch.STEPS_PER_READ, "cpu", 16)
    sampler, shapes = BuiltinEngine(policy), watch_inputs(policy)
    sampler.add(0, job(max_tokens=33))
    for name in ("tolist", "item", "__bool__", "__int__", "__float__", "cpu"):
        read = getattr(torch.Tensor, name)
        monkeypatch.setattr(torch.Tensor, name, lambda tensor, read=read: (reads.append(len(shapes)), read(tensor))[1])
    finish(sampler, 1)
    assert set(reads) == {1, 17, 33}


@pytest.mark.parametrize("batch_rows", [256, 6], ids=["running", "waiting"])
def test_an_aborted_job_takes_no_more_work(policy, batch_rows):
    policy.stop_tokens, policy.limits.samples = frozenset(), batch_rows
    sampler, kept = BuiltinEngine(policy), job(prompts=[(1,)], samples_per_prompt=2)
    sampler.add(0, kept)
    sampler.add(1, job(max_tokens=500))
    sampler.step()
    sampler.abort(1)
    shapes = watch_inputs(policy)
    finished = finish(sampler, 1)
    assert sampler.step() == {}
    assert len(shapes) == 5 and max(rows for rows, _ in shapes) <= 2
    assert tokens_of(finished[0]) == tokens_of(sample(policy, kept))


def test_log_probs_that_are_not_finite_raise(policy):
    policy.logits_decoder()
    policy.model.model.norm.weight.data[0] = math.nan
    with pytest.raises(NotFiniteError):
        sample(policy, job())


def test_a_job_can_be_abandoned(policy):
    def raise_if_cancelled():
        raise InterruptedError

    with pytest.raises(InterruptedError):
        sample(policy, job(), raise_if_cancelled)


def test_sequences_that_the_model_cannot_read_are_named(policy):
    assert policy.problem_with([(1, 11)], 2046) is None
    assert "context is 2048" in policy.problem_with([(1, 11)], 2047)
    assert "token id" in policy.problem_with([(1,), (12,)], 1)


def test_a_later_turn_prefills_only_what_the_cache_lacks_and_draws_the_same(policy, monkeypatch):
    engine, read, prefill = BuiltinEngine(policy), [], PagedDecoder._prefill
    first = [job(prompts=[(*[3] * 40, n)], samples_per_prompt=1, seed=n, is_continued=True) for n in range(5)]
    written = generate(engine, *first)
    later = [
        each.model_copy(update={"prompts": ((*each.prompts[0], *own.tokens, 4, 5),)})
        for each, own in zip(first, written, strict=True)
    ]
    expected = generate(BuiltinEngine(policy), *later)
    monkeypatch.setattr(
        PagedDecoder, "_prefill", lambda self, some: read.extend(len(e.tokens) for e in some) or prefill(self, some)
    )
    generate(engine, job(max_tokens=40))  # which takes and frees pages meanwhile
    read.clear()
    found = generate(engine, *later)
    assert read == [3] * 5
    assert [each.tokens for each in found] == [each.tokens for each in expected]
    assert [each.logprobs for each in found] == [pytest.approx(each.logprobs, abs=1e-4) for each in expected]

    engine.flush_prefix_cache()
    generate(engine, later[0])
    policy.limits.samples = 1  # so only the latest prefix has room
    generate(engine, job(prompts=[(7,)], samples_per_prompt=1, is_continued=True))
    generate(engine, later[0])
    assert read[5:] == [len(later[0].prompts[0]), 1, len(later[0].prompts[0])]

import pytest
import torch

from pulse_swarm.inference.sampling import noise_at, sample
from support.groups import job


def gumbel_noise(seed, number, position, vocabulary_size):
    return noise_at(seed, torch.tensor([number]), torch.tensor([position]), torch.arange(vocabulary_size))[0]


def naive_sample(policy, request, number):
    prompt, tokens = request.prompts[number // request.samples_per_prompt], ()
    while len(tokens) < request.max_tokens and not policy.stop_tokens.intersection(tokens):
        logits = policy.model(torch.tensor([prompt + tokens])).logits[0, -1] / request.temperature
        noise = gumbel_noise(request.seed, number, len(tokens), len(logits))
        tokens += (int((logits + noise).argmax()),)
    return tokens


@pytest.mark.parametrize("batch_rows", [256, 5, 1])
def test_batched_cached_sampling_can_be_replayed_one_token_at_a_time(policy, batch_rows):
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


def test_the_noise_is_splitmix64_as_documented():
    def fold(key, counter):
        state = (key + (counter + 1) * 0x9E3779B97F4A7C15) % 2**64
        state = (state ^ state >> 30) * 0xBF58476D1CE4E5B9 % 2**64
        state = (state ^ state >> 27) * 0x94D049BB133111EB % 2**64
        return state ^ state >> 31

    uniform = torch.tensor([(fold(fold(fold(99, 5), 3), token) % 2**23 + 0.5) / 2**23 for token in range(50)])
    torch.testing.assert_close(gumbel_noise(99, 5, 3, 50), -(-uniform.log()).log())


def test_a_job_can_be_abandoned(policy):
    def raise_if_cancelled():
        raise InterruptedError

    with pytest.raises(InterruptedError):
        sample(policy, job(), raise_if_cancelled)


def test_sequences_that_the_model_cannot_read_are_named(policy):
    assert policy.problem_with([(1, 11)], 2046) is None
    assert "context is 2048" in policy.problem_with([(1, 11)], 2047)
    assert "token id" in policy.problem_with([(1,), (12,)], 1)

"""Runs under torchrun: a sharded backend beside one process's, through everything that could hang it.

Rank 0 makes each check, and prints its name once it has passed.
"""

import os
import sys
from dataclasses import replace
from itertools import repeat
from pathlib import Path

import pytest
import torch
from torch.distributed.fsdp import fully_shard

from pulse_node.launch import Launch
from pulse_swarm import Publisher, Replica, weights_hash
from pulse_swarm.config.resources import LEANEST, MemoryPlan
from pulse_swarm.envs.groups import Episode, Turn
from pulse_swarm.errors import NotFiniteError, PatchError
from pulse_swarm.inference.builtin import sample
from pulse_swarm.inference.engine import generate
from pulse_swarm.model.loading import layers_of, load_model
from pulse_swarm.model.policy import Policy
from pulse_swarm.sync import spans
from pulse_swarm.train.backend import train_step
from pulse_swarm.train.fsdp.backend import FsdpBackend, FsdpEngine
from pulse_swarm.train.fsdp.rank import Rank, RankSetup, follow
from support import cheats
from support.groups import job, plan_for, sampled_groups
from support.policies import backend_of, gradient_in
from support.runs import settings_with

CPU = torch.device("cpu")
SETTINGS = settings_with(learning_rate=1e-3)
spans.SPAN_ELEMENTS = 20_001


class CancelledError(Exception):
    pass


def gradient(self) -> torch.Tensor:
    return gradient_in(self)


def largest_share(self) -> float:
    """Of the model and the optimizer's state."""
    held = (
        *self.parameters.weights(),
        *self.master_weights.low_bits,
        *(t for ts in self.adam.moments.values() for t in ts),
    )
    return self.policy.ranks.all_reduce(torch.tensor(sum(map(len, held)) / 4 / len(self.master)), "max").item()


def run_out_once(self, rank: int, is_backward: bool) -> None:
    def fail(*_):
        hook.remove()
        torch.empty(1 << 60, dtype=torch.uint8)

    if self.policy.ranks.rank == rank:
        inner = list(layers_of(self.policy.model)[0].children())[1]
        hook = (inner.register_full_backward_pre_hook if is_backward else inner.register_forward_pre_hook)(fail)


Rank.gradient, Rank.largest_share, Rank.run_out_once = gradient, largest_share, run_out_once


def error_of(found, expected):
    return float((found - expected).norm() / expected.norm())


def check_backend(group, folder, bf16, plan):
    notices, cancel_after = [], []

    def raise_if_cancelled():
        if cancel_after and not cancel_after.pop():
            raise CancelledError

    plain = backend_of(Policy(folder, CPU, trainable=True, bf16=bf16), SETTINGS.grpo)
    sharded = FsdpBackend(group, RankSetup(folder, SETTINGS, bf16, plan), notices.append, raise_if_cancelled)
    theta, rank, engine, close = plain.master[:], sharded.rank, FsdpEngine(sharded), 0.05 if bf16 else 1e-5
    sharded.start_from(theta)
    assert torch.equal(sharded.master[:], theta) and sharded.call(rank.self_test) is None
    assert sharded.call(rank.largest_share) < 1.15 / group.count
    yield "shares"

    def check_gradient(groups):
        expected, found = (each.forward_backward(groups, None, 0.9 * theta) for each in (plain, sharded))
        assert (found.value, found.mean_ratio) == pytest.approx((expected.value, expected.mean_ratio), abs=close)
        assert error_of(sharded.call(rank.gradient), gradient_in(plain)) < close

    def check_samples(*requests):
        found, expected = generate(engine, *requests), [c for each in requests for c in sample(plain.policy, each)]
        assert len(found) == len(expected) and (bf16 or [c.tokens for c in found] == [c.tokens for c in expected])

    groups = sampled_groups(plain.policy)
    for settings in (
        SETTINGS.grpo.model_copy(update={"beta": 0.5, "importance_sampling_level": "sequence"}),
        SETTINGS.grpo,
    ):
        plain.configure(settings)
        sharded.configure(settings)
        check_gradient(groups)
    check_gradient(
        [replace(groups[0], completions=groups[0].completions[:1] * 6, rewards=(1.0, *[0.0] * 5)), groups[1]]
    )
    check_gradient([replace(groups[1], completions=groups[1].completions[:2], rewards=(0.0, 1.0))])
    tokens, turns = (1, 2, 3, 4, 5, 6), (Turn(0, 0, 2), Turn(1, 4, 6))
    episodes = [Episode(tokens=tokens, logprobs=[-2.0] * 6, prompt=(n, 7), turns=turns, transcript=...) for n in (1, 2)]
    check_gradient([replace(groups[0], completions=tuple(episodes), rewards=(0.0, 1.0))])
    yield "gradients of even and uneven batches"
    check_samples(job())
    check_samples(job(prompts=[(1, 2)]))
    check_samples(*(job(prompts=[(n,)], samples_per_prompt=1, max_tokens=n, seed=n) for n in (2, 9, 4)))
    yield "samples"

    for failing, is_backward in ((group.count - 1, False), (0, True), (1, True)):
        sharded.call(rank.run_out_once, failing, is_backward)
        check_gradient(groups)
    sharded.call(rank.run_out_once, 1, False)
    check_samples(job())
    assert len(notices) == 4
    yield "out of memory"

    for work in (lambda: generate(engine, job()), lambda: sharded.forward_backward(groups)):
        cancel_after[:] = [False]
        with pytest.raises(CancelledError):
            work()
    check_gradient(groups)
    yield "a stop"

    train_step(sharded, [replace(each, rewards=(1.0,) * 6) for each in groups])
    forged = cheats.groups_of(job(), cheats.shifted_logprobs(2.0)(plain.policy, job()))
    assert train_step(sharded, forged, plan_for(job(), repeat("screened")), lambda _: theta).verdict.fault
    assert torch.equal(sharded.master[:], theta)
    for _ in range(2):
        results = [train_step(b, groups, plan_for(job(), repeat("drawn")), lambda _: theta) for b in (sharded, plain)]
        assert results[0].verdict == results[1].verdict and len(results[0].verdict.cleared) == 3
    assert error_of(sharded.master[:] - theta, plain.master[:] - theta) < (0.4 if bf16 else 0.1)
    yield "steps, with audits and without signal"

    sharded.load_state_dict(saved := plain.state_dict())
    assert all(torch.equal(each[:], saved[name][:]) for name, each in sharded.state_dict().items())
    yield "another number of ranks' state"

    sharded.start_from(theta.where(torch.arange(len(theta)) < len(theta) - 200, torch.nan))
    with pytest.raises(NotFiniteError):
        generate(engine, job())
    assert (sharded.is_sane(), sharded.repair(theta)) == (False, ["the master weights"])
    assert torch.equal(sharded.master[:], theta)
    yield "repair"


def check_publisher(folder):
    model, replica = (load_model(folder, CPU, torch.bfloat16).model for _ in range(2))
    for module in (*layers_of(model), model):
        fully_shard(module)
    publisher, optimizer = Publisher(model), torch.optim.SGD(model.parameters(), 0.1)
    assert publisher.hash == (base := weights_hash(replica))
    for _ in range(2):
        model(tokens := torch.tensor([[1, 2, 3, int(os.environ["RANK"])]]), labels=tokens).loss.backward()
        optimizer.step()
        Replica(replica).apply(publisher.publish(model))
    assert publisher.hash == weights_hash(replica) != base
    assert all(torch.equal(p.full_tensor(), q) for p, q in zip(model.parameters(), replica.parameters(), strict=True))
    model.register_buffer("extra", torch.ones(1))
    with pytest.raises(PatchError, match="extra"):
        publisher.publish(model)


def main():
    group = Launch.read("trainer", "cpu").join("cpu")
    for folder, variant in zip(map(Path, sys.argv[1::2]), sys.argv[2::2], strict=True):
        plan = MemoryPlan(LEANEST, tokens=256) if "lean" in variant else MemoryPlan(tokens=256, gathers=True)
        if group.rank:
            follow(group)
        else:
            for name in check_backend(group, folder, "bf16" in variant, plan):
                print("passed:", name, flush=True)
            group.close()
        check_publisher(folder)
        if not group.rank:
            print("passed: publisher", flush=True)


if __name__ == "__main__":
    main()

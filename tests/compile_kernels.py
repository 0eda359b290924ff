"""Fills Numba's cache with the kernels that a node uses. The first tests' processes would each compile them."""

import tempfile
from pathlib import Path

import torch

from pulse_swarm import Publisher, Replica
from pulse_swarm.model.batch_limits import BatchLimits
from pulse_swarm.model.policy import Policy
from pulse_swarm.model.tiny import write_tiny_model
from pulse_swarm.train.backend import train_step
from support.groups import sampled_groups
from support.outer import all_reduce, outer_of
from support.policies import backend_of, tensors_in
from support.runs import settings_with

if __name__ == "__main__":
    weights = {"weight": torch.randn(10_000).bfloat16() / 100}
    for exchange, local_momentum in (("packed", None), ("packed", False), ("exact", True), ("exact", False)):
        settings = settings_with(exchange=exchange, local_momentum=local_momentum, shards=1, learning_rate=1e-4)
        outer = outer_of(weights, settings)
        (sent,) = outer.compress(outer.theta + 1e-4, 8)
        outer.sketches([sent.local_copy], "0" * 64)
        outer_of(weights, settings).check_sum(0, sent.shard, [8], [])
        outer.preview(sums := all_reduce(outer, [[sent]] * 2, [8, 8]), [8, 8], outer.weights_hash())
        outer.apply(sums, [8, 8])
    Replica(weights).apply(Publisher(weights).publish(tensors_in(outer.shared.weights())))
    with tempfile.TemporaryDirectory() as folder:
        write_tiny_model(Path(folder))
        for bf16 in (False, True):
            policy = Policy(Path(folder), torch.device("cpu"), trainable=True, bf16=bf16, limits=BatchLimits(tokens=32))
            train_step(backend_of(policy, settings.grpo), sampled_groups(policy))

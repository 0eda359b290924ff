"""Fills Numba's cache with the kernels that a node uses. The first tests' processes would each compile them."""

import tempfile
from pathlib import Path

import torch

from pulse_swarm import Publisher, Replica
from pulse_swarm.loco.error_feedback import ErrorFeedback
from pulse_swarm.loco.shards import sum_shards
from pulse_swarm.loco.shared_state import SharedState
from pulse_swarm.model.batch_limits import BatchLimits
from pulse_swarm.model.policy import Policy
from pulse_swarm.model.tiny import write_tiny_model
from pulse_swarm.sync.tensors import InMemory
from pulse_swarm.train.backend import train_step
from support.groups import sampled_groups
from support.policies import backend_of, tensors_in
from support.runs import settings_with

if __name__ == "__main__":
    weights = {"weight": torch.randn(10_000).bfloat16() / 100}
    for exchange in ("packed", "exact"):
        shared = SharedState(
            InMemory(weights), settings := settings_with(exchange=exchange, shards=1, learning_rate=1e-4)
        )
        (sent,) = ErrorFeedback(shared.layout, settings).compress(shared.theta, shared.theta + 1e-4)
        sums = [sum_shards([sent.shard] * 2, shared.theta, exchange)]
        shared.preview(sums, 2, shared.weights_hash())
        shared.apply(sums, 2)
    Replica(weights).apply(Publisher(weights).publish(tensors_in(shared.weights())))
    with tempfile.TemporaryDirectory() as folder:
        write_tiny_model(Path(folder))
        for bf16 in (False, True):
            policy = Policy(Path(folder), torch.device("cpu"), trainable=True, bf16=bf16, limits=BatchLimits(tokens=32))
            train_step(backend_of(policy, settings.grpo), sampled_groups(policy))

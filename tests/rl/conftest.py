import pytest
import torch

from pulse_swarm.rl.policy import Policy


@pytest.fixture
def policy(tiny_model, tiny_weights):
    """Sharper than the tiny model starts out, so that context and position matter to it."""
    policy = Policy(tiny_model, torch.device("cpu"), trainable=True)
    policy.load({name: weight * (4 if weight.dim() == 2 else 1) for name, weight in tiny_weights.items()})
    return policy

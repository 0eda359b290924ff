"""A policy's weights and gradients by their checkpoint names, and backends on the CPU."""

import torch

from pulse_swarm.config.resources import ALL_ON_DEVICE
from pulse_swarm.loco.layout import Layout
from pulse_swarm.sync.spans import spans_of
from pulse_swarm.train.device_backend import DeviceBackend


@torch.no_grad()
def load(policy, weights):
    for name, binding in policy.loaded.bindings.items():
        binding.view_of(binding.base).copy_(weights[name].bfloat16())
    return policy


def take_gradients(policy):
    """Returns the accumulated gradients, and clears them."""
    bound = policy.loaded.bindings.items()
    gradients = {name: each.view_of(each.base.grad).contiguous() for name, each in bound if each.base.grad is not None}
    policy.model.zero_grad()
    return gradients


def flatten(tensors):
    return torch.cat([tensors[name].flatten() for name in sorted(tensors)]).float()


def tensors_in(weights):
    """Returns `Weights` as whole tensors."""
    return {name: spans_of(weights, name)[:].view(spec.shape) for name, spec in weights.specs.items()}


def backend_of(policy, settings, weights=None, placement=ALL_ON_DEVICE):
    """It starts from these weights, or else from the policy's."""
    backend = DeviceBackend(policy, Layout(policy.loaded.specs, 1), settings, placement)
    if weights:
        backend.start_from(flatten(weights))
    return backend


def gradient_in(backend):
    """Returns a backend's gradient, flat, and gathered from all ranks."""
    parameters, totals = backend.parameters, backend.gradients.totals
    tensors = [totals.get(number, torch.zeros_like(each)) for number, each in enumerate(parameters.weights())]
    return parameters.read(tensors, slice(0, parameters.layout.size)).float()


def set_gradient(backend, value):
    backend.gradients.totals = {n: torch.full_like(each, value) for n, each in enumerate(backend.parameters.weights())}

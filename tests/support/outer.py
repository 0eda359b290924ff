"""A real outer optimizer for a few tensors, without a state folder."""

from types import SimpleNamespace

from pulse_swarm.loco.pulse_loco import PulseLoco
from pulse_swarm.sync.tensors import InMemory


def outer_of(weights, settings):
    return PulseLoco(SimpleNamespace(checked=lambda: InMemory(weights)), settings)


def all_reduce(outer, contributions, steps):
    """Returns the sum of each shard of some results of `compress`."""
    shards = zip(*contributions, strict=True)
    return [outer.reduce(number, [part.shard for part in parts], steps) for number, parts in enumerate(shards)]

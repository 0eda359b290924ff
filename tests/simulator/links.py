"""A simulated run whose links have a limited rate, and whose shards and patches weigh what real ones do."""

from collections import defaultdict
from typing import NamedTuple
from unittest.mock import patch

import msgpack
from blake3 import blake3

from simulator.toys import ToyOuterOptimizer
from simulator.world import World

PART, SUM = -1, -2  # coins that never count


class RoundBytes(NamedTuple):
    contribution: float
    sums: float
    patch: float


def marked(shard, kind, source):
    """Makes a shard's bytes unique and names its kind. Empty ones would be alike, and so never be fetched."""
    unique = -3 - int.from_bytes(blake3(source).digest(6))
    return msgpack.packb([(kind, 0), (unique, 0), *msgpack.unpackb(shard)])


class MarkingOuterOptimizer(ToyOuterOptimizer):
    def compress(self, master, steps, rate=None):
        sent = super().compress(master, steps, rate)
        source = self.true_hash.encode() + b"".join(each.shard for each in sent)
        return [each._replace(shard=marked(each.shard, PART, source + bytes([n]))) for n, each in enumerate(sent)]

    def reduce(self, shard, parts, steps, rate=None):
        first, *others = parts = list(parts)
        return marked(super().reduce(shard, parts, steps), SUM, b"".join(parts)) if others else first


class LinkedWorld(World):
    """Each host has one link with this rate in each direction, and any two reach each other directly."""

    def __init__(self, bits_per_second, delay_seconds, sizes, seed=0, **settings):
        super().__init__(seed, **settings)
        self._rate, self._sizes = bits_per_second / 8, sizes
        self._free_at = defaultdict(float)
        self.internet.delay, self.internet.transfer_seconds = (delay_seconds, delay_seconds), self._transfer_seconds

    def __enter__(self):
        self._cleanup.enter_context(patch("simulator.toys.ToyOuterOptimizer", MarkingOuterOptimizer))
        return super().__enter__()

    def _transfer_seconds(self, sender, receiver, blob):
        for end in (ends := ((sender, "up"), (receiver, "down"))):
            self._free_at[end] = max(self._free_at[end], self.now) + self._size_of(blob) / self._rate
        return max(self._free_at[end] for end in ends) - self.now

    def _size_of(self, blob):
        shards = self.run.body.settings.swarm.shards
        for kind, size in ((PART, self._sizes.contribution), (SUM, self._sizes.sums)):
            if msgpack.packb((kind, 0)) in blob[:6]:
                return size / shards
        return self._sizes.patch if blob[64:65] == b">" else len(blob)


def busy_shares(world, trainers, rounds):
    """Plays so many rounds. Returns the share of that time that each trainer was in inner steps, and the time."""
    began, before = world.now, [host.stepping_seconds(world.now) for host in trainers]
    world.reach(world.bootstrap.head.round + rounds, [world.bootstrap], seconds=1e5)
    seconds = world.now - began
    return [(host.stepping_seconds(world.now) - b) / seconds for host, b in zip(trainers, before, strict=True)], seconds

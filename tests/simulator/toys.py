"""Arithmetic in which work can be traced: each inner step mints one numbered coin, and a tensor is a bag of coins."""

from collections import Counter
from types import SimpleNamespace

import msgpack
from blake3 import blake3

from pulse_swarm.errors import DamageError, PatchError, PeerError
from pulse_swarm.loco.residual import Sent
from pulse_swarm.loco.shared import Preview
from pulse_swarm.protocol.jobs import Completion, SamplingJob
from pulse_swarm.rl.grpo import Loss
from pulse_swarm.rl.samples import Group
from simulator.clock import PROCESS

JOB = SamplingJob(prompts=[[1]], samples_per_prompt=1, max_tokens=1, temperature=1, seed=0)
COMPLETIONS = (Completion(tokens=[1], log_probs=[-1]),)


def pack(coins):
    return msgpack.packb(sorted((coin, count) for coin, count in coins.items() if count))


def added(*bags):
    """Each is a Counter, or a packed one. Unlike `+`, this keeps negative counts."""
    total = Counter()
    for bag in bags:
        total.update(dict(msgpack.unpackb(bag)) if isinstance(bag, bytes) else bag)
    return total


def hash_of(theta, momentum):
    return blake3(pack(theta) + momentum.encode()).hexdigest()


def next_momentum(momentum, total, steps):
    """Depends on every step so far and on their order, as the real one does."""
    return blake3(f"{momentum}:{steps}".encode() + pack(total)).hexdigest()


BASE_HASH = hash_of(Counter(), "")


def mark_of(coins, challenge):
    power = int(challenge[:8], 16)
    return float(sum(count * pow(coin + 2, power, 1_000_003) for coin, count in coins.items())), 0, 0, 0


def flip(digest, flipped):
    return blake3((digest + flipped).encode()).hexdigest() if flipped else digest


def patch_between(old_hash, new_hash):
    return f"{old_hash}>{new_hash}".encode()


class Toy:
    flipped = ""  # once set, every hash is wrong until the weights are loaded afresh
    task = SimpleNamespace(
        draw=lambda share, batch: [],
        training_job=lambda rows, seed: JOB,
    )

    def __init__(self):
        self._process = PROCESS.get()
        self._process.toy = self

    def problem_with(self, *_):
        return None

    def sample(self, job):
        return COMPLETIONS

    def hash_weights(self):
        return flip(self.weights_hash, self.flipped)

    def write_weights(self, file):
        file.write(patch_between(BASE_HASH, self.weights_hash))


class ToySampler(Toy):
    def __init__(self, *_):
        super().__init__()
        self.reset()

    def reset(self):
        self.weights_hash, self.flipped = BASE_HASH, ""

    def apply(self, patch, weights_hash):
        if patch != patch_between(self.hash_weights(), weights_hash):
            raise PatchError("the patch is for other weights")
        self.weights_hash = weights_hash


class ToyLearning(Toy):
    snapshot_padding = 0

    def __init__(self, manifest, folder, *_):
        super().__init__()
        self._shards, self._folder = manifest.settings.swarm.shards, folder
        self._max_staleness = manifest.settings.swarm.max_staleness
        self.residual, self.progress = Counter(), Counter()
        self.reset(None)

    @property
    def weights_hash(self):
        return hash_of(self.theta, self.momentum)

    def close(self):
        pass

    def problem_with(self, job, completions):
        return None if len(completions) == job.samples else "the wrong number of completions"

    def score(self, rows, job, completions):
        return [Group((1,), tuple(completions), (1.0,))]

    def start_round(self, rounds_done=0):
        self.progress = Counter()

    def step(self, groups, inspection):
        self.progress[self._process.mint()] = 1
        self._process.audit()
        return Loss(0.0, 1.0)

    def bank(self):
        self.residual = added(self.residual, self.progress)

    def send(self):
        coins, self.residual = added(self.residual, self.progress), Counter()
        shards = [pack({c: n for c, n in coins.items() if c % self._shards == k}) for k in range(self._shards)]
        return [Sent(shard, shard) for shard in shards]

    def add(self, receipts, sign):
        self.residual = added(self.residual, {coin: sign * count for coin, count in added(*receipts).items()})

    def forget(self):
        self.residual = Counter()
        self._process.write_off()

    def marks(self, receipts, challenge):
        return [mark_of(added(receipt), challenge) for receipt in receipts]

    def sum(self, shard, parts):
        return pack(added(*parts))

    def check_sum(self, shard, total, contributors, witnesses):
        if witnesses and mark_of(added(total), witnesses[0].challenge)[0] != sum(w.marks[shard][0] for w in witnesses):
            raise PeerError("a sum that is not the sum of its parts")

    def preview(self, sums, steps, base_hash):
        after = flip(hash_of(*self._stepped(sums, steps)), self.flipped)
        return Preview(after, after, patch_between(base_hash, after), 0)

    def advance(self, sums, steps):
        self.theta, self.momentum = self._stepped(sums, steps)
        self.rounds_kept = min(self.rounds_kept + 1, self._max_staleness)

    def hashes(self):
        return self.hash_weights(), self.hash_weights()

    def state_hash(self):
        return self.hash_weights()

    def is_sane(self):
        return True

    def repair(self):
        return []

    def reset(self, snapshot):
        theta, self.momentum, *_ = msgpack.unpackb(snapshot) if snapshot else (Counter(), "")
        self.theta, self.rounds_kept, self.flipped = added(theta), 0, ""

    def write_state(self, file):
        file.write(msgpack.packb([pack(self.theta), self.momentum + self.flipped, bytes(self.snapshot_padding)]))

    def save(self, bookmark):
        self._folder.write("checkpoint", (bookmark, self.theta, self.momentum + self.flipped, self.residual))

    def restore(self):
        checkpoint = self._folder.files.get("checkpoint")
        if isinstance(checkpoint, bytes):
            raise DamageError("the checkpoint is damaged")
        if checkpoint:
            _, self.theta, self.momentum, self.residual = checkpoint
        return checkpoint and checkpoint[0]

    def _stepped(self, sums, steps):
        total = added(*sums)
        return added(self.theta, total), next_momentum(self.momentum, total, steps)

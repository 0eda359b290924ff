"""Arithmetic in which work can be traced: each inner step mints one numbered coin, and a tensor is a bag of coins."""

from collections import Counter

import msgpack
from blake3 import blake3

from pulse_node.parts import RolloutParts, TrainerParts
from pulse_swarm.envs.datasets.rows import Row
from pulse_swarm.envs.episodes import EpisodeGroup, Transcript
from pulse_swarm.envs.groups import Group, turns_of
from pulse_swarm.envs.open_groups import OpenGroup
from pulse_swarm.errors import DamageError, PatchError, PeerError
from pulse_swarm.loco.outer_optimizer import CompressedShard
from pulse_swarm.loco.shared_state import StepPreview
from pulse_swarm.protocol.sampling import Completion, SamplingJob
from pulse_swarm.train.backend import OptimizerStep
from pulse_swarm.train.grpo import Loss
from pulse_swarm.verify.replay import AuditFinding
from simulator.clock import PROCESS

JOB = SamplingJob(prompts=[[1]], samples_per_prompt=1, max_tokens=1, temperature=1, seed=0)
COMPLETION = Completion(tokens=[1], logprobs=[-1])
ROW = Row("1", {})
FIRST_RATE = 1e-6  # an amendment sets a multiple of it


def pack(coins):
    return msgpack.packb(sorted((coin, count) for coin, count in coins.items() if count))


def added(*bags):
    """Each is a Counter, or a packed one. Unlike `+`, this keeps negative counts."""
    total = Counter()
    for bag in bags:
        total.update(dict(msgpack.unpackb(bag)) if isinstance(bag, bytes) else bag)
    return Counter({coin: count for coin, count in total.items() if count})


def negated(coins):
    return {coin: -count for coin, count in coins.items()}


def scaled(coins, rate, power):
    """Turns coins into a shard's units (1) or back (-1). The unit follows the learning rate, as the real one does."""
    units = round((rate or FIRST_RATE) / FIRST_RATE)
    return Counter(
        {coin: n * units if power > 0 else n / units if n % units else n // units for coin, n in coins.items()}
    )


def hash_of(theta, momentum):
    return blake3(pack(theta) + momentum.encode()).hexdigest()


def next_momentum(momentum, total, steps):
    """Depends on every step so far and on their order, as the real one does."""
    return blake3(f"{momentum}:{list(steps)}".encode() + pack(total)).hexdigest()


BASE_HASH = hash_of(Counter(), "")


def sketch_of(coins, challenge):
    power = int(challenge[:8], 16)
    return float(sum(count * pow(coin + 2, power, 1_000_003) for coin, count in coins.items())), 0, 0, 0


def flip(digest, flipped):
    return blake3((digest + flipped).encode()).hexdigest() if flipped else digest


def patch_between(old_hash, new_hash):
    return f"{old_hash}>{new_hash}".encode()


def environment_of(settings):
    return ToyEnvironment(settings.grpo.prompts_per_step, settings.task.max_tool_calling_iterations)


class ToyLoader:
    """Stands in for `Loader`. It shows the process its parts, for the auditor."""

    def load_trainer(self, manifest, folder, _model):
        process = PROCESS.get()
        process.weights = outer = ToyOuterOptimizer(manifest.settings.swarm, process.write_off)
        process.backend = backend = ToyBackend(process.mint, process.audit)
        return TrainerParts(
            environment_of(manifest.settings),
            ToyEngine(),
            backend,
            outer,
            ToyCheckpointFile(folder),
        )

    def load_environment(self, manifest, folder, _model, _engine):
        folder.blobs.read(manifest.data)
        return environment_of(manifest.settings)

    def load_rollout(self, *_):
        PROCESS.get().weights = weights = ToyRolloutWeights()
        return RolloutParts(ToyEngine(), weights, "toy", "it is simulated")


class ToyEngine:
    stop_tokens = frozenset()
    max_samples, max_length = 1, 100

    def __init__(self):
        self._jobs = {}

    def add(self, number, job):
        self._jobs[number] = job

    def abort(self, number):
        self._jobs.pop(number, None)

    def step(self):
        jobs, self._jobs = self._jobs, {}
        return {number: [self.complete(job)] * job.samples for number, job in jobs.items()}

    def flush_prefix_cache(self):
        pass

    def complete(self, job):
        return COMPLETION

    def problem_with(self, sequences, new_tokens):
        return None if max(map(max, sequences)) < 100 else "a token id that the model does not have"


class ToyEnvironment:
    held_out = (ROW,)

    def __init__(self, prompts_per_step=1, tool_calls=None):
        """With `tool_calls`, its completions are episodes that make so many."""
        self._rows, self._tool_calls = [ROW] * prompts_per_step, tool_calls

    def draw(self, share, batch):
        return self._rows

    def training_job(self, rows, seed):
        return JOB.model_copy(update={"seed": seed, "prompts": JOB.prompts * len(rows)})

    def held_out_job(self):
        return JOB

    def begin(self, row, job):
        if self._tool_calls is None:
            return OpenGroup(job)
        return EpisodeGroup(job, [Transcript(0, row, job.prompts[0]) for _ in range(job.samples)])

    def advance(self, groups):
        for group in (group for group in groups if group.needs_environment):
            for each in group.transcripts:
                if len(each.turns) <= self._tool_calls:
                    result = [2] * bool(each.turns)
                    each.budget = len(each.tokens) + len(result) + group.job.max_tokens
                    each.add_results([], result)
            group.is_advanced = True

    def turns(self, row, completion):
        return []

    def reward(self, rows, job, completions, step=0):
        size = job.samples_per_prompt
        return [Group((1,), tuple(completions[n * size : (n + 1) * size]), (1.0,) * size) for n in range(len(rows))]

    def reply(self, row, completion):
        return "1"

    def close(self):
        pass


class ToyBackend:
    """Its master weights are the coins that it started from, and those that it has minted since."""

    def __init__(self, mint, after_step=lambda: None):
        self._mint, self._after_step = mint, after_step
        self.start_from({})

    def configure(self, settings):
        pass

    def start_from(self, origin, steps=0):
        self.master, self.steps = added(origin), steps

    def shift(self, start, stop, distances):
        self.master = added(self.master, distances)

    def forward_backward(self, groups, screened=None, reference=None):
        return Loss(0.0, 1.0)

    def zero_grad(self):
        pass

    def optimizer_step(self, schedule=1.0):
        self.master[self._mint()] = 1
        self.steps += 1
        self._after_step()
        return OptimizerStep()

    def replay(self, plan, groups, weights):
        for number, group in groups.items():
            claimed = {each.logprobs[turn.start] for each in group.completions for turn in turns_of(each)}
            yield number, AuditFinding(2.0 * (claimed != {-1}), "false log-probs")

    def is_sane(self):
        return True

    def repair(self, origin, is_suspect=False):
        return []

    def state_dict(self):
        return {}

    def load_state_dict(self, saved):
        return []


class ToyWeights:
    flipped = ""  # once set, every hash is wrong until the weights are loaded afresh

    def weights_hash(self):
        return flip(self.true_hash, self.flipped)

    def write_weights(self, file):
        file.write(patch_between(BASE_HASH, self.true_hash))


class ToyRolloutWeights(ToyWeights):
    def __init__(self):
        self.reset()

    def reset(self):
        self.true_hash, self.flipped = BASE_HASH, ""

    def apply(self, patch, result_hash):
        if patch != patch_between(self.weights_hash(), result_hash):
            raise PatchError("the patch is for other weights")
        self.true_hash = result_hash


class ToyOuterOptimizer(ToyWeights):
    snapshot_padding = 0
    base_weights = ()

    def __init__(self, rules, on_discard=lambda: None):
        self._rules, self._on_discard = rules, on_discard
        self.buffer = Counter()
        self.load_snapshot(None)

    @property
    def true_hash(self):
        return hash_of(self.theta, self.momentum)

    def weights_at(self, rounds_ago):
        return {}

    @property
    def origin(self):
        return added(self.theta, *self._in_flight)

    def set_in_flight(self, local_copies, rate=None):
        self._in_flight = [scaled(added(each), rate, -1) for each in local_copies]

    def accumulate(self, master):
        self.buffer = added(self.buffer, master, negated(self.origin))

    def compress(self, master, steps, rate=None):
        assert not self._in_flight
        self.accumulate(master)
        coins, self.buffer, count = scaled(self.buffer, rate, 1), Counter(), self._rules.shards
        shards = [pack({c: n for c, n in coins.items() if c % count == k}) for k in range(count)]
        return [CompressedShard(shard, shard) for shard in shards]

    def add_back(self, local_copies, sign, rate=None):
        coins = scaled(added(*local_copies), rate, -1)
        self.buffer = added(self.buffer, {coin: sign * count for coin, count in coins.items()})

    def discard_unsent(self):
        self.buffer = Counter()
        self._on_discard()

    def sketches(self, local_copies, challenge):
        return tuple(sketch_of(added(local_copy), challenge) for local_copy in local_copies)

    def reduce(self, shard, parts, steps, rate=None):
        return pack(added(*parts))

    def check_sum(self, shard, total, steps, attestations, rate=None):
        attested = sum(each.sketches[shard][0] for each in attestations)
        if attestations and sketch_of(added(total), attestations[0].challenge)[0] != attested:
            raise PeerError("a sum that is not the sum of its parts")

    def preview(self, sums, steps, base_hash, stale_steps=0, rate=None):
        after = flip(hash_of(*self._stepped(sums, [*steps, stale_steps], rate)), self.flipped)
        return StepPreview(after, after, patch_between(base_hash, after), 0)

    def apply(self, sums, steps, shift=None, stale_steps=0, rate=None):
        before = self.origin
        (self.theta, self.momentum), self._in_flight = self._stepped(sums, [*steps, stale_steps], rate), ()
        if shift:
            shift(0, 0, added(self.theta, negated(before)))
        self.rounds_kept = min(self.rounds_kept + 1, self._rules.max_staleness)

    def state_hash(self):
        return self.weights_hash()

    def write_snapshot(self, file):
        file.write(msgpack.packb([pack(self.theta), self.momentum + self.flipped, bytes(self.snapshot_padding)]))

    def load_snapshot(self, snapshot):
        theta, self.momentum, *_ = msgpack.unpackb(snapshot) if snapshot else (Counter(), "")
        self.theta, self.rounds_kept, self.flipped, self._in_flight = added(theta), 0, "", ()

    def repair(self):
        return []

    def state_dict(self):
        return {"theta": self.theta, "momentum": self.momentum + self.flipped, "residual": self.buffer}

    def load_state_dict(self, saved):
        self.theta, self.momentum, self.buffer = saved["theta"], saved["momentum"], saved["residual"]

    def _stepped(self, sums, steps, rate):
        total = scaled(added(*sums), rate, -1)
        return added(self.theta, total), next_momentum(self.momentum, total, steps)


class ToyCheckpointFile:
    def __init__(self, folder):
        self._folder = folder

    def exists(self):
        return "checkpoint" in self._folder.files

    def save(self, metadata, tensors):
        self._folder.write("checkpoint", (metadata, tensors))

    def load(self):
        if isinstance(saved := self._folder.files["checkpoint"], bytes):
            raise DamageError("the checkpoint is damaged")
        return saved

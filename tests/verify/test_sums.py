"""Contributions and sums that no honest trainer makes: the arithmetic, and then whole rounds in the simulator."""

import pytest
import torch

import pulse_kernels
from pulse_kernels import Sparse
from pulse_node.attestations import Attestations
from pulse_swarm.errors import PeerError
from pulse_swarm.loco.rules import gate_rule
from pulse_swarm.loco.shards import BadShardError
from pulse_swarm.protocol.chain import Chain
from pulse_swarm.protocol.messages import Attestation
from pulse_swarm.protocol.validation import challenge_of
from pulse_swarm.protocol.wire import sign
from pulse_swarm.verify import sums as verify_sums
from simulator.clock import PROCESS
from simulator.toys import ToyOuterOptimizer, added, pack
from simulator.world import World
from support.runs import blob, commit, contribution, digest, identity, manifest, settings_with

MODES = ["packed", "exact", "dense"]
SIZE, CHALLENGE = 50_000, digest("challenge")


def weights():
    """Of every size, with zeros and the edges of binades among them."""
    theta = torch.randn(SIZE) * 10 ** torch.empty(SIZE).uniform_(-6, 1)
    theta[:300] = torch.tensor([0.0, 1.0, 2 - 2**-9, -0.5, 1 + 2**-8, -(2**-130)]).repeat(50)
    return theta


def sent_by_an_honest_trainer(theta, rule):
    update = torch.randn(SIZE) * rule.reach * 10 ** torch.empty(SIZE).uniform_(-3, 1)
    update[::7] = theta[::7] * torch.randn(len(theta[::7])) * 0.01  # about an ulp, and beyond the clamp
    return pulse_kernels.gate(theta, theta - update, torch.zeros(SIZE), rule)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("learning_rate", [1e-12, 1e-6, 2e-5, 1e-2])
def test_all_that_the_gate_sends_passes_and_so_does_its_sum(mode, learning_rate):
    theta, rule = weights(), gate_rule(settings_with(exchange=mode, learning_rate=learning_rate))
    parts = [sent_by_an_honest_trainer(theta, rule) for _ in range(8)]
    for part in parts:
        verify_sums.check_part(part, theta, rule)
    parts *= 31  # the most rounding, and every bound reached at once
    total = pulse_kernels.sparse_sum(parts, SIZE)
    verify_sums.check_bound(total, theta, rule, len(parts))
    verify_sums.check_sketches(total, CHALLENGE, [verify_sums.sketch_of(part, CHALLENGE) for part in parts[:8]] * 31)


@pytest.mark.parametrize("mode", MODES)
def test_one_entry_beyond_the_honest_bound_is_refused(mode):
    theta, rule = torch.ones(2), gate_rule(settings_with(exchange=mode))
    clamped = pulse_kernels.gate(theta, theta - 1, torch.zeros(2), rule)
    verify_sums.check_part(clamped, theta, rule)
    clamped.values[1] += 1 if mode == "packed" else 1e-8
    with pytest.raises(PeerError, match="beyond"):
        verify_sums.check_part(clamped, theta, rule)


@pytest.mark.parametrize(("mode", "value"), [("packed", 3), ("exact", 3e-6), ("exact", 0.0)])
def test_a_shard_that_is_denser_than_the_gate_allows_is_refused(mode, value):
    everywhere = Sparse(torch.arange(SIZE), torch.full([SIZE], value))
    with pytest.raises(PeerError, match="denser"):
        verify_sums.check_part(everywhere, weights(), gate_rule(settings_with(exchange=mode)))


@pytest.mark.parametrize("mode", MODES)
def test_a_sum_that_leaves_out_scales_or_alters_a_part_does_not_match_its_attestations(mode):
    theta, rule = weights(), gate_rule(settings_with(exchange=mode))
    parts = [sent_by_an_honest_trainer(theta, rule) for _ in range(4)]
    total = pulse_kernels.sparse_sum(parts, SIZE)
    nudged = total.values.clone()
    nudged[len(nudged) // 2] += 1 if mode == "packed" else total.values.norm() / 500  # the least that is claimed
    wrong = [pulse_kernels.sparse_sum(parts[1:], SIZE), Sparse(total.indices, 2 * total.values)]
    for number in range(20):
        sketches = [verify_sums.sketch_of(part, digest(number)) for part in parts]
        for entries in (*wrong, Sparse(total.indices, nudged)):
            with pytest.raises(PeerError, match="not the sum"):
                verify_sums.check_sketches(entries, digest(number), sketches)


def test_a_commit_needs_each_contributors_attestation_of_its_very_sums():
    run = manifest()
    chain, trainers = Chain(run), sorted(map(identity, "ab"), key=lambda who: who.peer_id)
    parts, sums = [contribution(run, who, chain.root) for who in trainers], [blob(shard) for shard in range(3)]

    def attestations(signers, of_sums):
        bodies = [
            Attestation(contribution=c.id, challenge=challenge_of(of_sums), sketches=[[0] * 4] * 3) for c in parts
        ]
        return list(map(sign, signers, bodies))

    for wrong in (
        [],
        attestations(trainers[:1], sums),
        attestations(trainers[:1] * 2, sums),
        attestations(trainers, sums[::-1]),
    ):
        with pytest.raises(PeerError, match="attest"):
            chain.add(commit(run, trainers[0], chain.root, parts, sums=sums, attestations=wrong))
    chain.add(commit(run, trainers[0], chain.root, parts, sums=sums, attestations=attestations(trainers, sums)))


def adds_to_its_sums(monkeypatch, is_cheat):
    def add_up(self, shard, parts, steps, rate=None):
        parts = list(parts)
        return pack(added(*parts, {-1: is_cheat() * (len(parts) > 1)}))

    monkeypatch.setattr(ToyOuterOptimizer, "reduce", add_up)


def attests_falsely(monkeypatch, is_cheat):
    honest = ToyOuterOptimizer.sketches
    monkeypatch.setattr(
        ToyOuterOptimizer, "sketches", lambda *given: [(mark[0] + is_cheat(), *mark[1:]) for mark in honest(*given)]
    )


def sends_a_bad_part(monkeypatch, is_cheat):
    """Two shards of three are bad, so not every owner can tell."""
    send, add_up, check = ToyOuterOptimizer.compress, ToyOuterOptimizer.reduce, ToyOuterOptimizer.check_sum

    def spoilt(self, master, steps, rate=None):
        *most, last = send(self, master, steps)
        return [*(sent._replace(shard=pack(added(sent.shard, {-1: is_cheat()}))) for sent in most), last]

    def strict(self, shard, total, steps, attestations, rate=None):
        if len(steps) == 1:
            careful(self, shard, [total], steps)
        elif not is_cheat():
            check(self, shard, total, steps, attestations)

    def careful(self, shard, parts, steps, rate=None):
        parts = list(parts)
        for position in (position for position, part in enumerate(parts) if -1 in added(part) and not is_cheat()):
            raise BadShardError("a shard with entries beyond what honest steps can move", position)
        return add_up(self, shard, parts, steps)

    monkeypatch.setattr(ToyOuterOptimizer, "compress", spoilt)
    monkeypatch.setattr(ToyOuterOptimizer, "reduce", careful)
    monkeypatch.setattr(ToyOuterOptimizer, "check_sum", strict)


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize(
    ("cheat", "reason"),
    [
        (adds_to_its_sums, "a wrong sum of shard"),
        (attests_falsely, "a false attestation"),
        (sends_a_bad_part, "beyond"),
    ],
)
def test_the_cheat_is_named_and_rounds_go_on_without_it(cheat, reason, seed, monkeypatch):
    with World(seed, exchange_timeout_seconds=20.0) as world:
        world.start(world.bootstrap)
        liar, *honest = world.add("trainer", 3)
        world.reach(2)
        world.suspects.add(liar.peer_id)
        cheat(monkeypatch, lambda: int(PROCESS.get().peer_id == liar.peer_id))
        trace = Attestations.trace

        async def never_against_itself(self, *given):
            return None if PROCESS.get().peer_id == liar.peer_id else await trace(self, *given)

        monkeypatch.setattr(Attestations, "trace", never_against_itself)
        world.auditor.on_damage(liar.peer_id)
        world.auditor.check_weights = lambda *_: None  # the liar's own history has wrong ones
        world.reach(20, honest)
        blamed = [why for host in honest for _, why in host.rejections]
        assert any(reason in why for why in blamed), blamed
        assert all(-1 not in host.process.weights.theta for host in honest)

"""One real swarm on loopback meets one misbehaving peer after another. It must name each, and go on learning."""

import asyncio
from contextlib import AsyncExitStack, closing, suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import ClassVar

import msgpack
import pytest
import torch

from pulse_kernels import Sparse, sparse_sum
from pulse_node.compute_thread import ComputeThread
from pulse_node.parts import Loader
from pulse_node.rollout import serve_rollouts
from pulse_node.trainer import train
from pulse_swarm import Publisher
from pulse_swarm.errors import PeerError, RefusedError, UnavailableError
from pulse_swarm.inference.builtin import sample
from pulse_swarm.loco.pulse_loco import PulseLoco
from pulse_swarm.loco.shards import encode_shard
from pulse_swarm.model.policy import Policy
from pulse_swarm.protocol import methods
from pulse_swarm.protocol.chain import Chain
from pulse_swarm.protocol.messages import Order, Position
from pulse_swarm.protocol.rate_limits import MAX_STREAMS
from pulse_swarm.protocol.wire import Signed, encode, sign
from pulse_swarm.store.blobs import reference_to
from pulse_swarm.store.folder import StateFolder
from pulse_swarm.store.weights import BaseWeights
from support import cheats
from support.groups import job
from support.hostile import altered_node, puppet_among, running
from support.peers import eventually
from support.policies import load
from support.processes import ENDLESS, Process, Swarm, assert_agree, fetch, hashes_in, wait_until
from support.runs import commit, contribution, digest, identity


@dataclass
class Honest:
    bootstrap: Process
    trainer: Process
    rollout: Process

    def __iter__(self):
        return iter(vars(self).values())

    def head(self):
        folder = StateFolder(self.bootstrap.folder)
        return folder.load_head(Chain(folder.run()))

    async def goes_on(self):
        """Both nodes get to the same new rounds, made by the honest trainer alone."""
        first = self.trainer.events("synced")[-1]["round"] + 2

        def agree():
            last = self.rollout.events("synced")[-1]
            is_shared = hashes_in(self.trainer.folder).get(last["round"]) == last["weights_hash"]
            return last["round"] >= first and is_shared and last["contributors"] == [self.trainer.peer_id]

        await eventually(agree)


async def refuses(process, peer, *reasons):
    def heard():
        return [event["reason"] for event in process.events("rejected") if event["peer_id"] == peer]

    with suppress(TimeoutError):
        await eventually(lambda: any(reason in given for reason in reasons for given in heard()))
        return
    pytest.fail(f"{process.folder.name} refused {heard()}:\n{process.output[-3000:]}")


@pytest.fixture(scope="module")
def honest(tmp_path_factory, tiny_model):
    """`exact`, since only FP32 shards can hold NaN. The steps are many, so that rounds leave a core to the cheats."""
    with Swarm(tmp_path_factory.mktemp("hostile"), tiny_model, forks=True) as swarm:
        swarm.write_run(open=False, rounds=ENDLESS, exchange="exact", outer_momentum=0.5, inner_steps=8)
        bootstrap = swarm.bootstrap()
        rollout = swarm.node("rollout-1", bootstrap.address)
        trainer = swarm.node("trainer-1", bootstrap.address, "--invite", bootstrap.invite)
        rollout.reach(3)
        yield (honest := Honest(bootstrap, trainer, rollout))

        # Through it all, the swarm must have learned, and refused no honest peer.
        assert trainer.expect("eval")["score"] < 0.2
        wait_until(lambda: trainer.events("eval")[-1]["score"] > 0.9, "the task to be learned")
        assert_agree(trainer, rollout)
        for process in (rollout, trainer, bootstrap):
            process.interrupt()
            assert not {event["peer_id"] for event in process.events("rejected")} & {p.peer_id for p in honest}


@pytest.fixture
async def puppet(honest):
    async with puppet_among(*honest) as puppet:
        yield puppet
    await honest.goes_on()


# Rollout nodes


def with_weights_of(change):
    def cheat(policy, base, request):
        load(policy, change(base))
        return sample(policy, request)

    return cheat


def on_policy(cheat):
    return lambda policy, _, request: cheat(policy, request)


def out_of_range(policy, request):
    return [completion.model_copy(update={"tokens": (10**6,)}) for completion in sample(policy, request)]


FALSE_SAMPLES = {
    "token ids out of range": (on_policy(out_of_range), "a token id that the model does not have"),
    "another model": (
        with_weights_of(lambda base: {n: torch.randn_like(w) / 3 for n, w in base.items()}),
        "log-probs",
    ),
    "weights far from the version claimed": (with_weights_of(dict), "log-probs"),
    "invented log-probs": (on_policy(cheats.shifted_logprobs(1.0)), "log-probs"),
    "chosen text": (on_policy(cheats.one_chosen_text(lambda prompt, _: ((prompt[-1] + 5) % 10,))), "seeded draw"),
}


@pytest.mark.parametrize("name", FALSE_SAMPLES)
async def test_false_samples(honest, tmp_path, name):
    cheat, reason = FALSE_SAMPLES[name]

    class Cheat(Loader):
        def load_rollout(self, manifest, folder, model):
            parts, jobs = super().load_rollout(manifest, folder, model), {}
            policy, base = Policy(model, torch.device("cpu"), trainable=False), BaseWeights(folder, manifest).load()

            def step():
                policy.weights.load(parts.engine._policy.weights)
                return {number: cheat(policy, base, jobs.pop(number)) for number in list(jobs)}

            parts.engine.add, parts.engine.abort, parts.engine.step = jobs.__setitem__, jobs.pop, step
            return parts

    async with altered_node(honest.bootstrap, tmp_path, "rollout", partial(serve_rollouts, loader=Cheat())) as peer:
        await refuses(honest.trainer, peer, reason)
        await honest.goes_on()
    assert peer not in {sampler for step in honest.trainer.events("step") for sampler in step["samplers"]}
    work = wait_until(lambda: (work := honest.bootstrap.peer(peer)["work"])["rejected"] and work, "the chain to say so")
    assert (work["accepted"], reason in work["reasons"]["rejected"]) == (0, True)


# Admitted trainers


def with_every_shard(change):
    class Cheat(PulseLoco):
        def compress(self, *given):
            return [sent._replace(shard=self.altered(number)) for number, sent in enumerate(super().compress(*given))]

        def altered(self, number):
            theta = self._thetas[number]
            return encode_shard(Sparse(torch.arange(len(theta)), change(theta)), theta, "exact")

        def reduce(self, shard, parts, steps, rate=None):
            with suppress(PeerError):
                theta = self._thetas[shard]
                return self._encode(shard, sparse_sum([self._decode(shard, part) for part in parts], len(theta)))
            return self.altered(shard)

        def check_sum(self, *_):
            pass

    return Cheat


class WrongSums(PulseLoco):
    forged: ClassVar = set()

    def reduce(self, shard, parts, steps, rate=None):
        """Well within the bound."""
        theta = self._thetas[shard]
        total = encode_shard(Sparse(torch.arange(len(theta)), theta / 128), theta, "exact")
        self.forged.add(reference_to(total))
        return total

    def check_sum(self, *_):
        pass


FALSE_UPDATES = {
    "NaN": (with_every_shard(lambda theta: theta * torch.nan), ["NaN"]),
    "huge": (with_every_shard(torch.ones_like), ["beyond what honest"]),
    "dense": (with_every_shard(lambda theta: theta / 1e6), ["denser"]),
    # It is caught as an owner in a round that the honest trainer proposes, or else by its own commit.
    "wrong sum": (WrongSums, ["a wrong sum of shard", "not the sum of its parts"]),
}


async def trains(member, compute):
    with closing(ComputeThread()) as exchange:
        await train(member, compute, exchange, Loader())


@pytest.mark.parametrize("name", FALSE_UPDATES)
async def test_false_updates(honest, tmp_path, name, monkeypatch):
    (kind, reasons), invite = FALSE_UPDATES[name], honest.bootstrap.invite
    monkeypatch.setattr("pulse_node.parts.PulseLoco", kind)
    async with altered_node(honest.bootstrap, tmp_path, "trainer", trains, invite) as peer:
        await refuses(honest.trainer, peer, *reasons)
    await honest.goes_on()
    if kind is WrongSums:  # it may be in a round in which it is given no shard to sum
        history, header = set(), honest.head()
        while header.commit:
            history, header = history | set(header.commit.body.sums), header.parent
        assert kind.forged and not kind.forged & history
    else:
        assert not any(peer in event["contributors"] for event in honest.trainer.events("synced"))


def forged(run, who, head):
    real = commit(run, who, head)
    return Signed(real.id, "", real.body, real.raw.replace(who.peer_id.encode(), head.commit.author.encode(), 1))


def with_a_forged_contribution(run, who, head):
    real = contribution(run, who, head)
    false = Signed(real.id, "", real.body, real.raw.replace(who.peer_id.encode(), head.commit.author.encode(), 1))
    return commit(run, who, head, [real, false], attestations=())


FALSE_COMMITS = {
    "forged": (forged, "a wrong signature"),
    "with a forged contribution": (with_a_forged_contribution, "a Contribution with a wrong signature"),
    "replayed": (
        lambda run, who, head: Signed(digest("new"), "", head.commit.body, head.commit.raw),
        "do not form a chain",
    ),
    "with a replayed contribution": (
        lambda run, who, head: commit(
            run,
            who,
            head,
            [contribution(run, who, head), *head.contributions],
            sums=head.commit.body.sums,
            attestations=(),
        ),
        "a contribution to another round",
    ),
    "of another run": (lambda run, who, head: commit(run, who, head, run=digest("other")), "another run"),
    "of an unadmitted trainer": (lambda run, _, head: commit(run, identity("stranger"), head), "not admitted"),
    "of an epoch that never began": (lambda run, who, head: commit(run, who, head, epoch=10**6), "never began"),
}


async def offering(puppet, honest, false, audience=None):
    async def on_commits(_peer, _request):
        return methods.Commits(commits=[false])

    await puppet.network.serve(methods.COMMITS, on_commits)
    await puppet.use_invite(honest.bootstrap)
    await puppet.send_heartbeat(honest.bootstrap, "rollout")
    head = Position(round=false.body.round, commit=false.id, weights_hash=false.body.outcome.weights_hash)
    await puppet.keep_sending_heartbeats(audience or list(honest), "trainer", stored=head)


@pytest.mark.parametrize("name", FALSE_COMMITS)
async def test_false_commits(honest, puppet, name):
    make, reason = FALSE_COMMITS[name]
    async with running(offering(puppet, honest, make(puppet.run, puppet.identity, honest.head()))):
        for process in honest:
            await refuses(process, puppet.id, reason)


@pytest.mark.parametrize("is_corrupt", [True, False], ids=["corrupt chunk", "patch for other weights"])
async def test_false_blobs(honest, puppet, is_corrupt):
    """The run is paused, so that the false commit stays the best one."""
    honest.bootstrap.order("pause")
    await eventually(lambda: all("resume" in process.events("waiting")[-1]["reason"] for process in honest))
    await eventually(lambda: {p.events("synced")[-1]["commit"] for p in list(honest)[1:]} == {honest.head().id})
    head, run = honest.head(), puppet.run
    span = torch.zeros(run.body.parameters // run.body.settings.swarm.shards)
    entries = int(is_corrupt)  # a trainer that has solved its task has an empty shard already, and would fetch none
    shard = encode_shard(Sparse(torch.arange(entries), torch.ones(entries)), span, "exact")
    base = BaseWeights(StateFolder(honest.bootstrap.folder), run.body).load()
    patch = (publisher := Publisher(base)).publish({name: weight + 1 + is_corrupt for name, weight in base.items()})
    blobs, shards = {reference_to(content): content for content in (shard, patch)}, [reference_to(shard)] * 4
    outcome = head.commit.body.outcome.model_copy(update={"patch": reference_to(patch), "weights_hash": publisher.hash})
    parts = [contribution(run, puppet.identity, head, shards=shards)]

    async def on_chunk(_peer, request):
        return methods.Bytes(data=blobs[request.blob][:: -1 if is_corrupt else 1])

    await puppet.network.serve(methods.BLOB_CHUNK, on_chunk)
    false = commit(run, puppet.identity, head, parts, sums=shards, outcome=outcome)
    audience = [honest.rollout]  # first, as it would not try a commit that the trainer has refused
    async with running(offering(puppet, honest, false, audience)):
        await refuses(honest.rollout, puppet.id, "a corrupt piece" if is_corrupt else "the patch is for weights")
        audience += [honest.bootstrap, honest.trainer]
        await refuses(honest.trainer, puppet.id, "a corrupt piece" if is_corrupt else "its hashes differ")
    honest.bootstrap.order("resume")


# Those who may not train


async def asks_as_a_trainer(puppet, honest, objection):
    run = puppet.run
    requests = [
        (honest.trainer, methods.ROUND, methods.RoundPost.of(contribution(run, puppet.identity, honest.head()))),
        (honest.rollout, methods.SAMPLE, methods.SampleRequest(run=run.id, round=0, jobs=[job()])),
        (honest.bootstrap, methods.BLOB_CHUNK, methods.ChunkRequest(blob=run.body.data, chunk=0)),
        (honest.trainer, methods.HEARTBEAT, methods.Heartbeat(status=puppet.status("trainer"))),
    ]
    for process, method, request in requests:
        with pytest.raises(RefusedError, match=objection):
            await puppet.network.call(process.peer_id, method, request)
        await refuses(process, puppet.id, objection)


async def test_an_unadmitted_trainer(honest, puppet):
    await asks_as_a_trainer(puppet, honest, "not admitted")


async def test_a_banned_trainer(honest, puppet):
    await puppet.use_invite(honest.bootstrap)
    used = honest.bootstrap.invite
    honest.bootstrap.order("ban", puppet.id)
    for process in honest:
        process.expect("order", lambda order: (order["action"], order["peer_id"]) == ("ban", puppet.id))
    await asks_as_a_trainer(puppet, honest, "banned")
    await eventually(lambda: honest.bootstrap.invite != used)


async def test_a_forged_order(honest, puppet):
    async def on_orders(_peer, _request):
        return methods.OrdersPage(orders=[sign(puppet.identity, Order(run=puppet.run.id, number=999, action="stop"))])

    await puppet.network.serve(methods.ORDERS, on_orders)
    for process in honest:
        await puppet.send_heartbeat(process, "rollout", orders=digest("more"), leaving=True)
        await refuses(process, puppet.id, "the organiser did not sign")


# Anybody's bytes


def framed(payload, length=None):
    return (length or len(payload)).to_bytes(4, "big") + payload


def of_version(number, puppet):
    envelope = msgpack.unpackb(puppet.status("rollout").raw) | {"version": number}
    return framed(msgpack.packb({"status": msgpack.packb(envelope)}))


FALSE_MESSAGES = {
    "empty": (lambda _: framed(b""), "not MessagePack"),
    "null": (lambda _: framed(msgpack.packb(None)), "invalid Heartbeat"),
    "truncated": (lambda _: framed(b"\x81", length=100), "cut short"),
    "oversized": (lambda _: framed(b"", length=2**32 - 1), "where the limit is"),
    "nested": (lambda _: framed(b"\x91" * 500 + b"\xc0"), "nested"),
    "another version": (lambda puppet: of_version(2, puppet), "signed message of version 2"),
}


async def test_false_messages(honest, puppet):
    for make, reason in FALSE_MESSAGES.values():
        for process in honest:
            async with puppet.raw_stream(process.peer_id, methods.HEARTBEAT) as (_, reader, writer):
                writer.write(make(puppet))
                assert reason == "cut short" or (await reader.readexactly(5))[4] == 1
            await refuses(process, puppet.id, reason)


async def test_a_stream_that_drips(honest, puppet):
    async def drip():
        async with puppet.raw_stream(honest.trainer.peer_id, methods.HEARTBEAT) as (_, _, writer):
            for byte in framed(encode(methods.Heartbeat(status=puppet.status("rollout")))):
                writer.write(bytes([byte]))
                await asyncio.sleep(0.1)

    async with running(drip()):
        await refuses(honest.trainer, puppet.id, "drips")


async def test_more_streams_than_the_limit(honest, puppet):
    async with AsyncExitStack() as streams:
        for _ in range(MAX_STREAMS + 1):
            await streams.enter_async_context(puppet.raw_stream(honest.trainer.peer_id, methods.BLOB_CHUNK))
        await refuses(honest.trainer, puppet.id, f"more than {MAX_STREAMS} blob-chunk streams")
        await honest.goes_on()


async def test_a_flood_of_requests_is_counted_and_fills_no_log(honest, puppet):
    before, unpaced = honest.bootstrap.state()["rejected"], replace(methods.DESCRIBE, per_second=1e6)
    while honest.bootstrap.state()["rejected"] < before + 200:
        for _ in range(100):
            with suppress(UnavailableError):
                await puppet.network.call(honest.bootstrap.peer_id, unpaced, methods.Nothing())
    await refuses(honest.bootstrap, puppet.id, "more than 5 describe requests a second")
    assert sum(event["peer_id"] == puppet.id for event in honest.bootstrap.events("rejected")) < 100
    assert "pulse_rejected_total" in fetch(honest.bootstrap.expect("dashboard")["url"] + "/metrics")

"""A generated run of any size, served by the real dashboard. Its messages are not signed, to save time."""

import asyncio
import math
import socket
import threading
from contextlib import contextmanager, suppress
from random import Random

from pulse_swarm.monitor.dashboard.connections import ConnectionLimits
from pulse_swarm.monitor.dashboard.server import Dashboard
from pulse_swarm.monitor.dashboard.timeseries import Timeseries
from pulse_swarm.monitor.dashboard.view import PeerView, SwarmView
from pulse_swarm.protocol.chain import Chain
from pulse_swarm.protocol.manifest import BlobRef
from pulse_swarm.protocol.messages import (
    Attestation,
    Commit,
    Contribution,
    Evaluation,
    Example,
    Finality,
    Order,
    Outcome,
    Status,
    Timing,
)
from pulse_swarm.protocol.reports import Connection, Credit, Report, Traffic, Vitals, reward_metric
from pulse_swarm.protocol.validation import challenge_of
from pulse_swarm.protocol.wire import Signed, sign
from support.runs import digest, identity, manifest, settings_with

FUNCTIONS = ["last_number", "exact_match"]
PARAMETERS = 135_000_000
SAMPLES = 64


class FakeRun:
    """A chain and peers that a test drives by hand. `ids` has the peer ids by name: trainer-1, rollout-1 and so on."""

    def __init__(self, trainers=2, rollouts=2, **settings):
        body = manifest(**{"rounds": 100_000, "shards": 1, "reward_funcs": FUNCTIONS, **settings}).body
        self.chain = Chain(sign(identity("organiser"), body.model_copy(update={"parameters": PARAMETERS})))
        self.head, self.random = self.chain.root, Random(0)
        counts = {"bootstrap": 1, "trainer": trainers, "rollout": rollouts}
        names = [f"{role}-{number + 1}" for role, count in counts.items() for number in range(count)]
        self.ids = {name: identity(name).peer_id for name in names}
        self.me, self.trainers, self.rollouts = self.ids["bootstrap-1"], self._all("trainer"), self._all("rollout")
        self.series = Timeseries(self.chain)
        self.heartbeat()

    def commit(self, rounds=1, *, parent=None, seconds=(2.0, 14.0, 0.0), timing=(20.0, 3.0), reward=None, **report):
        """Commits rounds. `seconds` is each trainer's sampling, training and scoring, and `timing` the round's."""
        self.head = parent or self.head
        for _ in range(rounds):
            authors = sorted(self.random.sample(self.trainers, min(2, len(self.trainers))))
            parts = [self._contribution(author, seconds, reward, report) for author in authors]
            name, changed = digest(self.random.random()), int(PARAMETERS * self.random.uniform(0.008, 0.012))
            body = Commit(
                run=self.chain.root.id,
                parent=self.head.id,
                epoch=0,
                round=self.head.round + 1,
                contributions=parts,
                sums=parts[0].body.shards,
                attestations=[_unsigned_attestation(part, parts[0].body.shards) for part in parts],
                outcome=Outcome(
                    weights_hash=name[::-1], state_hash=name, patch=BlobRef(hash=name, size=changed), changed=changed
                ),
                timing=Timing(seconds=timing[0], exchange_seconds=timing[1]),
            )
            self.head = self.chain.add(Signed(name, authors[0], body, b""))
        return self.head

    def heartbeat(self):
        """Gives every peer a new status, at the head."""
        self.peers = {peer: self._peer_view(name) for name, peer in self.ids.items()}

    def change(self, name, /, online=True, vitals=None, age_seconds=None, delay_seconds=0.0, **status):
        """Changes one peer's status, and what the serving node knows of it."""
        before = self.peers[self.ids[name]]
        changed = before.status.model_copy(update=status)
        self.peers[self.ids[name]] = PeerView(changed, online, vitals or before.vitals, age_seconds, delay_seconds)

    def order(self, action, name=None):
        """Makes the chain's orders say that the run is paused, or that a peer is banned."""
        if action == "pause":
            self.chain.orders.state = "paused"
        else:
            self.chain.orders.banned = {*self.chain.orders.banned, self.ids[name]}
            self.change(name, online=False, age_seconds=0)

    def amend(self, **settings):
        """Amends the run from its head on, so that scores begin afresh."""
        orders = self.chain.orders
        changes = {
            "settings": settings_with(orders.manifest.settings, **settings),
            "scoring": orders.manifest.scoring + 1,
        }
        fields = {"run": self.chain.root.id, "number": len(orders.log) + 1, "anchor": self.head.id}
        order = Order(**fields, action="amend", manifest=orders.manifest.model_copy(update=changes))
        self.chain.set_orders(orders.merged([sign(identity("organiser"), order)]))

    def finalise(self, number):
        header = self.chain.ancestor_at(self.head, number)
        body = Finality(run=self.chain.root.id, epoch=0, position=header.position, bootstrap=self.me)
        self.chain.finalise(sign(identity("organiser"), body))

    def view(self, **fields):
        self.series.follow(self.head)
        fields = {"me": self.me, "entry_point": f"/dns/example.org/tcp/31337/p2p/{self.me}", **fields}
        return SwarmView(self.series, peers=self.peers, **fields)

    def _all(self, role):
        return [peer for name, peer in self.ids.items() if name.startswith(role)]

    def _contribution(self, author, seconds, reward, changes):
        head, random = self.head, self.random
        if reward is None:
            reward = 0.9 - 0.8 * math.exp(-head.round / 3000) + random.gauss(0, 0.05)
        metrics = {reward_metric(name): reward * share for name, share in zip(FUNCTIONS, (0.75, 0.25), strict=True)}
        samplers = random.sample(self.rollouts, min(2, len(self.rollouts)))
        spent = dict(
            zip(
                ("sampling_seconds", "training_seconds", "scoring_seconds", "overlapped_seconds"), seconds, strict=False
            )
        )
        credits = [Credit(peer=peer, fate="accepted", samples=SAMPLES // 2) for peer in samplers]
        examples = [Example(prompt="What is 2+3?", completion="5", reward=1)]
        score = Evaluation(
            round=head.round, commit=head.id, score=reward, prompts=32, examples=examples, metrics=metrics
        )
        body = Contribution(
            run=self.chain.root.id,
            parent=head.id,
            steps=4,
            shards=[BlobRef(hash=head.id, size=1_200_000)],
            pace_seconds=10.0 + self.trainers.index(author),
            samples=SAMPLES,
            mean_reward=reward,
            evaluation=None if head.round % 10 else score,
            report=Report(**{"metrics": metrics, "credits": credits, **spent, **changes}),
            config=self.chain.orders.config,
        )
        return Signed(digest(random.random()), author, body, b"")

    def _peer_view(self, name):
        role, random = name.split("-")[0], self.random
        status = Status(
            run=self.chain.root.id,
            serial=0,
            role=role,
            name=name,
            device="cpu",
            head=self.head.position,
            activity=f"sampling for trainer-{random.randrange(9)}",
            version="1.0",
        )
        connections = [
            Connection(
                peer=peer,
                relayed=random.random() < 0.2,
                received_per_second=random.randrange(3000),
                sent_per_second=900,
            )
            for peer in [self.me, *random.sample(self.trainers, min(4, len(self.trainers)))]
        ]
        traffic = Traffic(sent=random.randrange(10**9), received=random.randrange(10**9), connections=connections)
        return PeerView(
            status, True, Vitals(samples=random.randrange(9999), samples_per_second=random.random(), traffic=traffic)
        )


@contextmanager
def serving(view, port=0, host_names=(), **limits):
    """Yields the URL of a dashboard of whatever `view()` returns. It is served on a thread of its own."""

    async def collect():
        return view()

    def serve():
        with suppress(asyncio.CancelledError), runner:
            loop.run_until_complete(task)

    listening, runner = socket.create_server(("127.0.0.1", port)), asyncio.Runner(loop_factory=asyncio.new_event_loop)
    loop, url = runner.get_loop(), f"http://127.0.0.1:{listening.getsockname()[1]}"
    task = loop.create_task(Dashboard(collect, host_names, ConnectionLimits(**limits)).serve(listening))
    thread = threading.Thread(target=serve, daemon=True)
    thread.start()
    try:
        yield url
    finally:
        loop.call_soon_threadsafe(task.cancel)
        thread.join()


def _unsigned_attestation(part, sums):
    body = Attestation(contribution=part.id, challenge=challenge_of(sums), sketches=[(0, 0, 0, 0)] * len(sums))
    return Signed(part.id, part.author, body, b"")

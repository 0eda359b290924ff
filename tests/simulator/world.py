"""Simulated hosts, the processes that run on them, and the faults that can be injected."""

import asyncio
import contextvars
import gc
from collections import Counter
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import lru_cache
from random import Random
from unittest.mock import patch

from pulse_bootstrap.main import mirror, start_admin_service
from pulse_node.rollout import serve_rollouts
from pulse_node.trainer import train
from pulse_swarm.monitor.events import EventLog
from pulse_swarm.protocol.chain import Chain
from pulse_swarm.protocol.messages import Commit, Finality
from pulse_swarm.protocol.sent_log import SentLog
from pulse_swarm.protocol.wire import sign, verify
from pulse_swarm.store.blobs import reference_to
from pulse_swarm.swarm.admin import Organiser
from pulse_swarm.swarm.member import participate
from pulse_swarm.swarm.membership import Profile
from simulator.auditor import Auditor, InvariantError
from simulator.clock import PROCESS, SimulatedLoop
from simulator.machine import MemoryFolder, SimulatedComputeThread
from simulator.network import Internet, Port
from simulator.toys import BASE_HASH, ToyLoader, added
from support.runs import identity, manifest, settings_with

SETTINGS = {
    "rounds": 100_000,
    "inner_steps": 2,
    "shards": 3,
    "held_out": 0,
    "prompts_per_step": 2,
    "grace_seconds": 10.0,
    "open": True,
    "save_every": 0,
}
JOB_SECONDS = {
    "step": 2.5,
    "sample": 0.5,
    "decode": 0.25,
    "load_trainer": 1.0,
    "load_rollout": 1.0,
    "verify": 0.1,
    "preview": 0.1,
}
OTHER_JOB_SECONDS = 0.02
# So that a minute holds several snapshots, prunings and checkpoints.
SHORTENED = {
    "pulse_swarm.protocol.route.SNAPSHOT_ROUNDS": 4,
    "pulse_swarm.swarm.gc.SNAPSHOT_ROUNDS": 4,
    "pulse_swarm.net.transfer.LEASE_SECONDS": 15.0,
    "pulse_swarm.swarm.gc.COMMITS_IN_MEMORY": 2,
    "pulse_node.trainer.SAVE_SECONDS": 20.0,
    "pulse_bootstrap.admin_service.POLL_SECONDS": 2.0,
}
RUN_FILES = {"model": b"the model", "data": b"the prompts"}

verify_once = lru_cache(4096)(verify)  # all hosts read the same bytes, which would take half of the time


@dataclass(eq=False)
class Host:
    """A machine: its identity and its disk, which outlive its processes."""

    name: str
    identity: object
    entry_points: list
    slowness: float = 1.0
    max_disk: int | None = None
    invite: str | None = None
    files: dict = field(default_factory=dict)
    process: "Process | None" = None
    writes_left: int | None = None  # before its process is killed
    rejections: list = field(default_factory=list)  # (peer, reason)
    synced: list = field(default_factory=list)  # (time, event)
    steps: list = field(default_factory=list)  # (start, seconds)

    def stepping_seconds(self, until):
        return sum(min(seconds, until - start) for start, seconds in self.steps)

    @property
    def role(self):
        return self.name.split("-")[0]

    @property
    def peer_id(self):
        return self.identity.peer_id

    @property
    def head(self):
        member = self.process and self.process.member
        return member and member.membership.own.head


class Process:
    """One start of a host's program."""

    def __init__(self, world, host):
        self._world, self._host = world, host
        self.peer_id, self.entry_points = host.peer_id, host.entry_points
        self.parked = self.member = self.weights = self.backend = None
        self.is_dead = self.has_arrived = False
        self.context = contextvars.Context()
        self.context.run(PROCESS.set, self)
        self.events = EventLog(None, world.loop.time)
        self.events.subscribe(self._on_event)
        self.folder = world.open_folder(host, self._on_write)
        self.port = Port(world.internet, self)
        self.task = world.loop.create_task(self._live(), context=self.context.copy())
        self.task.add_done_callback(self._on_exit, context=contextvars.Context())

    def end(self):
        """Ends the process as `kill -9` would. Its code still unwinds, but cut off from everything."""
        self.is_dead, self._host.process = True, None
        self._world.loop.resume(self)
        self.folder.unplug()
        self.port.close()
        self.task.cancel()

    def report_crash(self, error):
        if not self.is_dead:
            self._world.fail(error)

    def mint(self):
        coin = -1 if self.is_dead else self._world.auditor.mint(self.peer_id)
        if self.weights.flipped and not self.is_dead:
            self._world.auditor.on_crash(self.peer_id, self.weights.buffer)
        return coin

    def write_off(self):
        if not self.is_dead:
            self._world.auditor.on_damage(self.peer_id)

    def audit(self):
        outer, auditor = self.weights, self._world.auditor
        holdings = added(outer.buffer, self.backend.master)
        commit = self._world.commit_of[outer.true_hash]
        self._checking(auditor.check_books, self._host.name, self.peer_id, commit, holdings)

    async def _live(self):
        world, host = self._world, self._host
        profile = Profile(host.identity, host.role, host.name, "cpu", host.max_disk, host.invite)
        random = Random(world.random.random())

        def seconds_for(job, arguments):
            seconds = world.job_seconds.get(job, OTHER_JOB_SECONDS)
            seconds = (seconds(*arguments) if callable(seconds) else seconds) * host.slowness * random.uniform(0.9, 1.1)
            host.steps += [(world.now, seconds)] * (job == "step")
            return seconds

        threads = [SimulatedComputeThread(world.loop, seconds_for) for _ in ("compute", "exchange")]
        async with participate(profile, host.entry_points, self.port, self.folder, self.events, random) as self.member:
            if host is world.bootstrap:
                start_admin_service(self.member)
            await world.play_role(self.member, *threads)

    def _on_exit(self, task):
        error = None if task.cancelled() else task.exception()
        if error and self.peer_id in self._world.suspects and "BannedError" in repr(error):
            self._world.note(self._host, "learns of its ban")
        elif error:
            self.report_crash(error)
        if not self.is_dead:
            self.end()

    def _on_write(self, name, content):
        host, world = self._host, self._world
        if host.writes_left is not None:
            host.writes_left -= 1
            if host.writes_left < 0:
                world.counts["killed in a write"] += 1
                world.kill(host)
                return
        if content is not None:
            self._checking(world.observe_write, host, name, content)

    def _on_event(self, event):
        if not self.is_dead:
            self._checking(self._world.observe_event, self._host, event)

    def _checking(self, check, *arguments):
        """Runs a check and reports a failure directly, so that the node's error handling cannot hide it."""
        try:
            check(*arguments)
        except InvariantError as error:
            self.report_crash(error)


class World:
    """One simulated run: its hosts, network and clock, and the auditor of its invariants."""

    def __init__(self, seed=0, **settings):
        self.seed, self.random = seed, Random(seed)
        self.loop = SimulatedLoop()
        self.internet = Internet(self.loop, Random(self.random.random()))
        self.job_seconds = dict(JOB_SECONDS)
        self.hosts, self.story, self.counts = [], [], Counter()
        self.keeps_story = True
        self.hands_out_invites = False
        self.has_lost_orders = False
        self.data_files = {reference_to(RUN_FILES["data"]): RUN_FILES["data"]}
        self.suspects = set()  # the peers that may be refused
        self._failure, self._cleanup, self._is_closed = None, ExitStack(), False
        self.bootstrap = Host("bootstrap", identity((seed, "bootstrap")), [])
        self.hosts.append(self.bootstrap)
        self.run = self.create_or_resume_run(SETTINGS | settings)
        self.auditor = Auditor(self.run)
        self.commit_of = {self.run.body.weights_hash: self.run.id}

    def __enter__(self):
        for name, value in SHORTENED.items():
            self._cleanup.enter_context(patch(name, value))
        for reader in ("pulse_swarm.protocol.wire", "pulse_swarm.store.folder"):
            self._cleanup.enter_context(patch(f"{reader}.verify", verify_once))
        self._cleanup.callback(gc.set_threshold, *gc.get_threshold())
        gc.set_threshold(100_000)  # nearly all garbage is freed by counting references
        self.loop.set_exception_handler(self._on_stray_error)
        return self

    def __exit__(self, *_):
        self._is_closed = True
        with self._cleanup:
            for host in self.running():
                host.process.end()
            while not all(task.done() for task in asyncio.all_tasks(self.loop)):
                self.loop.run_until_complete(asyncio.sleep(5))
                for task in asyncio.all_tasks(self.loop):
                    task.cancel()
            self.loop.close()

    # What is simulated. A subclass may put the real thing in its place.

    def create_or_resume_run(self, settings):
        model, data = map(reference_to, RUN_FILES.values())
        files = {"model_files": {"model.safetensors": model}, "data": data, "weights_hash": BASE_HASH}
        run = sign(identity("organiser"), manifest(**settings).body.model_copy(update=files))
        self.bootstrap.files |= {f"blobs/{reference_to(content).hash}": content for content in RUN_FILES.values()}
        self.bootstrap.files["manifest"] = run.raw
        return run

    def open_folder(self, host, on_write):
        return MemoryFolder(host.files, host.identity, on_write)

    async def play_role(self, member, compute, exchange):
        match member.profile.role:
            case "trainer":
                await train(member, compute, exchange, ToyLoader())
            case "rollout":
                await serve_rollouts(member, compute, ToyLoader())
            case "bootstrap":
                await mirror(member)

    # Hosts

    def add(self, role, count=1, **traits):
        """Makes hosts, and starts them."""
        names = [f"{role}-{len(self.hosts) + number}" for number in range(count)]
        traits.setdefault("entry_points", [self.bootstrap.peer_id])
        if self.hands_out_invites:
            traits.setdefault("invite", self.invite)
        hosts = [Host(name, identity((self.seed, name)), **traits) for name in names]
        self.hosts += hosts
        for host in hosts:
            self.start(host)
        return hosts

    def running(self, role=None):
        return [host for host in self.hosts if host.process and role in (None, host.role)]

    def start(self, host):
        if host.process is None and not self._is_closed:
            self.note(host, "starts")
            host.process, host.writes_left = Process(self, host), None

    def kill(self, host):
        if host.process:
            self.note(host, "is killed")
            host.writes_left = None
            host.process.end()
            checkpoint = host.files.get("checkpoint")
            self.auditor.on_crash(
                host.peer_id, checkpoint[1]["residual"] if isinstance(checkpoint, tuple) else Counter()
            )

    def stop(self, host):
        """Stops a host's process as Ctrl-C would."""
        if host.process and not host.process.task.cancelling():
            self.note(host, "is told to stop")
            host.process.task.cancel()

    def freeze(self, host):
        if host.process and host.process.parked is None:
            self.note(host, "freezes")
            host.process.parked = []

    def thaw(self, host):
        if host.process and host.process.parked is not None:
            self.note(host, "thaws")
            self.loop.resume(host.process)

    def flip_a_bit(self, host):
        """Corrupts the weights in a node's memory. A trainer may lose the steps that it takes until it notices."""
        if host.process and host.process.weights:
            self.note(host, "has a bit flipped")
            host.process.weights.flipped = "x"
            self.auditor.on_crash(host.peer_id, getattr(host.process.weights, "buffer", Counter()))

    def split(self, one_side, other_side, cuts=None, *, both_ways=True):
        cuts = self.internet.black_holes if cuts is None else cuts
        self.note(None, f"cut from {[h.name for h in one_side]} to {[h.name for h in other_side]}")
        for a in one_side:
            for b in other_side:
                cuts |= {(a.peer_id, b.peer_id), *[(b.peer_id, a.peer_id)] * both_ways}

    # The organiser, who like the real commands works on the bootstrap's folder

    def order(self, action, host=None, round_number=None):
        organiser, chain, head = self._open_organiser()
        self.note(None, f"the organiser orders: {action} {host.name if host else round_number}")
        if action == "ban":
            self.suspects.add(host.peer_id)
        if action == "rollback":
            return organiser.roll_back(chain, head, round_number)
        return organiser.post(
            chain.orders, action, host and host.peer_id, head if action in ("ban", "recover") else None
        )

    def amend(self, data=None, **settings):
        """Posts an amendment, as `pulse-swarm amend` does. Other data restarts the scores."""
        organiser, chain, head = self._open_organiser()
        self.note(None, f"the organiser amends: {settings} {data}")
        present = chain.orders.manifest
        changes = {"settings": settings_with(present.settings, **settings)}
        if data:
            changes |= {"data": reference_to(data), "scoring": present.scoring + 1}
            self.data_files[reference_to(data)] = data
        amended = present.model_copy(update=changes)
        self.bootstrap.files[f"blobs/{amended.data.hash}"] = self.data_files[amended.data]
        return organiser.post(chain.orders, "amend", anchor=head, manifest=amended)

    def back_up(self):
        """Returns a copy of the bootstrap's files, as `pulse-swarm backup` makes it."""
        return {name: held for name, held in self.bootstrap.files.items() if "outbox/" not in name} | {"restored": b""}

    def restore(self, files):
        self.kill(self.bootstrap)
        self.note(self.bootstrap, "is restored from a backup")
        self.bootstrap.files, self.has_lost_orders = dict(files), True
        self.auditor.forget_finality()

    @property
    def final(self):
        """The final commit, by the bootstrap's folder."""
        return self.auditor.chain[self._open_organiser()[1].final.id]

    @property
    def invite(self):
        organiser, chain, _ = self._open_organiser()
        return organiser.invite(chain.orders)

    def _open_organiser(self):
        folder, chain = self.open_folder(self.bootstrap, lambda name, content: None), Chain(self.run)
        chain.set_orders(chain.orders.merged(folder.outbox()))
        return Organiser(folder), chain, folder.salvage_head(chain)

    # Time

    @property
    def now(self):
        return self.loop.time()

    def after(self, seconds, action, *arguments):
        self.loop.call_later(seconds, action, *arguments, context=contextvars.Context())

    def run_until(self, condition, seconds):
        """Returns whether the condition came true in time. Raises if an invariant broke or a node crashed."""

        async def watch():
            deadline = self.now + seconds
            while not self._failure and not condition() and self.now < deadline:
                await asyncio.sleep(min(0.25, deadline - self.now))

        self.loop.run_until_complete(watch())
        if self._failure:
            self._failure.add_note(f"seed {self.seed}, at {self.now:.2f} s")
            raise self._failure
        return bool(condition())

    def run_for(self, seconds):
        self.run_until(lambda: False, seconds)

    def rounds(self, hosts=None):
        return [host.head.round if host.head else -1 for host in hosts or self.running()]

    def agree(self, hosts=None):
        heads = {host.head for host in hosts or self.running()}
        return len(heads) == 1 and None not in heads

    def reach(self, round_number, hosts=None, seconds=600):
        if not self.run_until(lambda: min(self.rounds(hosts)) >= round_number and self.agree(hosts), seconds):
            doing = {
                host.name: (host.head and host.head.round, host.process.events.activity) for host in self.running()
            }
            raise InvariantError(f"no progress: seed {self.seed} has not agreed on round {round_number}: {doing}")

    # Watching

    def fail(self, error):
        self._failure = self._failure or error

    def note(self, host, what):
        if self.keeps_story:
            self.story.append((round(self.now, 6), host.name if host else "network", what))

    def story_of(self, host, kind):
        events = (what for _, who, what in self.story if who == host.name and isinstance(what, dict))
        return [event for event in events if event["event"] == kind]

    def observe_write(self, host, name, content):
        if name.startswith("blobs/"):
            self.auditor.blobs[name.removeprefix("blobs/")] = content
        elif name == "ledger" and (entries := verify_once(SentLog, content).body.entries):
            *earlier, latest = entries
            self.counts.update("returned contribution" for entry in earlier[-1:] if entry.returned)
            self.auditor.on_contribution(host.peer_id, latest.contribution)
        elif name == "final" and host is self.bootstrap:
            reported = (event["commit"] for h in self.hosts if h.role == "trainer" for _, event in reversed(h.synced))
            self.auditor.on_finality(verify_once(Finality, content).body, reported)
        elif name.startswith("commits/") and name.removeprefix("commits/") not in self.auditor.chain:
            commit = verify_once(Commit, content)
            self.commit_of[commit.body.outcome.weights_hash] = commit.id
            self.auditor.on_commit(commit)

    def observe_event(self, host, event):
        kind = event["event"]
        self.counts[f"fetched {event['what']}" if kind == "fetched" else kind] += 1
        self.note(host, {name: value for name, value in event.items() if name != "time"})
        if kind in ("synced", "mirrored"):
            host.synced.append((self.now, event))
            self._check_final(host, event["commit"])
        if kind == "synced" and host.process.weights and host.peer_id not in self.auditor.liars:
            self.auditor.check_weights(host.name, event["commit"], host.process.weights.true_hash)
        if kind == "rejected":
            host.rejections.append((event["peer_id"], event["reason"]))
        if kind == "rejected" and event["peer_id"] not in self.suspects and not self._is_uninformed(host, event):
            raise InvariantError(f"an honest peer was refused by {host.name}: {event['reason']}")

    def _check_final(self, host, commit):
        """Checks a new head against the finality, except a process's first: its checkpoint may be on a losing fork."""
        chain, is_start = host.process.member.chain, not host.process.has_arrived
        host.process.has_arrived = True
        if not is_start:
            self.auditor.check_config(host.name, chain, commit)
        if chain.finality and not is_start and chain.finality.body.epoch == chain.orders.epoch:
            self.auditor.check_final(host.name, chain, commit)

    def _is_uninformed(self, host, rejection):
        """Returns whether a host lacks the order that admits a peer, which may be late or destroyed."""
        may_lack_it = " request from " in rejection["reason"] or self.has_lost_orders
        peers = {rejection["peer_id"]}
        if rejection["reason"] == "a commit signed by a trainer that the organiser has not admitted":
            peers = {each.peer_id for each in self.hosts if each.role == "trainer"}  # the peer only passed it on
        return may_lack_it and not peers <= host.process.member.chain.orders.admitted

    def _on_stray_error(self, _loop, context):
        process = PROCESS.get()
        if not (process and process.is_dead) and "never retrieved" not in context["message"]:
            self.fail(context.get("exception") or RuntimeError(context["message"]))

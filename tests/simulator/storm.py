"""One seed's run: a small swarm goes through random faults, is left alone, and must then agree and advance."""

from contextlib import suppress

from pulse_swarm.errors import UserError
from pulse_swarm.protocol.messages import Finality
from pulse_swarm.protocol.methods import CATCHING_UP
from pulse_swarm.protocol.wire import verify
from simulator.auditor import InvariantError
from simulator.toys import FIRST_RATE
from simulator.world import SETTINGS, World

STORM_SECONDS = 100
FAULTS = (3, 10)
OUTAGE_SECONDS = (0.5, 40)
TRAILING_SECONDS = 30
HEALING_SECONDS = 240
RESTART_SECONDS = 10


def weather(seed):
    """Returns the world afterwards. Raises if an invariant broke."""
    access, overlap_above = {"open": seed % 3 == 0, "private": seed % 3 == 1}, (0.0, 0.1, 0.0, 1.0)[seed % 4]
    rules = {"overlap_above": overlap_above, "save_every": (0, 3, 4, 8, 0)[seed % 5]}
    rules["max_tool_calling_iterations"] = 2 if seed % 7 == 3 else None
    with World(seed, exchange_timeout_seconds=30.0, **rules, **access) as world:
        world.hands_out_invites = True
        try:
            _Storm(world).blow()
        except BaseException as error:
            error.world = world
            raise
    return world


class _Storm:
    def __init__(self, world):
        self._world, self._random = world, world.random
        self._is_over = self._was_restored = False
        self._most_prompts = SETTINGS["prompts_per_step"]
        self._damaged = set()  # the names of files, on any host

    def blow(self):
        world, random, internet = self._world, self._random, self._world.internet
        internet.delay = 0.005, random.choice([0.02, 0.1, 0.6])
        internet.loss, internet.repeats = random.choice([0, 0, 0.02, 0.1]), random.choice([0, 0.1])
        world.after(random.choice([0, 0, 5]), world.start, world.bootstrap)
        for role, counts in (("trainer", [2, 2, 3, 3, 4]), ("rollout", [0, 1, 1, 2]), ("bootstrap", [0, 0, 0, 0, 1])):
            for _ in range(random.choice(counts)):
                world.add(role, slowness=random.choice([1, 1, 1, 1, 2, 5]), max_disk=random.choice([None, None, 1]))
        faults = [self._kill, self._kill_in_a_write, self._kill_after_a_message, self._freeze, self._stop]
        faults += [self._damage, self._partition, self._partition, self._blackout, self._newcomer]
        faults += [self._amend] * 2
        faults += [lambda: random.choice([self._pause, self._halt, self._ban, self._roll_back])()] * 2
        faults += [lambda: random.choice([self._flip_a_bit, self._flip_a_bit, self._back_up])()]
        for _ in range(random.randint(*FAULTS)):
            world.after(random.uniform(0, STORM_SECONDS), random.choice(faults))
        world.run_for(STORM_SECONDS)
        self._calm()

    def _calm(self):
        world = self._world
        self._is_over, world.internet.loss = True, 0
        world.note(None, "heals")
        world.internet.heal()
        world.internet.taps.clear()
        world.order("resume")
        for host in world.hosts[1:]:  # bans end, and they have spoilt some invites
            world.order("admit", host)
        for host in world.hosts:
            host.writes_left = None
            world.thaw(host)
        world.run_until(lambda: not any(host.process.task.cancelling() for host in world.running()), HEALING_SECONDS)
        self._keep_starting()
        world.run_for(20 * bool(world.suspects))
        since, trainers = world.now, {host.peer_id for host in world.hosts if host.role == "trainer"}

        def absent():
            lately = (event for time, event in world.bootstrap.synced if time > since)
            return trainers.difference(*(event["contributors"] for event in lately))

        self._agree_beyond(max(world.rounds()) + 2)
        if not world.run_until(lambda: not absent(), HEALING_SECONDS):
            raise InvariantError(f"no progress: seed {world.seed} leaves out {absent()}")
        goal = max(world.rounds())
        if not world.run_until(lambda: self._final_round() >= goal, HEALING_SECONDS):
            raise InvariantError(f"no progress: seed {world.seed} has only round {self._final_round()} final")
        if not world.run_until(self._is_under_latest_config, HEALING_SECONDS):
            raise InvariantError(f"amendment: seed {world.seed} does not train under the latest config")

    def _is_under_latest_config(self):
        member = self._world.bootstrap.process and self._world.bootstrap.process.member
        return member and member.chain.final.config == member.chain.orders.config

    def _final_round(self):
        member = self._world.bootstrap.process and self._world.bootstrap.process.member
        return member.chain.final.round if member else 0

    def _keep_starting(self):
        """A node may yet hear of a ban or a stop, and exit, before it hears that it is lifted."""
        for host in self._world.hosts:
            self._world.start(host)
        if self._was_restored:  # from a backup that may lack an amendment's data, which `amend` puts back
            self._world.bootstrap.files |= {f"blobs/{blob.hash}": data for blob, data in self._world.data_files.items()}
        self._world.after(RESTART_SECONDS, self._keep_starting)

    def _agree_beyond(self, goal):
        """A slow node may trail by a round for ever. Once the run is paused, it must be where the rest are."""
        world, forks = self._world, self._world.counts["fork"]
        seconds = HEALING_SECONDS * self._most_prompts / SETTINGS["prompts_per_step"]  # larger steps take longer
        if not world.run_until(lambda: min(world.rounds()) >= goal and world.agree(), seconds):
            trainers = (host.process.events.activity for host in world.running() if host.role == "trainer")
            if any(CATCHING_UP in activity for activity in trainers):  # the trainers that it waits for cannot get in
                world.order("recover")
                self._agree_beyond(goal)
                return
            if self._has_lost_a_final_round():
                world.order("rollback", round_number=0)
                self._damaged.clear()
                self._agree_beyond(goal)
                return
            if world.counts["fork"] > forks and max(world.rounds()) < goal:  # undone rounds are being trained again
                self._agree_beyond(goal)
                return
            world.order("pause")
            world.reach(max(goal, *world.rounds()), seconds=TRAILING_SECONDS)
            world.order("resume")

    def _has_lost_a_final_round(self):
        """Returns whether damage has destroyed every copy of part of the final round, and the organiser is told."""
        world = self._world
        if not any("which is final" in event["text"] for event in world.story_of(world.bootstrap, "warning")):
            return False
        commit = world.auditor.chain[verify(Finality, world.bootstrap.files["final"]).body.position.commit].commit
        blobs = (*commit.body.sums, commit.body.outcome.patch)
        needed = {f"commits/{commit.id}", *(f"blobs/{blob.hash}" for blob in blobs)}
        files = (file for host in world.hosts if host.role != "rollout" for file in host.files.items())
        return bool((needed & self._damaged) - {name for name, content in files if content != b"junk"})

    def _victim(self, role=None):
        return self._random.choice([host for host in self._world.hosts if role in (None, host.role)])

    def _later(self, action, *arguments):
        self._world.after(self._random.uniform(*OUTAGE_SECONDS), action, *arguments)

    def _kill(self, host=None):
        host = host or self._victim()
        self._world.kill(host)
        self._later(self._world.start, host)

    def _kill_in_a_write(self):
        host = self._victim("trainer")
        host.writes_left = self._random.randrange(15)
        self._later(self._world.start, host)

    def _kill_after_a_message(self):
        """The message itself still gets out, to some or all."""
        world, kind = self._world, self._random.choice(["contribution", "plan", "sum", "commit"])

        def tap(sender, _receiver, method, request):
            is_commit = kind == "commit" and method.name == "greet" and request.status.body.stored
            if is_commit or (method.name == "round" and getattr(request, kind, None)):
                world.internet.taps.remove(tap)
                host = next(host for host in world.hosts if host.peer_id == sender)
                world.after(self._random.uniform(0, 0.3), self._strike, host)

        world.internet.taps.append(tap)

    def _strike(self, host):
        if not self._is_over:
            self._random.choice([self._kill, self._freeze])(host)

    def _freeze(self, host=None):
        host = host or self._victim()
        self._world.freeze(host)
        self._later(self._world.thaw, host)

    def _stop(self):
        host = self._victim()
        self._world.stop(host)
        self._later(self._world.start, host)

    def _damage(self):
        """Never the run's own files, which the organiser's bootstrap would make again from their source."""
        host, run = self._victim(), self._world.run.body
        self._kill(host)
        spared = {"manifest", *(f"blobs/{blob.hash}" for blob in (*self._world.data_files, *run.model_files.values()))}
        names = [name for name in host.files if host.entry_points or name not in spared]
        for name in self._random.sample(names, min(len(names), self._random.choice([1, 5, 30]))):
            self._world.note(host, f"loses {name}")
            self._damaged.add(name)
            self._world.has_lost_orders |= name.startswith("orders/")
            if host is self._world.bootstrap and name == "final":
                self._world.auditor.forget_finality()
            host.files.pop(name) if name.startswith("blobs/") else host.files.update({name: b"junk"})
        self._world.auditor.on_damage(host.peer_id)

    def _partition(self):
        world, random = self._world, self._random
        hosts = random.sample(world.hosts, len(world.hosts))
        size = random.randrange(1, len(hosts))
        cuts = random.choice([world.internet.black_holes, world.internet.black_holes, world.internet.firewalls])
        world.split(hosts[:size], hosts[size:], cuts, both_ways=random.random() < 0.4)
        self._later(world.internet.heal)

    def _blackout(self):
        for host in self._world.hosts:
            self._world.kill(host)
            self._world.after(self._random.uniform(1, 15), self._world.start, host)

    def _newcomer(self):
        self._world.add(self._random.choice(["trainer", "rollout"]))

    def _pause(self):
        self._world.order("pause")
        self._later(self._world.order, "resume")

    def _halt(self):
        self._world.order("stop")
        self._later(self._world.order, "resume")

    def _flip_a_bit(self):
        self._world.flip_a_bit(self._random.choice(self._world.hosts[1:]))

    def _back_up(self):
        self._later(self._restore, self._world.back_up())

    def _restore(self, files):
        if not self._is_over:
            self._world.restore(files)
            self._was_restored = True
            self._later(self._world.start, self._world.bootstrap)

    def _ban(self):
        self._world.order("ban", self._random.choice(self._world.hosts[1:]))

    def _amend(self):
        random = self._random
        data = random.choice([None, f"other prompts {random.random()}".encode()])
        rate, prompts = random.randint(1, 5) * FIRST_RATE, random.randint(1, 3)
        self._most_prompts = max(self._most_prompts, prompts)
        self._world.amend(data, learning_rate=rate, prompts_per_step=prompts)

    def _roll_back(self):
        with suppress(UserError):  # it is not kept, or not there yet
            self._world.order(
                "rollback", round_number=max(0, max(self._world.rounds() or [0]) - self._random.randrange(6))
            )

"""Misbehaving peers, in the test's own process, for a swarm that the test has started on loopback."""

import asyncio
import time
from contextlib import asynccontextmanager, closing, suppress

from pulse_node.compute_thread import ComputeThread
from pulse_swarm.errors import UnavailableError
from pulse_swarm.monitor.events import EventLog
from pulse_swarm.net.address import LOOPBACK, NetworkConfig, PeerAddress
from pulse_swarm.protocol.messages import Status
from pulse_swarm.protocol.methods import APPLY, DESCRIBE, HEARTBEAT, Application, Heartbeat, Nothing
from pulse_swarm.protocol.wire import sign
from pulse_swarm.store.folder import StateFolder
from pulse_swarm.swarm.admin import proof_of
from pulse_swarm.swarm.member import join
from pulse_swarm.swarm.membership import Profile
from support.peers import Peer, eventually


@asynccontextmanager
async def running(work):
    task = asyncio.create_task(work)
    try:
        yield task
    finally:
        task.cancel()
        with suppress(asyncio.CancelledError):
            await task


@asynccontextmanager
async def altered_node(bootstrap, path, role, play, invite=None):
    """A real node whose role is `play(member, worker)`. Yields its peer id."""
    with StateFolder.claim(path) as folder, closing(ComputeThread()) as compute:
        profile = Profile(folder.key(), role, "hostile", "cpu", invite=invite)

        async def live():
            reach = NetworkConfig([PeerAddress.parse(bootstrap.address)], LOOPBACK)
            async with join(profile, reach, folder, EventLog(None)) as member:
                await play(member, compute)

        async with running(live()):
            yield profile.identity.peer_id


class Puppet(Peer):
    """Follows no protocol: it says what the test has it say."""

    def __init__(self):
        super().__init__()
        self.run, self.orders = None, None

    def status(self, role, **fields):
        plain = {"run": self.run.id, "serial": time.time_ns(), "name": "puppet", "device": "", "activity": ""}
        return sign(self.identity, Status(**{**plain, "role": role, "head": None, "orders": self.orders, **fields}))

    async def send_heartbeat(self, process, role, **fields):
        """Returns whether it was answered."""
        with suppress(UnavailableError):
            reply = await self.network.call(process.peer_id, HEARTBEAT, Heartbeat(status=self.status(role, **fields)))
            self.orders = reply.status.body.orders
            return True
        return False

    async def keep_sending_heartbeats(self, processes, role, **fields):
        try:
            while True:
                for process in processes:
                    await self.send_heartbeat(process, role, **fields)
                await asyncio.sleep(0.5)
        finally:
            for process in processes:
                await self.send_heartbeat(process, role, leaving=True)

    async def use_invite(self, bootstrap):
        application = Application(peer=self.id, role="trainer", name="", proof=proof_of(bootstrap.invite, self.id))
        assert (await self.network.call(bootstrap.peer_id, APPLY, application)).standing == "admitted"


@asynccontextmanager
async def puppet_among(bootstrap, *nodes):
    """Connected to all of them."""
    puppet = Puppet()
    known = [PeerAddress.parse(process.expect("listening")["address"]) for process in (bootstrap, *nodes)]
    async with running(puppet.live("rollout", NetworkConfig(known, LOOPBACK), None)):
        await eventually(lambda: puppet.network)
        for address in known:
            await puppet.network._life.dialer.connect(address.peer_id)
        with suppress(UnavailableError):  # in a private run
            puppet.run = (await puppet.network.call(bootstrap.peer_id, DESCRIBE, Nothing())).run
        yield puppet

"""Real libp2p daemons on loopback, in the test's own process."""

import asyncio
from contextlib import suppress

import base58
import psutil

from pulse_swarm.errors import UnavailableError
from pulse_swarm.monitor.events import EventLog
from pulse_swarm.net.address import PeerAddress, endpoints_in
from pulse_swarm.net.hivemind_patches import asking_daemon
from pulse_swarm.net.network import open_network
from pulse_swarm.net.rpc import path_of
from pulse_swarm.protocol.identity import Identity
from pulse_swarm.protocol.methods import Method, Nothing

PATIENCE_SECONDS = 60
HELLO = Method("hello", Nothing, Nothing)


async def eventually(condition):
    async with asyncio.timeout(PATIENCE_SECONDS):
        while not condition():
            await asyncio.sleep(0.02)


class Peer:
    """A real network with no run, which records its events."""

    def __init__(self):
        self.identity, self.network = Identity.generate(), None
        self.id, self._events = self.identity.peer_id, []

    async def live(self, role, config, limit):
        async def on_hello(_peer, _request):
            return Nothing()

        log = EventLog(None)
        log.subscribe(self._events.append)
        async with open_network(self.identity, role, config, log, limit) as network:
            await network.serve(HELLO, on_hello)
            self.network = network
            await asyncio.Event().wait()

    def raw_stream(self, other_id, method):
        """Opens a stream for bytes that `call` would never send. Yields the response, a reader and a writer."""
        opening = {"peer": base58.b58decode(other_id), "proto": [path_of(method)]}
        return asking_daemon(self.p2p, "STREAM_OPEN", streamOpen=opening)

    @property
    def address(self):
        return PeerAddress(endpoints_in(self.network.addresses)[0], self.id)

    @property
    def p2p(self):
        return self.network._life.p2p

    @property
    def directory(self):
        return self.network._life.dht

    @property
    def daemon(self):
        return psutil.Process(self.p2p._child.pid)

    @property
    def rejections(self):
        return [(event["peer_id"], event["reason"]) for event in self.events_of("rejected")]

    def events_of(self, kind):
        return [event for event in self._events if event["event"] == kind]

    def is_relayed_to(self, other):
        return self.network._life.dialer.relayed.get(other.id)

    async def gets_through(self, other, method=HELLO, request=None):
        async with asyncio.timeout(PATIENCE_SECONDS):
            while True:
                with suppress(UnavailableError):
                    return await self.network.call(other.id, method, request or Nothing())
                await asyncio.sleep(0.1)

"""Getting a connection to a peer: a direct one where an address answers, and otherwise one through a relay."""

import asyncio
from collections import Counter
from collections.abc import Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, field
from weakref import WeakValueDictionary

import base58
from cachetools import FIFOCache
from hivemind.p2p import P2P
from hivemind.utils.multiaddr import Multiaddr

from pulse_swarm.condition import now
from pulse_swarm.errors import UnavailableError, WrongPeerError
from pulse_swarm.net.address import Endpoint, PeerAddress, endpoints_in
from pulse_swarm.net.hivemind_patches import LINK_ERRORS, asking_daemon
from pulse_swarm.net.relay import circuit_through, is_circuit
from pulse_swarm.protocol.peer_table import MAX_PEERS

DIAL_SECONDS = 10.0
PROBE_SECONDS = 4.0
# A router drops what it does not expect without a word, so waiting longer would hold up every relayed dial.
PROBE_SECONDS_BEFORE_RELAY = 1.0
RETRY_DIRECT_SECONDS = 30.0
MAX_RELAYS = 32

_LIBP2P_GREETING = b"\x13/multistream/1.0.0\n"


@dataclass
class AddressBook:
    """Outlives the daemon."""

    entry_points: Sequence[PeerAddress]
    relays: dict[str, None] = field(init=False)
    _told: FIFOCache[str, Sequence[str]] = field(default_factory=lambda: FIFOCache(MAX_PEERS))

    def __post_init__(self) -> None:
        self.relays = dict.fromkeys(entry.peer_id for entry in self.entry_points)

    def note(self, peer: str, addresses: Sequence[str], *, relays: bool) -> None:
        self._told[peer] = addresses or self._told.get(peer, ())
        if relays and len(self.relays) < MAX_RELAYS:
            self.relays[peer] = None

    def endpoints(self, peer: str) -> list[Endpoint]:
        """A peer's own word does not get this node to knock at its own machine, unless the run is there."""
        given = [entry.endpoint for entry in self.entry_points if entry.peer_id == peer]
        is_remote = bool(self.entry_points) and not any(entry.endpoint.is_loopback for entry in self.entry_points)
        told = (
            e for e in endpoints_in(self._told.get(peer, ())) if not (e.is_special or (e.is_loopback and is_remote))
        )
        return list(dict.fromkeys([*given, *told]))


class Dialer:
    """libp2p gets only addresses that have just answered: it shuns one that failed for up to five minutes."""

    def __init__(self, p2p: P2P, book: AddressBook) -> None:
        self.relayed: dict[str, bool] = {}
        """For each connected peer, whether the connection goes through a relay."""
        self.connections: Counter[str] = Counter()
        """How many each peer had at the last `refresh`. The peers that connected last come last."""
        self.shunned_since: dict[str, float] = {}
        """Relays that answer, but that the daemon will not dial for now."""
        self._p2p = p2p
        self._misleading: set[str] = set()  # relays whose address answers, yet cannot be dialled
        self._book = book
        self._turns: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()
        self._next_try: dict[str, tuple[float, float]] = {}  # peer -> when to try going direct, and the pause after

    def relays(self) -> list[str]:
        return [relay for relay in self._book.relays if self.relayed.get(relay) is False]

    async def connect(self, peer: str) -> None:
        if peer in self.relayed:
            return
        async with self._turns.setdefault(peer, asyncio.Lock()):
            if peer not in self.relayed:
                await self.refresh()  # it may have dialled us
            if peer not in self.relayed:
                await self._dial(peer)

    def doubt(self, peer: str) -> None:
        """After a failed call, the next one checks the connection first."""
        self.relayed.pop(peer, None)

    async def hang_up(self, peer: str) -> None:
        self.doubt(peer)
        with suppress(*LINK_ERRORS):
            async with asking_daemon(self._p2p, "DISCONNECT", disconnect={"peer": base58.b58decode(peer)}):
                pass

    async def refresh(self) -> None:
        async with asking_daemon(self._p2p, "LIST_PEERS") as (response, _, _):
            relayed: dict[str, bool] = {}
            counts: Counter[str] = Counter()
            for connection in response.peers:
                peer = base58.b58encode(connection.id).decode()
                relayed[peer] = relayed.get(peer, True) and all(map(is_circuit, connection.addrs))
                counts[peer] += 1
            self.relayed = relayed
            self.connections = Counter({peer: counts[peer] for peer in (*self.connections, *counts) if peer in counts})

    async def go_direct(self) -> None:
        """A peer that had to dial us through a relay may well be one that we can dial ourselves."""
        tries = {peer: self._next_try.get(peer, (0.0, RETRY_DIRECT_SECONDS)) for peer in self.relayed}
        self._next_try = {peer: planned for peer, planned in tries.items() if self.relayed[peer]}
        await asyncio.gather(*(self._go_direct(peer) for peer, (when, _) in self._next_try.items() if when <= now()))

    async def _go_direct(self, peer: str) -> None:
        endpoint = await first_that_answers(self._book.endpoints(peer), PROBE_SECONDS)
        pause = self._next_try[peer][1]
        # Trying breaks the calls under way, so an address that answers for somebody else is tried ever more rarely.
        self._next_try[peer] = now() + pause, pause * (2 if endpoint else 1)
        if endpoint:
            async with self._turns.setdefault(peer, asyncio.Lock()):
                await self.hang_up(peer)  # libp2p does not dial a peer that it has any connection to
                with suppress(*LINK_ERRORS):
                    await self._open(peer, [_direct(endpoint)])

    async def _dial(self, peer: str) -> None:
        endpoints = self._book.endpoints(peer)
        circuits = [circuit_through(relay) for relay in self.relays()]
        endpoint = await first_that_answers(endpoints, PROBE_SECONDS_BEFORE_RELAY if circuits else PROBE_SECONDS)
        shunned_since = self.shunned_since.pop(peer, now())
        failure = UnavailableError(f"{endpoints[0] if endpoints else peer} does not answer")
        if endpoint:
            try:
                return await self._open(peer, [_direct(endpoint)])
            except LINK_ERRORS as error:
                if "peer id mismatch" in str(error).lower():
                    failure = WrongPeerError(f"The peer at {endpoint} is not {peer}")
                if peer in self._book.relays and peer not in self._misleading:
                    if "dial backoff" in str(error):
                        self.shunned_since[peer] = shunned_since
                    else:
                        self._misleading.add(peer)
        else:
            self._misleading.discard(peer)
        if circuits or not endpoints:  # libp2p also asks its own DHT where the peer is
            with suppress(*LINK_ERRORS):
                return await self._open(peer, circuits)
        raise failure

    async def _open(self, peer: str, multiaddrs: list[bytes]) -> None:
        request = {"peer": base58.b58decode(peer), "addrs": multiaddrs, "timeout": int(DIAL_SECONDS)}
        async with asking_daemon(self._p2p, "CONNECT", connect=request):
            await self.refresh()


async def first_that_answers(endpoints: Sequence[Endpoint], seconds: float) -> Endpoint | None:
    """One at which libp2p is listening and awake."""

    async def probe(endpoint: Endpoint) -> Endpoint | None:
        with suppress(OSError, EOFError, UnicodeError):
            async with asyncio.timeout(seconds):
                reader, writer = await asyncio.open_connection(endpoint.host, endpoint.port)
                with closing(writer):
                    return endpoint if await reader.readexactly(len(_LIBP2P_GREETING)) == _LIBP2P_GREETING else None
        return None

    probes = [asyncio.create_task(probe(endpoint)) for endpoint in endpoints]
    try:
        for result in asyncio.as_completed(probes):
            if found := await result:
                return found
        return None
    finally:
        for task in probes:
            task.cancel()


def _direct(endpoint: Endpoint) -> bytes:
    return bytes(Multiaddr(str(endpoint)).to_bytes())

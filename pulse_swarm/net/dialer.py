"""Connecting to a peer: directly where an address answers, and otherwise through a relay."""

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
# A router drops what it does not expect silently, so waiting longer would hold up every relayed dial.
PROBE_SECONDS_BEFORE_RELAY = 1.0
RETRY_DIRECT_SECONDS = 30.0
MAX_RELAYS = 32

_MULTISTREAM_HEADER = b"\x13/multistream/1.0.0\n"


@dataclass
class AddressBook:
    """The known addresses of peers, and which peers are relays. It outlives the daemon."""

    entry_points: Sequence[PeerAddress]
    relays: dict[str, None] = field(init=False)
    _reported: FIFOCache[str, Sequence[str]] = field(default_factory=lambda: FIFOCache(MAX_PEERS))

    def __post_init__(self) -> None:
        self.relays = dict.fromkeys(entry.peer_id for entry in self.entry_points)

    def note(self, peer: str, addresses: Sequence[str], *, relays: bool) -> None:
        self._reported[peer] = addresses or self._reported.get(peer, ())
        if relays and len(self.relays) < MAX_RELAYS:
            self.relays[peer] = None

    def endpoints(self, peer: str) -> list[Endpoint]:
        """Returns where to dial a peer. It cannot point this node at loopback, unless the run is there."""
        given = [entry.endpoint for entry in self.entry_points if entry.peer_id == peer]
        is_remote = bool(self.entry_points) and not any(entry.endpoint.is_loopback for entry in self.entry_points)
        reported = endpoints_in(self._reported.get(peer, ()))
        allowed = (e for e in reported if not (e.is_special or (e.is_loopback and is_remote)))
        return list(dict.fromkeys([*given, *allowed]))


class Dialer:
    """Opens connections. libp2p gets only addresses that have just answered: it backs off for up to five minutes."""

    def __init__(self, p2p: P2P, book: AddressBook) -> None:
        self.relayed: dict[str, bool] = {}
        """For each connected peer, whether the connection goes through a relay."""
        self.connections: Counter[str] = Counter()
        """The count for each peer at the last `refresh`. The peers that connected last come last."""
        self.backoff_since: dict[str, float] = {}
        """Relays that answer, but that the daemon will not dial for now."""
        self._p2p = p2p
        self._misleading: set[str] = set()  # relays whose address answers, yet cannot be dialled
        self._book = book
        self._locks: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()
        self._next_try: dict[str, tuple[float, float]] = {}  # peer -> when to try going direct, and the pause after

    def relays(self) -> list[str]:
        return [relay for relay in self._book.relays if self.relayed.get(relay) is False]

    async def connect(self, peer: str) -> None:
        if peer in self.relayed:
            return
        async with self._locks.setdefault(peer, asyncio.Lock()):
            if peer not in self.relayed:
                await self.refresh()  # it may have dialled us
            if peer not in self.relayed:
                await self._dial(peer)

    def mark_suspect(self, peer: str) -> None:
        """Makes the next call to a peer check the connection first."""
        self.relayed.pop(peer, None)

    async def hang_up(self, peer: str) -> None:
        self.mark_suspect(peer)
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
        """Tries to replace relayed connections. A peer that had to dial us through a relay may be reachable itself."""
        tries = {peer: self._next_try.get(peer, (0.0, RETRY_DIRECT_SECONDS)) for peer in self.relayed}
        self._next_try = {peer: planned for peer, planned in tries.items() if self.relayed[peer]}
        await asyncio.gather(*(self._go_direct(peer) for peer, (when, _) in self._next_try.items() if when <= now()))

    async def _go_direct(self, peer: str) -> None:
        endpoint = await first_that_answers(self._book.endpoints(peer), PROBE_SECONDS)
        pause = self._next_try[peer][1]
        # Trying breaks the calls under way, so an address that answers for somebody else is tried ever more rarely.
        self._next_try[peer] = now() + pause, pause * (2 if endpoint else 1)
        if endpoint:
            async with self._locks.setdefault(peer, asyncio.Lock()):
                await self.hang_up(peer)  # libp2p does not dial a peer that it has any connection to
                with suppress(*LINK_ERRORS):
                    await self._open(peer, [_direct(endpoint)])

    async def _dial(self, peer: str) -> None:
        endpoints = self._book.endpoints(peer)
        circuits = [circuit_through(relay) for relay in self.relays()]
        endpoint = await first_that_answers(endpoints, PROBE_SECONDS_BEFORE_RELAY if circuits else PROBE_SECONDS)
        backoff_since = self.backoff_since.pop(peer, now())
        failure = UnavailableError(f"{endpoints[0] if endpoints else peer} does not answer")
        if endpoint:
            try:
                return await self._open(peer, [_direct(endpoint)])
            except LINK_ERRORS as error:
                if "peer id mismatch" in str(error).lower():
                    failure = WrongPeerError(f"The peer at {endpoint} is not {peer}")
                if peer in self._book.relays and peer not in self._misleading:
                    if "dial backoff" in str(error):
                        self.backoff_since[peer] = backoff_since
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
    """Returns the first endpoint at which libp2p answers in time, or None."""

    async def probe(endpoint: Endpoint) -> Endpoint | None:
        with suppress(OSError, EOFError, UnicodeError):
            async with asyncio.timeout(seconds):
                reader, writer = await asyncio.open_connection(endpoint.host, endpoint.port)
                with closing(writer):
                    return (
                        endpoint if await reader.readexactly(len(_MULTISTREAM_HEADER)) == _MULTISTREAM_HEADER else None
                    )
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

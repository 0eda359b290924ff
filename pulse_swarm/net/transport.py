"""The interface between a node and its network. `Network` implements it over libp2p, and the simulator in memory."""

from collections.abc import Awaitable, Callable, Sequence
from typing import Protocol

from pulse_swarm.protocol.messages import Role
from pulse_swarm.protocol.methods import Callers, Method, Reply, Request
from pulse_swarm.protocol.reports import Traffic

Handler = Callable[[str, Request], Awaitable[Reply]]
"""Answers a request, given the caller's authenticated id. It refuses with `PeerError` or `UnavailableError`."""


class AccessPolicy:
    """Decides which peers may call which methods. This base class, for a process that is in no run, allows all."""

    def deny_reason(self, peer: str, callers: Callers) -> str | None:
        """Returns why the peer is not among such callers, or None if it is."""
        return None

    def knows(self, peer: str) -> bool:
        """Returns whether the peer has limits of its own, and does not share the strangers'."""
        return False

    def trusts(self, peer: str) -> bool:
        """Returns whether the peer may be listed, dialled and relied on as a trainer or bootstrap."""
        return True


class Transport(Protocol):
    """Authenticated RPC between peers, and a DHT in which to find them."""

    addresses: tuple[str, ...]
    """Where this peer listens, the most widely reachable first."""

    @property
    def access(self) -> AccessPolicy: ...

    def enforce(self, access: AccessPolicy) -> None:
        """Checks requests against this policy from now on. A process has one only once it knows its run."""

    async def call(self, peer: str, method: Method[Request, Reply], request: Request) -> Reply:
        """Returns the reply. Raises `UnavailableError` for none, a refusal, or an invalid one, which is reported."""

    async def serve(self, method: Method[Request, Reply], handler: Handler[Request, Reply]) -> None: ...

    def reject(self, peer: str, reason: str) -> None:
        """Reports that something from a peer was refused."""

    def locate(self, peer: str, role: Role, addresses: Sequence[str]) -> None:
        """Notes where a peer says that it listens."""

    def traffic(self) -> Traffic: ...

    async def hang_up(self, peer: str) -> None:
        """Fails the calls to a peer that are under way. The next one dials afresh."""

    async def advertise(self, run: str, role: Role) -> None:
        """Lists this peer in the DHT for a short while."""

    async def look_up(self, run: str, role: Role) -> dict[str, list[str]]:
        """Returns the peers that the DHT lists, with their addresses."""

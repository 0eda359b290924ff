"""What a node needs of a network. `Network` does it over libp2p, and the simulator in memory."""

from collections.abc import Awaitable, Callable, Sequence
from typing import Protocol

from pulse_swarm.protocol.messages import Role
from pulse_swarm.protocol.methods import Callers, Method, Reply, Request
from pulse_swarm.protocol.vitals import Traffic

Handler = Callable[[str, Request], Awaitable[Reply]]
"""Gets the caller's authenticated id. It refuses by raising `PeerError` or `UnavailableError`."""


class AccessPolicy:
    """Who may ask for what. This one is for a process that is in no run, and lets everybody in."""

    def objection(self, peer: str, callers: Callers) -> str | None:
        """Why the peer is not among such callers, if it is not."""
        return None

    def knows(self, peer: str) -> bool:
        """Whether the peer has limits of its own, and does not share the strangers'."""
        return False

    def trusts(self, peer: str) -> bool:
        """Whether the peer may be listed, dialled and relied on as a trainer or bootstrap."""
        return True


class Transport(Protocol):
    access: AccessPolicy
    addresses: tuple[str, ...]
    """Where this peer listens, the most widely reachable first."""

    async def call(self, peer: str, method: Method[Request, Reply], request: Request) -> Reply:
        """Raises `UnavailableError` if there is no reply or a refusal. An invalid reply is reported, then the same."""

    async def serve(self, method: Method[Request, Reply], handler: Handler[Request, Reply]) -> None: ...

    def reject(self, peer: str, reason: str) -> None:
        """Reports that something from a peer was refused."""

    def locate(self, peer: str, role: Role, addresses: Sequence[str]) -> None:
        """Notes where a peer says that it listens."""

    def traffic(self) -> Traffic: ...

    async def hang_up(self, peer: str) -> None:
        """Fails the calls to a peer that are under way. The next one dials afresh."""

    async def enlist(self, run: str, role: Role) -> None:
        """Lists this peer in the DHT for a short while."""

    async def look_up(self, run: str, role: Role) -> dict[str, list[str]]:
        """The peers that the DHT lists, with their addresses."""

"""The libp2p transport, and the supervisor that replaces its daemon when that fails."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from typing import Any

from hivemind.p2p import P2P

from pulse_swarm.condition import now
from pulse_swarm.errors import UnavailableError, UserError
from pulse_swarm.monitor.events import EventLog
from pulse_swarm.net.address import NetworkConfig, endpoints_in
from pulse_swarm.net.bandwidth import Meter, Uplink
from pulse_swarm.net.daemon import daemon_exit, running_daemon
from pulse_swarm.net.daemon_limits import MemoryLimit
from pulse_swarm.net.dht import Dht, DhtLimits
from pulse_swarm.net.dialer import AddressBook, Dialer
from pulse_swarm.net.hivemind_patches import LINK_ERRORS
from pulse_swarm.net.relay import HOLE_PUNCHING, RelayLimit, is_circuit, reserve, running_relay
from pulse_swarm.net.rpc import Rpc
from pulse_swarm.net.transport import AccessPolicy, Handler
from pulse_swarm.net.watchdog import Watchdog
from pulse_swarm.protocol.identity import Identity
from pulse_swarm.protocol.messages import MAX_ADDRESSES, Role
from pulse_swarm.protocol.methods import Method, Reply, Request
from pulse_swarm.protocol.rate_limits import RequestLimits
from pulse_swarm.protocol.reports import Traffic

CHECK_SECONDS = 1.0
DAEMON_ANSWER_SECONDS = 5.0
MAX_UNANSWERED_CHECKS = 3  # one may time out because this whole process was frozen
# A relay that has restarted knows nothing of its old reservations, and does not say so.
RENEW_SECONDS = 10.0
MAX_BACKOFF_SECONDS = 8.0
CLOCK_WARNING_SECONDS = 60.0


@dataclass(frozen=True)
class _Stack:
    """One daemon, and the layers on top of it, which end with it."""

    p2p: P2P
    dialer: Dialer
    rpc: Rpc
    dht: Dht


@dataclass(eq=False)
class Network:
    """The `Transport` of a real process. A bootstrap is a relay, and every other peer holds a reservation at each."""

    identity: Identity
    role: Role
    config: NetworkConfig
    events: EventLog
    limit: RelayLimit

    def __post_init__(self) -> None:
        self.addresses: tuple[str, ...] = ()
        self.access = AccessPolicy()
        self._listen = self.config.listen
        self._limits = RequestLimits()
        self._uplink = Uplink(self.config.max_upload) if self.config.max_upload else None
        self._meter = Meter()
        self._book = AddressBook(self.config.entry_points)
        self._handlers: list[tuple[Method[Any, Any], Handler[Any, Any]]] = []
        self._life: _Stack | None = None
        self._renewed: dict[str, float] = {}
        self._relayed: set[str] = set()
        self._has_warned_of_clock = False

    async def call(self, peer: str, method: Method[Request, Reply], request: Request) -> Reply:
        stack = self._current()
        reply = await stack.rpc.call(peer, method, request)
        if peer in self._book.relays and peer not in self._renewed:  # before anybody hears of this peer from there
            await self._renew_relays(stack)
        return reply

    async def serve(self, method: Method[Request, Reply], handler: Handler[Request, Reply]) -> None:
        self._handlers.append((method, handler))
        with suppress(UnavailableError, *LINK_ERRORS):  # the next daemon gets it
            await self._current().rpc.serve(method, handler)

    def enforce(self, access: AccessPolicy) -> None:
        self.access = access

    def reject(self, peer: str, reason: str) -> None:
        self.events.rejected(peer, reason, now())

    def locate(self, peer: str, role: Role, addresses: Sequence[str]) -> None:
        self._book.note(peer, addresses, relays=role == "bootstrap")

    def traffic(self) -> Traffic:
        return self._meter.traffic(self._life.dialer.relayed if self._life else {}, now())

    async def hang_up(self, peer: str) -> None:
        if self._life:
            await self._life.dialer.hang_up(peer)

    async def advertise(self, run: str, role: Role) -> None:
        if self._life:
            await self._life.dht.advertise(run, role, self.addresses)

    async def look_up(self, run: str, role: Role) -> dict[str, list[str]]:
        return await self._life.dht.look_up(run, role) if self._life else {}

    async def clock_offset(self, peer: str) -> float:
        """Sets the DHT's clock by a connected peer's, and returns how many seconds that is ahead of this machine's."""
        return await self._current().dht.follow_clock(peer)

    async def reserve_at(self, relay: str) -> RelayLimit:
        return await reserve(self._current().p2p, relay)

    async def keep_running(self, started: asyncio.Event, is_stopping: Callable[[], object]) -> None:
        task = asyncio.current_task()
        assert task is not None
        while not task.cancelling():  # a cancellation can get lost in the ending of a daemon that Ctrl-C reached first
            try:
                async with self._running_stack() as stack:
                    started.set()
                    reason = await self._watch(stack)
            except LINK_ERRORS as error:
                if not started.is_set():
                    raise UserError(f"libp2p did not start: {error}") from None
                reason, self._listen = f"did not start ({error})", self.config.listen
            await asyncio.sleep(CHECK_SECONDS)
            if not is_stopping():  # Ctrl-C reaches the daemon too
                self.events.warn(f"the libp2p daemon {reason}: starting another")

    def _current(self) -> _Stack:
        if self._life is None:
            raise UnavailableError("libp2p is restarting")
        return self._life

    @asynccontextmanager
    async def _running_stack(self) -> AsyncIterator[_Stack]:
        identity, listen, announce = self.identity, self._listen, self.config.announce
        # Where the entry points are on the internet, a trainer that names no address of its own may be behind a router.
        is_sure_of_address = announce or not any(entry.endpoint.is_public for entry in self.config.entry_points)
        routes = self.role == "bootstrap" or bool(self.role == "trainer" and listen and is_sure_of_address)
        daemon = (
            running_relay(identity, listen, announce, self.limit)
            if listen and self.role == "bootstrap"
            else running_daemon(identity, listen, announce, routes=routes, flags=HOLE_PUNCHING)
        )
        async with daemon as p2p:
            dialer = Dialer(p2p, self._book)
            async with asyncio.timeout(MAX_UNANSWERED_CHECKS * DAEMON_ANSWER_SECONDS):
                dht = await Dht.start(p2p, identity, DhtLimits(self._limits, self), stores=routes)
                stack = _Stack(p2p, dialer, Rpc(p2p, dialer, self._limits, self, self._uplink, self._meter), dht)
                await self._read_addresses(stack)
                for method, handler in self._handlers:
                    await stack.rpc.serve(method, handler)
            if listen and not listen.port and self.addresses:  # the next daemon takes the same port
                self._listen = listen.on_port(endpoints_in(self.addresses)[0].port)
            self._life, self._renewed = stack, {}
            try:
                yield stack
            finally:
                self._life = None

    async def _watch(self, stack: _Stack) -> str:
        """Maintains the connections until something is wrong with the daemon, and returns what."""
        watchdog = Watchdog(stack.p2p, stack.dialer, MemoryLimit.from_environment(), self, self.events)
        async with asyncio.TaskGroup() as group:
            tasks = [
                group.create_task(watchdog.watch_memory()),
                group.create_task(watchdog.disconnect_strangers_when_short()),
                group.create_task(_repeat(watchdog.limit_connections)),
                group.create_task(_describe_exit(stack.p2p)),
                group.create_task(self._keep_checking(stack)),
                group.create_task(_repeat(stack.dialer.go_direct)),
                group.create_task(_repeat(lambda: self._renew_relays(stack))),
            ]
            done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            for task in tasks:
                task.cancel()
        return next(task for task in tasks if task in done).result()  # the watchdog's reason before the exit status

    async def _keep_checking(self, stack: _Stack) -> str:
        unanswered = 0
        while unanswered < MAX_UNANSWERED_CHECKS:
            await asyncio.sleep(CHECK_SECONDS)
            try:
                async with asyncio.timeout(DAEMON_ANSWER_SECONDS):
                    await self._read_addresses(stack)
                    await stack.dialer.refresh()
            except LINK_ERRORS:
                unanswered += 1
                continue
            unanswered = 0
            self._report_routes(stack.dialer)
            backoffs = (since for peer, since in stack.dialer.backoff_since.items() if peer not in stack.dialer.relayed)
            if any(now() - since > MAX_BACKOFF_SECONDS for since in backoffs):
                return "will not dial a bootstrap that is back"  # and nothing else makes it forget
        return "does not answer"

    async def _read_addresses(self, stack: _Stack) -> None:
        _, listening = await stack.p2p._client.identify()
        endpoints = endpoints_in(str(address) for address in listening if not is_circuit(address.to_bytes()))
        useful = [endpoint for endpoint in endpoints if not endpoint.is_loopback] or endpoints
        self.addresses = tuple(map(str, useful[:MAX_ADDRESSES]))

    def _report_routes(self, dialer: Dialer) -> None:
        for peer, relayed in dialer.relayed.items():
            if relayed != (peer in self._relayed):
                self.events.emit("route", peer_id=peer, relayed=relayed)
        self._relayed = {peer for peer, relayed in dialer.relayed.items() if relayed}

    async def _renew_relays(self, stack: _Stack) -> None:
        relays = stack.dialer.relays()
        self._renewed = {relay: when for relay, when in self._renewed.items() if relay in relays}
        due = [relay for relay in relays if now() - self._renewed.get(relay, -RENEW_SECONDS) >= RENEW_SECONDS]
        self._renewed |= dict.fromkeys(due, now())
        await asyncio.gather(*(self._renew(stack, relay, keeps_time=relay == relays[0]) for relay in due))

    async def _renew(self, stack: _Stack, relay: str, *, keeps_time: bool) -> None:
        with suppress(UnavailableError):
            await reserve(stack.p2p, relay)
        with suppress(UnavailableError):
            if keeps_time and self.config.entry_points:  # the first bootstrap's clock is the run's
                self._warn_of_clock(await stack.dht.follow_clock(relay))
            await stack.dht.meet(relay)

    def _warn_of_clock(self, behind_seconds: float) -> None:
        if abs(behind_seconds) > CLOCK_WARNING_SECONDS and not self._has_warned_of_clock:
            self._has_warned_of_clock = True
            gap = f"{abs(behind_seconds) / 60:.0f} min {'behind' if behind_seconds > 0 else 'ahead of'}"
            self.events.warn(f"this machine's clock is {gap} the bootstrap's; the node makes up for it")


@asynccontextmanager
async def open_network(
    identity: Identity, role: Role, config: NetworkConfig, events: EventLog, limit: RelayLimit | None = None
) -> AsyncIterator[Network]:
    network, started = Network(identity, role, config, events, limit or RelayLimit()), asyncio.Event()
    owner = asyncio.current_task()
    assert owner is not None
    async with asyncio.TaskGroup() as group:
        supervisor = group.create_task(network.keep_running(started, owner.cancelling))
        try:
            await started.wait()
            yield network
        finally:
            supervisor.cancel()


async def _describe_exit(p2p: P2P) -> str:
    return f"ended with status {await daemon_exit(p2p)}"


async def _repeat(action: Callable[[], Awaitable[None]]) -> str:
    while True:
        await action()
        await asyncio.sleep(CHECK_SECONDS)

"""Enforcing the limits that the libp2p daemon does not enforce itself. See docs/security.md."""

import asyncio
from contextlib import suppress
from dataclasses import dataclass

import psutil
from hivemind.p2p import P2P

from pulse_swarm.condition import now
from pulse_swarm.monitor.events import EventLog
from pulse_swarm.net.daemon import daemon_pid
from pulse_swarm.net.daemon_limits import MEMORY_VARIABLE, MemoryLimit
from pulse_swarm.net.dialer import MAX_RELAYS, Dialer
from pulse_swarm.net.hivemind_patches import LINK_ERRORS
from pulse_swarm.net.transport import Transport

MEMORY_CHECK_SECONDS = 0.1  # a gigabit link delivers 12 MB in this time
# Freed memory takes a moment to show, so strangers are disconnected again only if the daemon grows by this share of
# its limit.
REGROWTH_SHARE = 1 / 16
WARNING_PAUSE_SECONDS = 60.0  # a stranger can cause the warning at will
# Two peers may dial each other at the same moment, directly and through every relay.
MAX_CONNECTIONS_PER_PEER = 2 * (1 + MAX_RELAYS)
HANG_UPS_AT_ONCE = 32  # each takes a socket, and one that is slow must not hold up the rest

_ADVICE = f"if the run is large, raise {MEMORY_VARIABLE}"


@dataclass(eq=False)
class Watchdog:
    """Watches the daemon's memory and connections. Memory is not known by peer, so all strangers are cut together."""

    p2p: P2P
    dialer: Dialer
    limit: MemoryLimit
    owner: Transport
    events: EventLog

    def __post_init__(self) -> None:
        self._is_short_of_memory = asyncio.Event()
        self._next_warning = now()

    async def watch_memory(self) -> str:
        """Kills the daemon once it is above its limit, and returns why. It never waits for the daemon's answer."""
        level, step = self.limit.disconnect_bytes, int(self.limit.bytes * REGROWTH_SHARE)
        while True:
            await asyncio.sleep(MEMORY_CHECK_SECONDS)
            with suppress(psutil.Error):  # it has just ended, which `Network` notices
                process = psutil.Process(daemon_pid(self.p2p))
                used = process.memory_info().rss
                if used > self.limit.bytes:
                    process.kill()  # it would go on growing while it shuts down
                    return f"took more than {self.limit} of memory ({_ADVICE})"
                if used > level:
                    self._is_short_of_memory.set()
                    level = used + step
                level = max(self.limit.disconnect_bytes, min(level, used + step))

    async def disconnect_strangers_when_short(self) -> str:
        """Disconnects strangers whenever memory is short. Admitted peers keep their connections and circuits."""
        while True:
            await self._is_short_of_memory.wait()
            self._is_short_of_memory.clear()
            with suppress(*LINK_ERRORS):
                await self.dialer.refresh()
            strangers = [peer for peer in self.dialer.connections if not self.owner.access.knows(peer)]
            if now() >= self._next_warning:
                self._next_warning = now() + WARNING_PAUSE_SECONDS
                self.events.warn(
                    f"the libp2p daemon is near its {self.limit} of memory ({_ADVICE}): "
                    "disconnecting the peers that are not admitted"
                )
            strangers.reverse()  # one who comes back to do it again is among the newest
            for start in range(0, len(strangers), HANG_UPS_AT_ONCE):
                await asyncio.gather(*map(self.dialer.hang_up, strangers[start : start + HANG_UPS_AT_ONCE]))

    async def limit_connections(self) -> None:
        for peer, count in self.dialer.connections.items():
            if count > MAX_CONNECTIONS_PER_PEER:
                self.owner.reject(peer, f"more than {MAX_CONNECTIONS_PER_PEER} connections")
                await self.dialer.hang_up(peer)

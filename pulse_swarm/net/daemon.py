"""Starting and stopping the go-libp2p daemon."""

import asyncio
import logging
import os
import signal
import tempfile
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from typing import Any

from hivemind.p2p import P2P

from pulse_swarm.atomic import write_file
from pulse_swarm.net.address import Endpoint
from pulse_swarm.net.daemon_limits import MemoryLimit, limiting_prefix
from pulse_swarm.net.hivemind_patches import repair_daemon_client
from pulse_swarm.protocol.identity import Identity

STARTUP_SECONDS = 60.0
STOP_SECONDS = 3.0
MAX_CONNECTIONS = 4096  # above this the daemon closes some that are two minutes old, but it refuses none


@asynccontextmanager
async def running_daemon(
    identity: Identity,
    listen: Endpoint | None,
    announce: Sequence[Endpoint] = (),
    *,
    routes: bool,
    flags: Mapping[str, object] | None = None,
) -> AsyncIterator[P2P]:
    """Runs a daemon with more command-line `flags`. With `routes`, it helps other peers to find peers by id."""
    more_flags = {"connLo": MAX_CONNECTIONS * 3 // 4, "connHi": MAX_CONNECTIONS, **(flags or {})}
    prefix = limiting_prefix(MemoryLimit.from_environment())
    logging.getLogger("hivemind").setLevel(logging.CRITICAL)  # failures reach us as exceptions
    # Whoever can open the control socket can speak as this peer, so it goes in a private folder.
    with tempfile.TemporaryDirectory(prefix="pulse-") as private:
        key_file = Path(private, "key")
        write_file(key_file, identity.key_file())

        class PrivateP2P(P2P):  # type: ignore[misc]
            """Keeps the daemon's sockets in a private folder."""

            _UNIX_SOCKET_PREFIX = f"/unix{private}/"

            @staticmethod
            def _make_process_args(*arguments: object, **usual_flags: object) -> Any:
                return P2P._make_process_args(*prefix, *arguments, **usual_flags | more_flags)

        starting = asyncio.create_task(
            PrivateP2P.create(
                identity_path=str(key_file),
                host_maddrs=[str(listen)] if listen else None,
                no_listen=listen is None,
                announce_maddrs=[str(endpoint) for endpoint in announce],
                dht_mode="server" if routes else "client",
                # As they come, these three would probe the router or other machines.
                nat_port_map=False,
                auto_nat=False,
                check_if_identity_free=False,
                startup_timeout=STARTUP_SECONDS,
            )
        )
        try:
            p2p = await asyncio.shield(starting)  # cancelling it halfway would orphan the process
            key_file.unlink()
            repair_daemon_client(p2p)
            yield p2p
        finally:
            await asyncio.wait([starting])
            if starting.exception() is None:
                await _stop(starting.result())


def daemon_pid(p2p: P2P) -> int:
    return int(p2p._child.pid)


async def daemon_exit(p2p: P2P) -> int:
    """Waits for the daemon's exit status. hivemind's own `is_alive` does not notice a death."""
    return int(await p2p._child.wait())


async def _stop(p2p: P2P) -> None:
    """Stops the daemon by its pid: `terminate` would reap one that has just ended, and asyncio then complains."""
    for number in (signal.SIGTERM, signal.SIGKILL):  # a frozen daemon does not hear the first
        with suppress(ProcessLookupError):
            if p2p._child.returncode is None:
                os.kill(daemon_pid(p2p), number)
        with suppress(TimeoutError):
            async with asyncio.timeout(STOP_SECONDS):  # in Python 3.11, `wait_for` can swallow a cancellation
                await daemon_exit(p2p)
    await p2p.shutdown()

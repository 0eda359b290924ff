"""The life of the go-libp2p daemon."""

import asyncio
import logging
import tempfile
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from pathlib import Path

from hivemind.p2p import P2P, P2PDaemonError

from pulse_swarm.errors import UserError
from pulse_swarm.net.address import Endpoint
from pulse_swarm.net.remedies import repair_daemon_client
from pulse_swarm.protocol.identity import Identity
from pulse_swarm.store.atomic import write_file

STARTUP_SECONDS = 60.0


@asynccontextmanager
async def running_daemon(
    identity: Identity, listen: Endpoint | None, announce: Sequence[Endpoint] = (), *, routes: bool
) -> AsyncIterator[P2P]:
    """`routes` says whether this peer helps others to find peers by id. Without `listen` it only dials out."""
    logging.getLogger("hivemind").setLevel(logging.CRITICAL)  # failures reach us as exceptions
    # Whoever can open the control socket can speak as this peer, so it goes in a private folder.
    with tempfile.TemporaryDirectory(prefix="pulse-") as private:
        key_file = Path(private, "key")
        write_file(key_file, identity.key_file())
        kind: type[P2P] = type("PrivateP2P", (P2P,), {"_UNIX_SOCKET_PREFIX": f"/unix{private}/"})
        starting = asyncio.create_task(
            kind.create(
                identity_path=str(key_file),
                host_maddrs=[str(listen)] if listen else None,
                no_listen=listen is None,
                announce_maddrs=[str(endpoint) for endpoint in announce],
                dht_mode="server" if routes else "client",
                # These three would probe the router or other machines.
                nat_port_map=False,
                auto_nat=False,
                check_if_identity_free=False,
                startup_timeout=STARTUP_SECONDS,
            )
        )
        try:
            try:
                p2p = await asyncio.shield(starting)  # cancelling it halfway would orphan the process
            except P2PDaemonError as error:
                raise UserError(f"libp2p did not start: {error}") from None
            key_file.unlink()
            repair_daemon_client(p2p)
            yield p2p
        finally:
            await asyncio.wait([starting])
            if starting.exception() is None:
                await starting.result().shutdown()


async def watch_daemon(p2p: P2P) -> None:
    """Raises when the daemon dies, which hivemind's own `is_alive` does not notice."""
    status = await p2p._child.wait()
    await asyncio.sleep(1)  # Ctrl-C reaches the daemon too: let an orderly stop cancel this first
    raise UserError(f"The libp2p daemon ended with status {status}. Run the same command again to resume.")

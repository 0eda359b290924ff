"""libp2p's circuit relay, version 2: running a relay, holding a reservation at one, and addressing a circuit.

The daemon's automatic use of relays is left off. It takes three minutes to settle on a lone relay, hides a peer's
public addresses, and has no use for a relay whose own address is private.
"""

import asyncio
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from typing import Any

import base58
from google.protobuf.empty_pb2 import Empty
from google.protobuf.message import DecodeError
from google.protobuf.unknown_fields import UnknownFieldSet
from hivemind.p2p import P2P
from hivemind.p2p.p2p_daemon_bindings.utils import read_unsigned_varint
from hivemind.utils.multiaddr import Multiaddr

from pulse_swarm.errors import UnavailableError
from pulse_swarm.net.address import Endpoint
from pulse_swarm.net.daemon import running_daemon
from pulse_swarm.net.hivemind_patches import LINK_ERRORS, asking_daemon
from pulse_swarm.protocol.identity import Identity

MAX_STARTS = 20
RESERVE_SECONDS = 10.0
MAX_REPLY_BYTES = 4096
BUFFER_BYTES = 32 << 10  # for each direction of each circuit, so 128 MiB for one peer; the default is 16 MiB
# A circuit counts against both of its ends. This is room for a relayed trainer to reach 255 other trainers, each of
# which may also have dialled it, and 1,500 rollout nodes.
MAX_CIRCUITS_PER_PEER = 2048
# In effect no limit. The daemon counts a reservation for half an hour after its peer has left, so one peer that keeps
# reconnecting would use up a smaller number, and lock everybody out. Those in use are one to a connected peer.
MAX_RESERVATIONS = 1 << 30
# Only with both of these does the daemon punch through two routers. With its reachability fixed, it probes nothing.
HOLE_PUNCHING = {"autonat": True, "forceReachabilityPrivate": True}

_HOP = "/libp2p/circuit/relay/0.2.0/hop"
_RESERVE = b"\x02\x08\x00"  # a message of two bytes, whose type is RESERVE
_LIMIT_FIELD, _STATUS_FIELD, _STATUS_OK = 4, 5, 100
_P2P, _CIRCUIT = b"\xa5\x03", b"\xa2\x02"  # the multiaddr codes 421 and 290


@dataclass(frozen=True)
class RelayLimit:
    """What one relayed connection may use before the relay cuts it. Its ends then dial again."""

    seconds: int = 12 * 3600
    bytes: int = 64 << 30


def circuit_through(relay: str) -> bytes:
    """Returns the multiaddr /p2p/RELAY/p2p-circuit."""
    multihash = base58.b58decode(relay)
    return _P2P + bytes([len(multihash)]) + multihash + _CIRCUIT


def is_circuit(multiaddr: bytes) -> bool:
    return multiaddr.endswith(_CIRCUIT) and _P2P in multiaddr


async def reserve(p2p: P2P, relay: str) -> RelayLimit:
    """Lets others dial this peer through a connected relay, for an hour or until that connection ends."""
    opening = {"peer": base58.b58decode(relay), "proto": [_HOP]}
    try:
        async with (
            asyncio.timeout(RESERVE_SECONDS),
            asking_daemon(p2p, "STREAM_OPEN", streamOpen=opening) as (_, reader, writer),
        ):
            writer.write(_RESERVE)
            message = await reader.readexactly(min(await read_unsigned_varint(reader), MAX_REPLY_BYTES))
    except (*LINK_ERRORS, ValueError) as error:
        raise UnavailableError("the relay does not answer") from error
    return read_reservation(message)


def read_reservation(message: bytes) -> RelayLimit:
    try:
        reply = _fields(message)
        limit = _fields(reply.get(_LIMIT_FIELD, b""))
    except (DecodeError, TypeError, ValueError) as error:
        raise UnavailableError("the relay's answer makes no sense") from error
    if reply.get(_STATUS_FIELD) != _STATUS_OK:
        raise UnavailableError("the relay has no room")
    return RelayLimit(seconds=limit.get(1, 0), bytes=limit.get(2, 0))


@asynccontextmanager
async def running_relay(
    identity: Identity, listen: Endpoint, announce: Sequence[Endpoint], limit: RelayLimit
) -> AsyncIterator[P2P]:
    """Runs a relay daemon. Two relay services race in it, one limited to 128 KiB, so it restarts until ours wins."""
    flags = {
        "forceReachabilityPublic": True,
        "relayTimeLimit": f"{limit.seconds}s",
        "relayDataLimit": limit.bytes,
        "relayBufferSize": BUFFER_BYTES,
        "relayMaxReservations": MAX_RESERVATIONS,
        "relayMaxCircuits": MAX_CIRCUITS_PER_PEER,
    }
    for starts_left in reversed(range(MAX_STARTS)):
        async with running_daemon(identity, listen, announce, routes=True, flags=flags) as p2p:
            if (
                not starts_left or await _granted_by(p2p, listen) == limit
            ):  # a relay with the small limit is slow, but still works
                yield p2p
                return


async def _granted_by(relay: P2P, listen: Endpoint) -> RelayLimit | None:
    port = listen.port or int((await relay.get_visible_maddrs())[0]["tcp"])
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(listen.host, listen.host)
    async with running_daemon(Identity.generate(), listen=None, routes=False) as client:
        with suppress(*LINK_ERRORS, UnavailableError):
            await client._client.connect(relay.peer_id, [Multiaddr(str(Endpoint(listen.family, host, port)))])
            return await reserve(client, str(relay.peer_id))
    return None


def _fields(message: bytes) -> dict[int, Any]:
    fields: Any = UnknownFieldSet(Empty.FromString(message))
    return {field.field_number: field.data for field in fields}

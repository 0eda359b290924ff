"""The DHT, whose short-lived, signed records list a run's trainers and bootstraps, and the limits on its use."""

import asyncio
import math
import struct
import time
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Self

import msgpack
from hivemind.dht import DHTNode
from hivemind.dht.storage import DHTLocalStorage
from hivemind.dht.validation import DHTRecord, RecordValidatorBase
from hivemind.p2p import P2P, P2PHandlerError, PeerID
from hivemind.proto import dht_pb2

from pulse_swarm.condition import now
from pulse_swarm.errors import PeerError, UnavailableError
from pulse_swarm.net.hivemind_patches import LINK_ERRORS, dht_time, repair_timed_storage, set_dht_clock, wrap_handlers
from pulse_swarm.net.transport import Transport
from pulse_swarm.protocol.identity import Identity, is_signed_by
from pulse_swarm.protocol.messages import MAX_ADDRESSES, Role
from pulse_swarm.protocol.methods import PROTOCOL_VERSION
from pulse_swarm.protocol.rate_limits import RequestLimits
from pulse_swarm.safe_msgpack import unpack

REQUESTS_PER_SECOND = 20
MAX_REQUEST_BYTES = 1 << 20
MAX_KEYS_PER_FIND = 4
MAX_KEYS = 64
MAX_RECORDS_PER_KEY = 1024
MAX_RECORDS_PER_PEER = 4
RECORD_SECONDS = 60.0
MAX_RECORD_SECONDS = 3600.0
MAX_RECORD_BYTES = 256
REQUEST_SECONDS = 5.0
SEARCH_SECONDS = 60.0  # a peer can lead a search on for ever

_SIGNATURE_BYTES = 64

DhtHandler = Callable[[Any, Any], Awaitable[Any]]


class OwnerSigned(RecordValidatorBase):  # type: ignore[misc]
    """Signs and validates records. A subkey is a peer id, and only that peer can write it. A record must have one."""

    def __init__(self, identity: Identity) -> None:
        self._identity = identity

    def sign_value(self, record: DHTRecord) -> bytes:
        return bytes(record.value) + self._identity.sign(_signed_part(record, record.value))

    def strip_value(self, record: DHTRecord) -> bytes:
        return bytes(record.value[:-_SIGNATURE_BYTES])

    def validate(self, record: DHTRecord) -> bool:
        if len(record.value) > MAX_RECORD_BYTES or not record.expiration_time <= dht_time() + MAX_RECORD_SECONDS:
            return False
        try:
            owner, _ = unpack(record.subkey[:MAX_RECORD_BYTES]), unpack(self.strip_value(record))
        except ValueError:  # hivemind would choke on such a value in the middle of a search
            return False
        signed = _signed_part(record, self.strip_value(record))
        return isinstance(owner, str) and is_signed_by(owner, signed, record.value[-_SIGNATURE_BYTES:])


@dataclass(eq=False)
class DhtLimits:
    """Guards the DHT's handlers. Any member may read, but only trusted peers may write or enter the routing table."""

    limits: RequestLimits
    owner: Transport

    def guard(self, handler: DhtHandler) -> DhtHandler:
        async def guarded(request: Any, context: Any) -> Any:
            peer = str(context.remote_id)
            try:
                with self.limits.stream(peer, "DHT", REQUESTS_PER_SECOND, now(), is_stranger=False):
                    _check_size(request)
                    return self._screen(peer, request) or await handler(request, context)
            except PeerError as error:
                self.owner.reject(peer, str(error))
                raise

        return guarded

    def _screen(self, peer: str, request: Any) -> Any:
        """Keeps an untrusted peer out of the routing table, and returns an empty response if its request is denied.

        An error would make the peer avoid this node, although its admission may just not have arrived yet.
        """
        access = self.owner.access
        if access.trusts(peer):
            return None
        request.peer.Clear()
        if isinstance(request, dht_pb2.StoreRequest):
            return dht_pb2.StoreResponse(store_ok=[False] * len(request.keys))
        if isinstance(request, dht_pb2.FindRequest) and access.deny_reason(peer, "members"):
            return dht_pb2.FindResponse(results=[dht_pb2.FindResult(type=dht_pb2.NOT_FOUND) for _ in request.keys])
        return None


def _check_size(request: Any) -> None:
    is_find = isinstance(request, dht_pb2.FindRequest)
    if request.ByteSize() > MAX_REQUEST_BYTES or (is_find and len(request.keys) > MAX_KEYS_PER_FIND):
        raise PeerError("a DHT request above the limits")


class _QuotaStorage(DHTLocalStorage):  # type: ignore[misc]
    def __init__(self, reject: Callable[[str, str], None]) -> None:
        super().__init__()
        self._reject = reject

    def store_subkey(self, key: object, owner: str, value: bytes, expiration_time: float) -> bool:
        held = {name: records.value for name, records in self.items()}
        if owner not in held.get(key, ()):
            if sum(owner in records for records in held.values()) >= MAX_RECORDS_PER_PEER:
                self._reject(owner, f"more than {MAX_RECORDS_PER_PEER} DHT records")
                return False
            if len(held[key]) >= MAX_RECORDS_PER_KEY if key in held else len(held) >= MAX_KEYS:
                self._reject(owner, "a DHT record for which there is no room")
                return False
        return bool(super().store_subkey(key, owner, value, expiration_time))


class Dht:
    """This peer's DHT node."""

    def __init__(self, node: DHTNode, peer_id: str) -> None:
        self._node = node
        self._peer_id = peer_id

    @classmethod
    async def start(cls, p2p: P2P, identity: Identity, limits: DhtLimits, *, stores: bool) -> Self:
        repair_timed_storage()
        wrap_handlers(p2p, limits.guard)
        node = await DHTNode.create(
            p2p=p2p,
            client_mode=not stores,
            record_validator=OwnerSigned(identity),
            wait_timeout=REQUEST_SECONDS,
            backoff_rate=1,  # or a peer that was down for an hour would be avoided for another
            # Lists of peers change, and a cached copy would hide that.
            cache_locally=False,
            cache_nearest=0,
            cache_on_store=False,
            cache_refresh_before_expiry=0,
        )
        node.protocol.storage = node.protocol.cache = _QuotaStorage(limits.owner.reject)
        return cls(node, identity.peer_id)

    async def meet(self, peer: str) -> None:
        """Adds a connected peer to the routing table."""
        if responder := await self._node.protocol.call_ping(PeerID.from_base58(peer)):
            await self._node.protocol.update_routing_table(responder, PeerID.from_base58(peer))

    async def follow_clock(self, peer: str) -> float:
        """Dates records by a connected peer's clock from now on. Returns how many seconds that is ahead of ours."""
        stub = self._node.protocol.get_stub(PeerID.from_base58(peer))
        try:
            offset = float((await stub.rpc_ping(dht_pb2.PingRequest(), timeout=REQUEST_SECONDS)).dht_time) - time.time()
        except (*LINK_ERRORS, P2PHandlerError) as error:
            raise UnavailableError("no reply to a ping") from error
        if not math.isfinite(offset):
            raise UnavailableError("no time in the reply to a ping")
        set_dht_clock(offset)
        return offset

    async def advertise(self, run: str, role: Role, addresses: Sequence[str] = ()) -> None:
        fitting = list(addresses)
        while len(msgpack.packb(fitting)) + _SIGNATURE_BYTES > MAX_RECORD_BYTES:
            fitting.pop()
        await _bounded(self._node.store(_key(run, role), fitting, dht_time() + RECORD_SECONDS, subkey=self._peer_id))

    async def look_up(self, run: str, role: Role) -> dict[str, list[str]]:
        found = await _bounded(self._node.get(_key(run, role), latest=True))
        records = found.value if found and isinstance(found.value, dict) else {}
        return {peer: _addresses_in(record.value) for peer, record in records.items()}


async def _bounded(search: Awaitable[Any]) -> Any:
    with suppress(TimeoutError):
        async with asyncio.timeout(SEARCH_SECONDS):
            return await search
    return None


def _addresses_in(value: object) -> list[str]:
    return [item for item in value if isinstance(item, str)][:MAX_ADDRESSES] if isinstance(value, list) else []


def _key(run: str, role: Role) -> str:
    return f"pulse-swarm/{PROTOCOL_VERSION}/{run}/{role}"


def _signed_part(record: DHTRecord, value: bytes) -> bytes:
    fields = [record.key, record.subkey, value, struct.pack("<d", record.expiration_time)]
    return b"pulse-swarm record v1" + bytes(msgpack.packb(fields))

"""Limits for the DHT, which has none of its own."""

from collections.abc import Awaitable, Callable
from typing import Any

from hivemind.dht.storage import DHTLocalStorage
from hivemind.proto import dht_pb2

from pulse_swarm.changes import now
from pulse_swarm.errors import PeerError
from pulse_swarm.net.transport import Transport
from pulse_swarm.protocol.limits import Limits

REQUESTS_PER_SECOND = 20
MAX_REQUEST_BYTES = 1 << 20
MAX_KEYS_PER_FIND = 4
MAX_KEYS = 64
MAX_RECORDS_PER_KEY = 1024
MAX_RECORDS_PER_PEER = 4

DhtHandler = Callable[[Any, Any], Awaitable[Any]]


class Steward:
    """Any member may read. Only trusted peers may write, or have a place in the routing table."""

    def __init__(self, limits: Limits, owner: Transport) -> None:
        self._limits = limits
        self._owner = owner

    def storage(self) -> DHTLocalStorage:
        return _RationedStorage(self._owner.reject)

    def guarding(self, handler: DhtHandler) -> DhtHandler:
        async def guarded(request: Any, context: Any) -> Any:
            peer = str(context.remote_id)
            try:
                with self._limits.stream(peer, "DHT", REQUESTS_PER_SECOND, now(), is_stranger=False):
                    _check_size(request)
                    return self._refusal(peer, request) or await handler(request, context)
            except PeerError as error:
                self._owner.reject(peer, str(error))
                raise

        return guarded

    def _refusal(self, peer: str, request: Any) -> Any:
        """Is no error, which would make the peer shun this node: its admission may just not have got here yet."""
        door = self._owner.door
        if door.trusts(peer):
            return None
        request.peer.Clear()
        if isinstance(request, dht_pb2.StoreRequest):
            return dht_pb2.StoreResponse(store_ok=[False] * len(request.keys))
        if isinstance(request, dht_pb2.FindRequest) and door.objection(peer, "members"):
            return dht_pb2.FindResponse(results=[dht_pb2.FindResult(type=dht_pb2.NOT_FOUND) for _ in request.keys])
        return None


def _check_size(request: Any) -> None:
    is_find = isinstance(request, dht_pb2.FindRequest)
    if request.ByteSize() > MAX_REQUEST_BYTES or (is_find and len(request.keys) > MAX_KEYS_PER_FIND):
        raise PeerError("a DHT request above the limits")


class _RationedStorage(DHTLocalStorage):  # type: ignore[misc]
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

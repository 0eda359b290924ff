"""Patches to hivemind 1.1.12. They touch its private names, which is why its version is pinned."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, closing, suppress
from typing import Any

from hivemind.dht import node, protocol
from hivemind.p2p import P2P, P2PDaemonError
from hivemind.p2p.p2p_daemon_bindings.utils import ControlFailure, raise_if_failed, read_pbmsg_safe, write_pbmsg
from hivemind.proto import p2pd_pb2
from hivemind.utils import timed_storage
from hivemind.utils.timed_storage import TimedStorage

LINK_ERRORS = (OSError, EOFError, ControlFailure, P2PDaemonError)  # TimeoutError is an OSError

_library_store = TimedStorage.store


class _UnfinishedCalls(dict[Any, asyncio.Future[Any]]):
    """Hides finished calls. A reply that coincides with its timeout would kill the daemon's reader, and the DHT."""

    def __contains__(self, call: object) -> bool:
        return super().__contains__(call) and not self[call].done()


class _RunningHandlers(dict[Any, asyncio.Task[Any]]):
    """Forgets a handler's task when it ends. hivemind does not if it is cancelled."""

    def __setitem__(self, call: object, task: asyncio.Task[Any]) -> None:
        super().__setitem__(call, task)
        task.add_done_callback(lambda _: self.pop(call, None))


def repair_daemon_client(p2p: P2P) -> None:
    control = p2p._client.control
    control._pending_calls = _UnfinishedCalls(control._pending_calls)
    control._handler_tasks = _RunningHandlers(control._handler_tasks)
    for task in (control._read_task, control._write_task):
        task.add_done_callback(_excuse_broken_link)


def _excuse_broken_link(task: asyncio.Task[None]) -> None:
    """Retrieves the error from a daemon that died with requests unread, which asyncio would otherwise log."""
    with suppress(*LINK_ERRORS, asyncio.CancelledError):
        task.result()


def wrap_handlers(p2p: P2P, wrap: Callable[[Any], Any]) -> None:
    """Wraps the handlers of protobuf services that start from now on. They would answer anything from anybody."""
    add = p2p.add_protobuf_handler
    p2p.add_protobuf_handler = lambda name, handler, *given, **named: add(name, wrap(handler), *given, **named)


@asynccontextmanager
async def asking_daemon(
    p2p: P2P, kind: str, **fields: object
) -> AsyncIterator[tuple[Any, asyncio.StreamReader, asyncio.StreamWriter]]:
    """Yields the response to a control request, and its socket.

    hivemind's own calls leave the socket open when they fail, and cannot write a relayed address.
    """
    reader, writer = await p2p._client.control.daemon_connector.open_connection()
    with closing(writer):
        await write_pbmsg(writer, p2pd_pb2.Request(type=kind, **fields))
        response = p2pd_pb2.Response()
        await read_pbmsg_safe(reader, response)
        raise_if_failed(response)
        yield response, reader, writer


def set_dht_clock(offset_seconds: float) -> None:
    """Offsets the DHT's clock. Records expire by wall time, so with a wrong clock all would seem expired."""
    for module in (timed_storage, node, protocol):
        module.get_dht_time = lambda: time.time() + offset_seconds


def dht_time() -> float:
    return float(timed_storage.get_dht_time())


def repair_timed_storage() -> None:
    """Keeps a refused, older record out of the expiry heap, where it would take the newer one with it."""

    def store(self: TimedStorage, key: object, value: object, expiration_time: float) -> bool:
        if key in self.data and self.data[key].expiration_time >= expiration_time:
            return False
        return bool(_library_store(self, key, value, expiration_time))

    TimedStorage.store = store

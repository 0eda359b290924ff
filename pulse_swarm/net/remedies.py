"""Repairs to hivemind 1.1.12. They touch its private names, which is why its version is pinned."""

import asyncio
from typing import Any

from hivemind.p2p import P2P
from hivemind.utils.timed_storage import TimedStorage

_library_store = TimedStorage.store


class _UnfinishedCalls(dict[Any, asyncio.Future[Any]]):
    """A reply that meets its own timeout in one turn of the loop would kill the daemon's reader, and the DHT."""

    def __contains__(self, call: object) -> bool:
        return super().__contains__(call) and not self[call].done()


class _RunningHandlers(dict[Any, asyncio.Task[Any]]):
    """hivemind forgets a handler's task when it returns, but not when it is cancelled."""

    def __setitem__(self, call: object, task: asyncio.Task[Any]) -> None:
        super().__setitem__(call, task)
        task.add_done_callback(lambda _: self.pop(call, None))


def repair_daemon_client(p2p: P2P) -> None:
    control = p2p._client.control
    control._pending_calls = _UnfinishedCalls(control._pending_calls)
    control._handler_tasks = _RunningHandlers(control._handler_tasks)


def repair_timed_storage() -> None:
    """A refused, older record would still enter the expiry heap, and take the newer one with it when it expires."""

    def store(self: TimedStorage, key: object, value: object, expiration_time: float) -> bool:
        if key in self.data and self.data[key].expiration_time >= expiration_time:
            return False
        return bool(_library_store(self, key, value, expiration_time))

    TimedStorage.store = store

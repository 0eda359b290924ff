"""Noticing two processes that run under one identity, as from copies of a state folder."""

from pulse_swarm.protocol.messages import Status
from pulse_swarm.protocol.roster import MAX_PEERS
from pulse_swarm.protocol.wire import Signed
from pulse_swarm.recent import Recent


class Duplicates:
    """Tells a duplicate from a restart: after a restart, the earlier process is never heard again."""

    def __init__(self) -> None:
        self._last_start = Recent[str, int](MAX_PEERS)
        self._originals = Recent[str, Signed[Status]](MAX_PEERS)

    def note(self, status: Signed[Status]) -> None:
        """Remembers a status that is heard after one from a later process of the same peer."""
        peer, started, original = status.author, status.body.started, self._originals.get(status.author)
        if started < self._last_start.get(peer, 0) or (original and original.body.started == started):
            self._originals[peer] = status
        self._last_start[peer] = started

    def original_of(self, status: Signed[Status]) -> Signed[Status] | None:
        """Returns the status that shows the sender of this one to be a duplicate, if there is one."""
        original = self._originals.get(status.author)
        return original if original and proves_duplicate(status.body, original.body) else None


def proves_duplicate(own: Status, other: Status) -> bool:
    """Whether another status by the same key is of a process that started first, and ran on after this one began.

    So a peer cannot stop a node by replaying a status from before its restart.
    """
    return other.run == own.run and not other.leaving and other.started < own.started < other.serial

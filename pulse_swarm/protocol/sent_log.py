"""A trainer's log of what it sent: each contribution is in the chain once, or back in the error buffer."""

from typing import Annotated

from pulse_swarm.protocol.chain import Chain
from pulse_swarm.protocol.header import CommitHeader
from pulse_swarm.protocol.manifest import BlobRef
from pulse_swarm.protocol.messages import Contribution
from pulse_swarm.protocol.wire import Signable, Signed
from pulse_swarm.schema import Count, Frozen, stored_as

# A fork that undoes more of a trainer's contributions than this loses the older ones.
KEPT_CONTRIBUTIONS = 4


class SentContribution(Frozen):
    """A sent contribution, the trainer's local copy of each shard, and whether it has returned to the error buffer."""

    contribution: Signed[Contribution]
    local_copies: Annotated[tuple[BlobRef, ...], stored_as("receipts")]
    returned: bool = False


class SentLog(Signable):
    """A trainer's latest contributions. `recorded` counts its changes, which tells the later of two logs."""

    TAG = "Ledger"
    entries: tuple[SentContribution, ...] = ()
    recorded: Count = 0
    epoch: Count = 0

    def begin(self, epoch: int) -> "SentLog":
        """Returns an empty log for a new epoch: what a rollback has undone must not return to the error buffer."""
        return SentLog(recorded=self.recorded + 1, epoch=epoch)

    def record(self, contribution: Signed[Contribution], local_copies: tuple[BlobRef, ...]) -> "SentLog":
        """Returns the log with a contribution added. Work that is sent again can be the very same contribution."""
        others = (entry for entry in self.entries if entry.contribution != contribution)
        entries = (*others, SentContribution(contribution=contribution, local_copies=local_copies))
        return SentLog(entries=entries[-KEPT_CONTRIBUTIONS:], recorded=self.recorded + 1, epoch=self.epoch)

    def open_at(self, head: CommitHeader) -> Signed[Contribution] | None:
        """Returns the contribution that still waits for a commit after `head`, if there is one."""
        waiting = (entry.contribution for entry in self.entries if not entry.returned)
        return next((contribution for contribution in waiting if contribution.body.parent == head.id), None)

    def reconcile(
        self, chain: Chain, head: CommitHeader, *, withdraw: bool = False
    ) -> tuple["SentLog", list[SentContribution]]:
        """Returns the log as it stands at `head`, and the entries whose `returned` has changed.

        With `withdraw`, a contribution that is still open counts as left out.
        """
        still_open = None if withdraw else self.open_at(head)

        def is_left_out(sent: Signed[Contribution]) -> bool:
            return sent != still_open and not chain.includes(head, sent)

        entries = tuple(old.model_copy(update={"returned": is_left_out(old.contribution)}) for old in self.entries)
        moved = [new for old, new in zip(self.entries, entries, strict=True) if old.returned != new.returned]
        return SentLog(entries=entries, recorded=self.recorded, epoch=self.epoch), moved

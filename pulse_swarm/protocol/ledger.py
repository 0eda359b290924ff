"""A trainer's account of what it sent: each contribution is in the chain once, or back in the residual."""

from typing import Annotated

from pulse_swarm.protocol.chain import Chain
from pulse_swarm.protocol.link import Link
from pulse_swarm.protocol.messages import BlobRef, Contribution
from pulse_swarm.protocol.wire import Signed
from pulse_swarm.schema import Count, Frozen, stored_as

# A fork that undoes more of a trainer's contributions than this loses the older ones.
KEPT_CONTRIBUTIONS = 4


class Entry(Frozen):
    contribution: Signed[Contribution]
    receipts: Annotated[tuple[BlobRef, ...], stored_as("receipts")]
    """The trainer's own copy of each shard."""
    returned: bool = False
    """Whether it has been added back to the residual."""


class Ledger(Frozen):
    entries: tuple[Entry, ...] = ()
    recorded: Count = 0
    """Counts its changes, which tells the later of two ledgers."""
    epoch: Count = 0

    def begin(self, epoch: int) -> "Ledger":
        """What a rollback has undone must not come back through the residual."""
        return Ledger(recorded=self.recorded + 1, epoch=epoch)

    def record(self, contribution: Signed[Contribution], receipts: tuple[BlobRef, ...]) -> "Ledger":
        """Work that came back and goes out again from the same parent can be the very same contribution."""
        others = (entry for entry in self.entries if entry.contribution != contribution)
        entries = (*others, Entry(contribution=contribution, receipts=receipts))[-KEPT_CONTRIBUTIONS:]
        return Ledger(entries=entries, recorded=self.recorded + 1, epoch=self.epoch)

    def open_at(self, head: Link) -> Signed[Contribution] | None:
        """The contribution that still waits for a commit after `head`, if there is one."""
        waiting = (entry.contribution for entry in self.entries if not entry.returned)
        return next((contribution for contribution in waiting if contribution.body.parent == head.id), None)

    def reconcile(self, chain: Chain, head: Link, *, withdraw: bool = False) -> tuple["Ledger", list[Entry]]:
        """Returns the ledger as it stands at `head`, and the entries that changed sides on the way there.

        With `withdraw`, a contribution that is still open counts as left out.
        """
        still_open = None if withdraw else self.open_at(head)

        def is_left_out(sent: Signed[Contribution]) -> bool:
            return sent != still_open and not chain.includes(head, sent)

        entries = tuple(old.model_copy(update={"returned": is_left_out(old.contribution)}) for old in self.entries)
        moved = [new for old, new in zip(self.entries, entries, strict=True) if old.returned != new.returned]
        return Ledger(entries=entries, recorded=self.recorded, epoch=self.epoch), moved

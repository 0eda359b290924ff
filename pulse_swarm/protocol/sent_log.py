"""A trainer's account of what it sent: each contribution is in the chain once, or back in the residual."""

from typing import Annotated

from pulse_swarm.protocol.chain import Chain
from pulse_swarm.protocol.header import CommitHeader
from pulse_swarm.protocol.messages import BlobRef, Contribution
from pulse_swarm.protocol.wire import Signable, Signed
from pulse_swarm.schema import Count, Frozen, stored_as

# A fork that undoes more of a trainer's contributions than this loses the older ones.
KEPT_CONTRIBUTIONS = 4


class SentContribution(Frozen):
    contribution: Signed[Contribution]
    local_copies: Annotated[tuple[BlobRef, ...], stored_as("receipts")]
    """The trainer's own copy of each shard."""
    returned: bool = False
    """Whether it has been added back to the residual."""


class SentLog(Signable):
    TAG = "Ledger"
    entries: tuple[SentContribution, ...] = ()
    recorded: Count = 0
    """Counts its changes, which tells the later of two ledgers."""
    epoch: Count = 0

    def begin(self, epoch: int) -> "SentLog":
        """What a rollback has undone must not come back through the residual."""
        return SentLog(recorded=self.recorded + 1, epoch=epoch)

    def record(self, contribution: Signed[Contribution], local_copies: tuple[BlobRef, ...]) -> "SentLog":
        """Work that came back and goes out again from the same parent can be the very same contribution."""
        others = (entry for entry in self.entries if entry.contribution != contribution)
        entries = (*others, SentContribution(contribution=contribution, local_copies=local_copies))[
            -KEPT_CONTRIBUTIONS:
        ]
        return SentLog(entries=entries, recorded=self.recorded + 1, epoch=self.epoch)

    def open_at(self, head: CommitHeader) -> Signed[Contribution] | None:
        """The contribution that still waits for a commit after `head`, if there is one."""
        waiting = (entry.contribution for entry in self.entries if not entry.returned)
        return next((contribution for contribution in waiting if contribution.body.parent == head.id), None)

    def reconcile(
        self, chain: Chain, head: CommitHeader, *, withdraw: bool = False
    ) -> tuple["SentLog", list[SentContribution]]:
        """Returns the ledger as it stands at `head`, and the entries that changed sides on the way there.

        With `withdraw`, a contribution that is still open counts as left out.
        """
        still_open = None if withdraw else self.open_at(head)

        def is_left_out(sent: Signed[Contribution]) -> bool:
            return sent != still_open and not chain.includes(head, sent)

        entries = tuple(old.model_copy(update={"returned": is_left_out(old.contribution)}) for old in self.entries)
        moved = [new for old, new in zip(self.entries, entries, strict=True) if old.returned != new.returned]
        return SentLog(entries=entries, recorded=self.recorded, epoch=self.epoch), moved

"""Deciding when a bootstrap that has just started knows all the orders and final commits that its peers do."""

from pulse_swarm.changes import now
from pulse_swarm.swarm.member import Member

# For the history that peers report to arrive. Longer would let one that never serves it hold up its own ban.
MAX_FETCH_GRACES = 4


class CatchingUp:
    """Waits for the trainers of the latest final round, and for what they know.

    After a restart it gives them one grace. A folder from a backup may lack anything, so there the grace begins only
    when half of them are back.
    """

    def __init__(self, member: Member) -> None:
        self._member = member
        self._since = now()

    def advance(self) -> bool:
        """Looks at who is there now, and returns whether the wait is over."""
        member, chain = self._member, self._member.chain
        latest = chain.final if chain.finality else member.follower.target()
        expected = [peer for peer in latest.contributors if peer not in chain.orders.banned]
        absent = [peer for peer in expected if peer not in member.presence.live("trainer")]
        is_restored = member.folder.is_restored
        if is_restored and (2 * len(absent) > len(expected) or not member.presence.live("trainer", "bootstrap")):
            self._since = now()
            return False
        graces = (now() - self._since) / member.settings.swarm.grace_seconds
        if graces < 1 and (is_restored or absent):
            return False
        return graces >= MAX_FETCH_GRACES or self._knows_all()

    def _knows_all(self) -> bool:
        member = self._member
        return (
            member.obedience.is_up_to_date() and not member.history.unknown_heads() and not member.finality.lacks_any()
        )

"""Errors, sorted by whose fault they are. Anything else that is raised is a bug of ours."""


class UserError(Exception):
    """The user can fix this. The message names the cause and the fix, and is shown without a traceback."""


class BannedError(UserError):
    """The organiser has banned this node."""

    def __init__(self) -> None:
        super().__init__("The run's organiser has banned this node. Only they can lift that, with `pulse-swarm admit`.")


class DuplicateError(UserError):
    """Another process is in the run under this node's identity."""

    def __init__(self, name: str) -> None:
        super().__init__(
            f"Another process, {name!r}, is already in the run under this one's identity: their state folders are "
            "copies of each other. Stop that one first, or give this one a new, empty --state-dir."
        )


class SandboxError(UserError):
    """This machine cannot confine code, so none is run."""

    _START = "This needs a sandbox for code, and this machine has none, since "

    def __init__(self, reason: str) -> None:
        super().__init__(f"{self._START}{reason}. Built-in text rewards and --role rollout need no sandbox.")
        self.reason = reason

    @classmethod
    def reason_in(cls, text: str) -> str:
        """Returns the reason in such an error's printed form, or else the whole text."""
        return text.rpartition(cls._START)[2].partition(". Built-in")[0]


class CorruptStateError(Exception):
    """This node's own memory does not hold what it should. No peer is to blame, and the node has to resync."""


class NotFiniteError(Exception):
    """A model's log-probs are NaN. Either its weights in memory are corrupt, or the run has diverged."""


class PeerError(Exception):
    """A peer sent something invalid. It is refused and reported."""


class UnavailableError(Exception):
    """A peer is absent, or cannot help right now. Try again, or try another."""


class RefusedError(UnavailableError):
    """A peer answered that it cannot help."""


class CutOffError(UnavailableError):
    """A connection broke in the middle of a request, as a relayed one does when it reaches the relay's limit."""


class WrongPeerError(UnavailableError):
    """Another peer answers at an address than the one that it names."""


class DamageError(UnavailableError):
    """Something that was stored is missing or altered. It has been dropped, so that it can be fetched again."""


class DiskLimitError(OSError):
    """The state folder has outgrown --max-disk. It is an `OSError` like a full disk, which every writer handles."""

    def __init__(self) -> None:
        super().__init__("This run has outgrown --max-disk. Nothing is lost: raise it, and run this again.")


class PatchError(ValueError):
    """A patch cannot be made from, or applied to, these weights."""

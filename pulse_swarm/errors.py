"""Errors, sorted by whose fault they are. Anything else that is raised is a bug of ours."""


class UserError(Exception):
    """The user can fix this. The message names the cause and the fix, and is shown without a traceback."""


class PeerError(Exception):
    """A peer sent something invalid. It is refused and reported."""


class UnavailableError(Exception):
    """A peer is absent, or cannot help right now. Try again, or try another."""


class PatchError(ValueError):
    """A patch cannot be made from, or applied to, these weights."""

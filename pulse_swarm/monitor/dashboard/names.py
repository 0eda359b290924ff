"""Peers' names, ordered and shortened so that a reader can tell them apart."""

import re
from collections import Counter
from collections.abc import Mapping

ID_LETTERS = 6


def name_order(name: str) -> str:
    """Puts trainer-2 before trainer-10."""
    return re.sub(r"[0-9]+", lambda digits: digits[0].zfill(8), name.casefold())


def distinct_names(names: Mapping[str, str]) -> dict[str, str]:
    """Adds the end of the peer id to each name that several peers have. Both mappings are by peer id."""
    counts = Counter(names.values())
    return {peer: name if counts[name] == 1 else f"{name} ({peer[-ID_LETTERS:]})" for peer, name in names.items()}


def short_names(names: Mapping[str, str], letters: int) -> dict[str, str]:
    """Cuts the middle out of long names. Those that then look alike end in the end of the peer id instead."""
    start = (letters - 1) // 2
    cut = {
        peer: name if len(name) <= letters else f"{name[:start]}…{name[start + 1 - letters :]}"
        for peer, name in names.items()
    }
    counts = Counter(cut.values())
    return {
        peer: name if counts[name] == 1 else f"{names[peer][: letters - ID_LETTERS - 1]}…{peer[-ID_LETTERS:]}"
        for peer, name in cut.items()
    }

"""Reads the letter that answers a multiple-choice question, from normalized text."""

import re

from pulse_swarm.rewards.notation import bare

_GOLD = re.compile(r"([A-J])|\(?([A-J])\)(?: [^-+*/=].*)?|\(?([a-j])\)")
_ALONE = re.compile(r"(?i:(?:option |choice )?[(\[]? ?([a-j]) ?[)\]]?)")
_LEADING = re.compile(
    r"(?i:option |choice )?(?:\(?([A-Ja-j])\)|([A-J])(?=[.:,] | - | \(| because| since| is (?:correct|right|the)))(.*)"
)
_TRAILING = re.compile(r"(?:(?:\bis|'s|\bbe|choose|pick|with|[Oo]ption|[Cc]hoice|:) |[是为选])\(?([A-J])\)?$")
_ANOTHER = re.compile(r"(?:^|[ (])([A-J])[).:](?!$)|\(([A-J])\)|(?:\b(?:or|and|maybe) |[,/] ?)\(?([A-J])\b(?! [a-z])")
_DENIAL = re.compile(r"\b(?:not|wrong|incorrect|false)\b|n't|不")


def gold_letter(answer: str) -> str | None:
    """Returns the letter of a gold answer such as `C`, `(C)` or `(C) 11`."""
    match = _GOLD.fullmatch(answer)
    return "".join(match.groups("")).upper() if match else None


def chosen_letter(answer: str) -> str | None:
    """Returns the letter that an answer is, begins with or ends on, unless it names another too."""
    text = bare(answer)
    if alone := _ALONE.fullmatch(text):
        return alone[1].upper()
    if leading := _LEADING.fullmatch(text):
        letter, rest = (leading[1] or leading[2]).upper(), leading[3]
        is_denied = re.match(r" is (?:not|wrong|incorrect|false)", rest)
    elif trailing := _TRAILING.search(text):
        letter, rest = trailing[1], text[: trailing.start()].rpartition(". ")[2]
        is_denied = _DENIAL.search(rest) or re.search(r"\bor\b", rest)
    else:
        return None
    others = {"".join(groups) for groups in _ANOTHER.findall(rest)} - {letter}
    return None if others or is_denied else letter

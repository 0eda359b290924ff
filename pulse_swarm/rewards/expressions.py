"""Finds whole expressions in normalized prose, so that the 4 of `\\pi/4`, `3 + 4` or "3 or 4" is never taken alone.

The text may be a stranger's, so every pattern here takes linear time.
"""

import re
from typing import NamedTuple

from pulse_swarm.rewards import units
from pulse_swarm.rewards.notation import WORD, bare

_OPEN, _CLOSE = "\x02", "\x03"  # stand for any pair of math delimiters
_DELIMITED = re.compile(
    r"\$\$([^$]++)\$\$|\$([^$\n]++)\$(?!\d)|\\\(((?:[^\\]|\\[^()])++)\\\)|\\\[((?:[^\\]|\\[^\[\]])++)\\\]"
)
_TAGS_AND_ARROWS = re.compile(r"</?[A-Za-z_]{2,30}>|</s>|<\|[^<>\n]{1,40}>|[-=]>|[\x02\x03]")
_VARIABLE = r"(?<![A-Za-z'])[A-Za-z\u0370-\u03ff](?![A-Za-z'])"
_INSIDE = rf"(?:[-+*/^_.,;:!=<>|%\d {{}}]|\\[A-Za-z]++|{_VARIABLE})"
_PIECE = "|".join(
    [
        rf"{_OPEN}[^{_CLOSE}]*+{_CLOSE}",
        r"\\[A-Za-z]++(?: (?=[\d\\({]))?",
        r"\{(?:[^{}]|\{(?:[^{}]|\{[^{}]*+\})*+\})*+\}",
        rf"\\\{{{_INSIDE}*+\\\}}|[(\[](?:{_INSIDE}|\({_INSIDE}*+\))++[)\]]|\|[-+\w]{{1,20}}\|",
        r"(?:(?<![A-Za-z.])\.)?\d++(?:[.,:']\d++)*+(?:\.(?=\\over))?",
        r"(?<=\d)[A-Za-z]++|(?<![A-Za-z])[A-Za-z]++[-_^]?(?=\d)",  # 2xy, H2O, COVID-19
        _VARIABLE,
        r"!(?<=[\d)]!)(?= ?[-+*/=])|[%°](?<=\d.)",
    ]
)
_TERM = rf"(?:{_PIECE})++"
_OPERATOR = r"[-+*/^_=<>]|!=|分之|\\(?:times|cdot|div|pm|mp|approx|[lgn]eq?|in|cup|cap)(?![A-Za-z])"
_JOINT = "|".join(
    [
        rf"(?: ?(?:{_OPERATOR})){{1,3}} ?",
        rf"(?<=[\d}}{_CLOSE}]) (?=[\d\\{_OPEN}])| and (?=\d/\d)|(?<=\d) ?: (?=\d++(?:\.?$|\. ))",
        r" (?:x|plus|times|mod|over|divided by|to the power of) (?=\d)",
    ]
)
_SIGN = r"(?<!\n)- |[-+^/<>]=?|[+^/<>]=? "  # a dash and a space after a line break are a bullet
_EXPRESSION = re.compile(
    rf"(?:{_SIGN})?{_TERM}(?:(?:{_JOINT}){_TERM})*+{units.SUFFIX}{{0,4}}+(?: ?[-+/^=]$)?", re.MULTILINE
)
_ALTERNATIVE = re.compile(
    r"(?: [a-z]+)?[,?]? ?\(?(?:(?:or|или|或者?|oder|ou) ?|(?:or )?(?:maybe|perhaps|possibly|is it),? )", re.IGNORECASE
)
_LIST = re.compile(r",? (?:and )?|,")
_CALCULATION = re.compile(r"[\d(][^=]*=")
_CHANGES_THE_VALUE = re.compile(
    r"(?:\bnot|n't|(?:more|less|greater|fewer) than|(?:root|half) of|twice)(?: be| equal(?: to)?)? $|不是 ?$|\{$|^ of $"
)


class Expression(NamedTuple):
    """An expression, or a list of them joined by commas, and the prose between it and the one before."""

    before: str
    text: str


def find(prose: str) -> list[Expression]:
    """Returns the expressions that could be an answer. One that the prose changes, as in "not 5", is empty."""
    prose = _DELIMITED.sub(_enclose, _TAGS_AND_ARROWS.sub(" ; ", prose))
    prose = re.sub(r"\$|(?<!\\)\\[()\[\]]", "", prose)
    found: list[tuple[str, list[str]]] = []
    end = 0
    for match in _EXPRESSION.finditer(prose):
        text = bare(match[0].replace(_OPEN, "").replace(_CLOSE, ""))
        if not re.search(r"[\d\\]", text) and (_OPEN not in match[0] or len(text) < 2):
            continue
        before, end = prose[end : match.start()], match.end()
        is_listed = _LIST.fullmatch(before) and not _CALCULATION.match(text)
        is_range = before == " to " and not (found and found[-1][0].lower().endswith("from "))
        if found and (is_listed or is_range or _ALTERNATIVE.fullmatch(before)):
            found[-1][1].append(text)
        else:
            found.append((before, [text]))
    return [
        Expression(before, "" if _CHANGES_THE_VALUE.search(before[-30:]) else ", ".join(texts))
        for before, texts in found
    ]


def last(prose: str) -> str:
    """Returns the last expression, or "" if there is none."""
    found = find(prose)
    return found[-1].text if found else ""


def _enclose(delimited: re.Match[str]) -> str:
    """Makes one piece of what math delimiters hold, unless they are dollar signs around prose."""
    inside = "".join(delimited.groups(""))
    return delimited[0] if WORD.search(inside) else f"{_OPEN}{inside}{_CLOSE}"

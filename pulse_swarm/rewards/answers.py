"""Finding the final answer in a text. The text may be a stranger's, so nothing here takes more than linear time."""

import re
from decimal import Decimal
from fractions import Fraction

MAX_ANSWER_CHARACTERS = 500

# A minus sign counts only where it cannot be a subtraction, and a comma only between groups of three digits.
_SIGN, _DECIMAL = r"(?:(?<![\w)])-)?", r"\d+(?:,\d{3}(?!\d))*(?:\.\d+)?"
_PLAIN = re.compile(_SIGN + _DECIMAL, re.ASCII)
_NUMBER = re.compile(rf"{_SIGN}(?:{_DECIMAL}|(?<![\w.])\.\d+)(?:[eE][-+]?\d{{1,2}}\b)?(?:/{_DECIMAL})?", re.ASCII)
_WITH_UNIT = re.compile(
    rf"(?:[a-z] ?= ?)?({_NUMBER.pattern})(?: ?%| ?°| [a-z]{{2,}}[a-z ./]*)?", re.ASCII | re.IGNORECASE
)
_SPELLINGS = [
    (re.compile(r"\\(?:text|textbf|mathrm|mathbf|mbox) ?\{([^{}]*)\}"), r" \1"),
    (re.compile(r"\\[dt]frac"), r"\\frac"),
    (re.compile(r"\\frac ?\{(-?[\d.]+)\} ?\{([\d.]+)\}"), r" \1/\2"),
    (re.compile(r"\\frac ?(\d)(\d)"), r" \1/\2"),
    (re.compile(r"(?<!\S)- (?=[\d.]+/)"), "-"),
    (re.compile(r"\{,\}|(?<=\d)[\xa0\u202f](?=\d{3})"), ","),
    (re.compile(r"\\%"), "%"),
    (re.compile(r"\^\{?\\circ\}?"), "°"),
    (re.compile("\u2212"), "-"),
    (re.compile(r"\\?[$€£]|\\[!,;()\[\]]|\\left|\\right|\*\*"), ""),
]


def agree(completion: str, answer: str) -> bool:
    right = marked(answer) or answer
    wanted = _value(right)
    if wanted is None and right is answer and is_prose(answer):
        wanted = _last_value(answer)
    given = marked(completion)
    if wanted is None:
        return bool(_squeezed(right)) and _squeezed(given or completion) == _squeezed(right)
    if given is None:
        return _last_value(completion) == wanted
    return (_last_value(given) if _value(given) is None and is_prose(given) else _value(given)) == wanted


def is_numeric(answer: str) -> bool:
    return bool(marked(answer)) or _value(answer) is not None


def is_prose(text: str) -> bool:
    return re.search(r"(?<![\\\w])[A-Za-z]{2,20} [A-Za-z]{2,20} ", text) is not None


def marked(text: str) -> str | None:
    """What the last of the marks holds."""
    found = [(text.rfind(mark), mark) for mark in ("\\boxed{", "####", "<answer>") if mark in text]
    for start, mark in sorted(found, reverse=True):
        rest = text[start + len(mark) :][:MAX_ANSWER_CHARACTERS]
        if mark == "\\boxed{":
            inside = _up_to_closing_brace(rest)
        elif mark == "<answer>":
            inside = rest.partition("</answer>")[0] if "</answer>" in rest else ""
        else:  # in Markdown it also begins a heading, which has more below it
            inside, _, below = rest.strip().partition("\n")
            inside = "" if below and _value(inside) is None else inside
        if inside.strip():
            return inside.strip()
    return None


def last_decimal(text: str) -> Decimal | None:
    numbers = _PLAIN.findall(text)
    return Decimal(numbers[-1].replace(",", "")) if numbers else None


def _up_to_closing_brace(text: str) -> str:
    depth = 1
    for place, character in enumerate(text):
        depth += (character == "{") - (character == "}")
        if not depth:
            return text[:place]
    return ""


def _value(text: str) -> Fraction | None:
    """Of a text that is one number, perhaps with a unit."""
    number = _WITH_UNIT.fullmatch(_plain(text))
    return _fraction(number[1]) if number else None


def _last_value(text: str) -> Fraction | None:
    numbers = _NUMBER.findall(_plain(text))
    return _fraction(numbers[-1]) if numbers else None


def _fraction(number: str) -> Fraction | None:
    if len(number) > MAX_ANSWER_CHARACTERS:
        return None
    above, _, below = number.replace(",", "").partition("/")
    return Fraction(above) / divisor if (divisor := Fraction(below or 1)) else None


def _plain(text: str) -> str:
    for spelling, plainly in _SPELLINGS:
        text = spelling.sub(plainly, text)
    return " ".join(text.split()).removesuffix(".")


def _squeezed(text: str) -> str:
    return _plain(text).replace(" ", "").casefold()

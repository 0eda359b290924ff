"""Reads and compares plain numbers exactly. Most answers are such, and need no sympy."""

import re
from fractions import Fraction

MIN_ROUNDED_DIGITS = 6
MAX_ROUNDED_DIGITS = 40
FLOAT_DIGITS = 15

_INTEGER = r"(?:[1-9]\d{0,2}(?:(?:,\d{3})+|(?: \d{3})+)|[1-9]\d?(?:,\d\d)+,\d{3}|\d+)"
_DECIMAL = rf"(?:{_INTEGER}(?:\.\d+)?|\.\d+)"
_ARGUMENT = rf" ?(\d|\{{ ?-?{_DECIMAL} ?\}})"
_FRACTIONS = [re.compile(rf"({_DECIMAL}) ?/ ?(-?{_DECIMAL})"), re.compile(rf"\\frac{_ARGUMENT}{_ARGUMENT}")]
_MIXED = re.compile(r"(\d+)(?: and | ?(?=\\)| )(.+)")
_REPEATING = re.compile(r"(\d*)\.(\d*)\\overline\{(\d+)\}")
_SCIENTIFIC = re.compile(
    rf"({_DECIMAL})(?:[eE]([-+]?\d{{1,3}})| ?(?:\\times|\\cdot|[x*]) ?10\^(?:(-?\d{{1,3}})|\{{([-+]?\d{{1,3}})\}}))?"
)


def value(text: str) -> Fraction | None:
    """Returns the value of a text that is one decimal, fraction, mixed number or number in scientific notation."""
    if text[:1] + text[-1:] == "()" and "," not in text:
        text = text[1:-1].strip()
    sign = -1 if text.startswith("-") else 1
    text = re.sub(r"^(?:- ?|\+)", "", text)
    if scientific := _SCIENTIFIC.fullmatch(text):
        digits, *exponents = scientific.groups("")
        return sign * _decimal(digits) * Fraction(10) ** int("".join(exponents) or 0)
    if repeating := _REPEATING.fullmatch(text):
        whole, places, period = repeating.groups()
        shifted = int(whole + places or 0) + Fraction(int(period), 10 ** len(period) - 1)
        return sign * shifted / Fraction(10) ** len(places)
    if (mixed := _MIXED.fullmatch(text)) and (part := _fraction(mixed[2])) and 0 < part < 1:
        return sign * (int(mixed[1]) + part)
    fraction = _fraction(text)
    return None if fraction is None else sign * fraction


def same_value(given: Fraction, gold: Fraction) -> bool:
    """Returns whether two numbers are equal, or one is the other as a long decimal."""
    if given == gold or is_rounding(given, gold) or is_rounding(gold, given):
        return True
    is_float_noise = _significant_digits(gold) in (FLOAT_DIGITS + 1, FLOAT_DIGITS + 2)  # as in 0.30000000000000004
    return is_float_noise and abs(given - gold) * 10**FLOAT_DIGITS < abs(gold)


def is_rounding(decimal: Fraction, exact: Fraction) -> bool:
    """Returns whether `exact` has no finite decimal, and `decimal` is it rounded to enough significant digits."""
    digits, places = _significant_digits(decimal), _places(decimal)
    if not places or digits < MIN_ROUNDED_DIGITS or _places(exact) is not None:
        return False
    return bool(2 * abs(decimal - exact) * 10 ** (places - max(0, digits - FLOAT_DIGITS)) <= 1)


def _places(number: Fraction) -> int | None:
    """Returns how many decimal places write the number in full, or None if that takes too many."""
    return next((places for places in range(MAX_ROUNDED_DIGITS) if 10**places % number.denominator == 0), None)


def _significant_digits(number: Fraction) -> int:
    """Returns the digits of a decimal that has a fractional part, and 0 for any other number."""
    places = _places(number)
    return len(str(abs(number * 10**places))) if places and abs(number) < 10**MAX_ROUNDED_DIGITS else 0


def _fraction(text: str) -> Fraction | None:
    for pattern in _FRACTIONS:
        if (match := pattern.fullmatch(text)) and (below := _decimal(match[2])):
            return _decimal(match[1]) / below
    return None


def _decimal(text: str) -> Fraction:
    return Fraction(re.sub("[, {}]", "", text))

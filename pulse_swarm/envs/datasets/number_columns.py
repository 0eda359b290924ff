"""Deciding whether a CSV column holds numbers, and in which notation. No cell is rewritten on a guess."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field
from decimal import Decimal

from pulse_swarm.envs.datasets.table import Record

MAX_EXACT_DIGITS = 15

# A cell's form is the first of these that it matches.
_FORMS = {
    "whole": r"-?(?:0|[1-9]\d*)",
    "point_or_thousands": r"-?[1-9]\d{0,2}\.\d{3}",
    "comma_or_thousands": r"-?[1-9]\d{0,2},\d{3}",
    "point": r"-?(?:0|[1-9]\d*)\.\d+|-?\d(?:\.\d+)?[eE][-+]\d\d?",
    "comma": r"-?(?:0|[1-9]\d*),\d+",
    "grouped_by_points": r"-?[1-9]\d{0,2}(?:\.\d{3})+(?:,\d+)?",
    "grouped_by_spaces": r"-?[1-9]\d{0,2}(?:[\xa0\u202f]\d{3})+(?:,\d+)?",
    "accounting": r"\(\d[\d.,]*\)|\d[\d.,]*-",
}
_FORM = re.compile("|".join(f"(?P<{name}>{pattern})" for name, pattern in _FORMS.items()), re.ASCII)
_WITH_DECIMAL_COMMA = {"comma", "grouped_by_points", "grouped_by_spaces"}
_PADDING_ZERO = re.compile(r"\.\d+0$")


@dataclass
class NumberColumn:
    """The forms of the cells seen so far in one column."""

    has_semicolons: bool
    """Spreadsheets put semicolons between cells where the comma is the decimal mark."""
    first: dict[str, tuple[str, str]] = field(default_factory=dict)
    """By form, the place and the text of its first cell. Whatever is no number has the form `text`."""
    is_exact: bool = True
    """Whether a float can hold each cell's digits."""
    is_padded: bool = False
    """Whether a cell is like 1.10, which may be a version, a time or a price. pandas' 1.0 is just a number."""

    def see(self, record: Record, cell: str) -> None:
        if not (cell := cell.strip()):
            return
        found = _FORM.fullmatch(cell)
        if (form := (found and found.lastgroup) or "text") not in self.first:
            self.first[form] = record.place, cell[:40]
        if found and len(cell) > MAX_EXACT_DIGITS:
            self.is_exact &= sum(map(str.isdigit, cell.lstrip("-0.,"))) <= MAX_EXACT_DIGITS
        if form.startswith("point") and _PADDING_ZERO.search(cell):
            self.is_padded = True

    def ambiguity(self) -> str | None:
        """Returns a message that names a cell which can be read in two ways, if there is one."""
        forms = set(self.first)
        has_comma, has_point = bool(forms & _WITH_DECIMAL_COMMA), "point" in forms
        if "accounting" in forms and "text" not in forms and len(forms) > 1:
            place, cell = self.first["accounting"]
            return f"{place} has {cell}, which may be -{cell.strip('()-')}. Write a minus sign before the number."
        if not self.has_semicolons:
            return None
        is_unclear = {
            "point_or_thousands": has_point == ("grouped_by_points" in forms) or (has_point and has_comma),
            "comma_or_thousands": has_point or not has_comma or "text" in forms,
            **dict.fromkeys(sorted(_WITH_DECIMAL_COMMA), has_point or "text" in forms),
        }
        form = next((form for form in is_unclear if form in forms and is_unclear[form]), None)
        return form and _either(form, *self.first[form])

    def converter(self) -> Callable[[str], object] | None:
        """Returns what to apply to each cell, or None if the column stays as it was written."""
        forms = set(self.first)
        if self.ambiguity() or forms & {"text", "accounting"}:
            return None
        if self.has_semicolons and forms & _WITH_DECIMAL_COMMA:
            return (lambda cell: _number(_with_decimal_point(cell))) if self.is_exact else _with_decimal_point
        is_plain = self.is_exact and not self.is_padded and forms <= {"whole", "point", "point_or_thousands"}
        return _number if is_plain else str.strip


def _either(form: str, place: str, cell: str) -> str:
    if form == "point_or_thousands":
        readings = f"{cell.replace('.', '')} or the decimal {cell}0"
    elif form == "comma_or_thousands":
        readings = f"{cell.replace(',', '')} or {cell.replace(',', '.')}0"
    else:
        readings = f"{_with_decimal_point(cell)} or the list {cell.replace(',', ', ')}"
    return f"{place} has {cell}, which may be {readings}. Write it as one of those, or use commas between cells."


def _with_decimal_point(cell: str) -> str:
    return re.sub(r"[.\s]", "", cell).replace(",", ".")


def _number(cell: str) -> int | float | str:
    if not (cell := cell.strip()):
        return cell
    value = Decimal(cell)
    return int(value) if value == value.to_integral_value() else float(value)

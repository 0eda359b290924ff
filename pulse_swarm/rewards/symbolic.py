"""The worker that compares two LaTeX answers with Math-Verify.

Math-Verify is lenient, as suits a benchmark. A policy learns whatever is rewarded, so this process tightens it.
"""

import logging
import re
import sys
import warnings
from fractions import Fraction
from typing import Any

import sympy
from latex2sympy2_extended import NormalizationConfig, normalize_latex
from latex2sympy2_extended.latex2sympy2 import ConversionConfig, _Latex2Sympy
from math_verify import grader
from sympy.core.cache import clear_cache
from sympy.core.random import seed

from pulse_swarm.rewards.numbers import is_rounding
from pulse_swarm.rewards.worker import serve

EVALUATED_DIGITS = 60

# Its list of units has `t`, `c` and `ab`, which would make `2t` equal 2.
_NORMALIZATION = NormalizationConfig(units=False, malformed_operators=True, nits=True, boxed="none")
_LIBRARIES = ("sympy", "latex2sympy2_extended", "math_verify")
_WRITES_ITS_OWN_CODE = "sympy.polys.monomials"  # from nothing but the number of variables
_original_numeric_eq = grader.sympy_numeric_eq
_original_symbolic_eq = grader.sympy_symbolic_eq
_original_solve_and_compare = grader.sympy_solve_and_compare


def equivalent(given: str, gold: str) -> bool:
    """Returns whether Math-Verify finds the two equal. What it cannot read equals nothing."""
    clear_cache()
    seed(0)
    is_real = not grader.should_treat_as_complex(f"{given} {gold}")
    try:
        parser = _Parser(is_real=is_real, config=ConversionConfig(lowercase_symbols=False))
        parsed = [parser.parse(normalize_latex(text, _NORMALIZATION)) for text in (gold, given)]
        return bool(grader.verify(*parsed, allow_set_relation_comp=True, timeout_seconds=None, raise_on_error=True))
    except MemoryError:
        raise
    except Exception:  # the parser raises nothing more specific
        return False


class _Parser(_Latex2Sympy):  # type: ignore[misc]
    """Math-Verify's LaTeX parser, with exact numbers."""

    def parse_number(self, text: str) -> Any:
        """Reads a decimal as a fraction. The original hands the text to `eval`, and gives a float."""
        return sympy.Rational(Fraction(text.replace(",", "")))

    def convert_atom(self, atom: Any) -> Any:
        """Keeps a numeral's base. The original drops it."""
        if atom.number_subexpr() and atom.number_subexpr().subexpr():
            return sympy.Symbol(re.sub("[{}]", "", atom.getText()))
        return super().convert_atom(atom)

    def convert_postfix_list(self, factors: list[Any], i: int = 0) -> Any:
        """Multiplies by a leading integer. The original reads `2(3)` as a mixed number, and so as 5."""
        text = "".join(factor.getText() for factor in factors[i:])
        if i + 1 < len(factors) and not re.fullmatch(r"\d+\\frac\{\d+\}\{\d+\}", text):
            first = self.convert_postfix(factors[i])
            if isinstance(first, sympy.Integer):
                rest = self.convert_postfix_list(factors, i + 1)
                return first * rest if rest.is_Matrix else self.mul_flat(first, rest)
        return super().convert_postfix_list(factors, i)


def _numeric_eq(a: Any, b: Any, *precision: int) -> bool:
    """Compares numbers exactly, but for `is_rounding`. The original finds any two tiny numbers equal."""
    if a.is_Matrix and b.is_Matrix:
        return bool(_original_numeric_eq(a, b, *precision))  # which comes back here for each entry
    a, b = a.doit(), b.doit()
    if a == b:
        return True
    if not (a.is_number and b.is_number):
        return False  # Math-Verify goes on to simplify the difference
    for decimal, exact in ((a, b), (b, a)):
        value = exact if exact.is_Rational else exact.evalf(EVALUATED_DIGITS)
        if decimal.is_Rational and (value.is_Rational or value.is_Float):
            value = sympy.Rational(value)
            if is_rounding(Fraction(decimal.p, decimal.q), Fraction(value.p, value.q)):
                return True
    return a.equals(b) is True


def _symbolic_eq(a: Any, b: Any) -> bool:
    """Simplifies the difference once its parts are evaluated. The original stops at `\\sqrt{4}`."""
    return bool(_original_symbolic_eq(a.doit(), b.doit()))


def _solve_and_compare(gold: Any, given: Any, *precision: int) -> bool:
    """Compares two relations by their solutions. The original finds any two that have none equal."""
    if gold.free_symbols != given.free_symbols or not sympy.solve(gold, gold.free_symbols):
        return False
    return bool(_original_solve_and_compare(gold, given, *precision))


def _refuse_to_compile(event: str, _: tuple[Any, ...]) -> None:
    """An audit hook that stops sympy from running any text as code, as `sympify` and `lambdify` do."""
    caller = sys._getframe(1).f_globals.get("__name__", "") if event == "compile" else ""
    if caller.startswith(_LIBRARIES) and caller != _WRITES_ITS_OWN_CODE:
        raise PermissionError("an answer is never run as code")


def prepare() -> None:
    """Tightens Math-Verify for the rest of this process's life, and loads what it would load at the first answer."""
    logging.disable()
    warnings.simplefilter("ignore")
    grader.sympy_numeric_eq = _numeric_eq
    grader.sympy_symbolic_eq = _symbolic_eq
    grader.sympy_solve_and_compare = _solve_and_compare
    if not equivalent(r"\frac{(x+1)^2}{\sqrt{4}}", "0.5x^2+x+0.5"):
        raise RuntimeError("Math-Verify does not work as installed")
    sys.addaudithook(_refuse_to_compile)


if __name__ == "__main__":
    prepare()
    serve(equivalent)

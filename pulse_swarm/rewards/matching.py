"""Decides whether a reply gives the gold answer: as a choice letter, as text, as a number, or by Math-Verify."""

import re
from collections.abc import Callable
from fractions import Fraction

from pulse_swarm.rewards import answers, choices, expressions, numbers, units
from pulse_swarm.rewards.notation import WORD, bare
from pulse_swarm.rewards.worker import LimitedWorker

_equivalent = LimitedWorker("pulse_swarm.rewards.symbolic")

# Times, dates and ranges. As arithmetic, 4:30 would equal 2:15.
_NOT_ARITHMETIC = re.compile(r"\d\d?(?::[0-5]\d)+|\d+(?:-\d+)+|\d+/\d+/\d+")
_ASSIGNMENT = re.compile(r"(?:[A-Za-z]|[-+*/\d. ]+) ?= ?([^=]+)")
_BOX = re.compile(r"\\(?:boxed|fbox) ?(?:\{((?:[^{}]|\{[^{}]*+\})*+)\}|(?=\d))")
_OTHER_THAN_EQUALITY = re.compile(r"[<>;]|!=|\\(?:[lgn]eq?|not)(?![A-Za-z])|\b(?:or|and)\b|,(?!\d{3}).*=")
_OPERATOR = re.compile(r"(?<=[\d)}]) ?(?:[-+*x ]|\\times|\\cdot|\\div|(?=\()) ?(?=[-\d(.\\])")


def same_final_answer(reply: str, answer: str) -> bool:
    """Returns whether the final answers of a reply and a gold answer are equivalent."""
    reply, gold = answers.readable(reply), answers.gold_expression(answers.readable(answer))
    if gold and bare(reply) == gold:
        return True
    if letter := choices.gold_letter(gold):
        return _chosen_letter(reply) == letter
    if not re.search(r"[\d\\]", gold) or WORD.search(units.split(gold[: answers.MAX_ANSWER_CHARACTERS])[0]):
        given = answers.marked(reply)
        wordings = [reply, answers.stated(reply) or ""] if given is None else [given]
        if any(_same_text(bare(wording), gold) for wording in wordings):
            return True
    return _same(answers.given_expression(reply), gold, _same_symbolically)


def same_last_number(reply: str, answer: str) -> bool:
    """Returns whether a reply's last expression and a gold answer are the same number, or are spelled alike."""
    given = bare(_BOX.sub(r"\1", expressions.last(answers.readable(reply))))
    return _same(given, answers.gold_expression(answers.readable(answer)), _same_text)


def _same(given: str, gold: str, same_expression: Callable[[str, str], bool]) -> bool:
    """Compares units and plain numbers here, and anything else with `same_expression`."""
    if not given or not gold or max(len(given), len(gold)) > answers.MAX_ANSWER_CHARACTERS:
        return False
    if (assignment := _ASSIGNMENT.fullmatch(gold)) and not re.search(r"[A-Za-z].*=", given):
        gold = assignment[1]
    gold_body, gold_factor, gold_unit = units.split(gold)
    gold_value = numbers.value(gold_body)
    if "=" not in gold:
        given = _result(given, last=gold_value is not None and not re.search("/|frac", gold_body))
    if gold_unit and _same_text(given, gold):
        return True
    body, factor, unit = units.split(given)
    if units.conflict(unit, gold_unit):
        return False
    value = numbers.value(body)
    if value is None and gold_value is not None and re.fullmatch(r"-?\d+,\d+", body):  # a decimal comma
        value = numbers.value(body.replace(",", "."))
    if value is None or gold_value is None:
        if gold_value is not None and (_is_arithmetic(body) or not re.search(r"[\d\\]", body)):
            return False
        return factor == gold_factor and same_expression(body, gold_body)
    value, gold_value = value * factor, gold_value * gold_factor
    percents = ("%" in unit) - ("%" in gold_unit)  # with the sign on one side only, 25% is both 25 and 0.25
    return any(numbers.same_value(value, gold_value * Fraction(100) ** power) for power in {0, percents})


def _same_symbolically(given: str, gold: str) -> bool:
    if _same_text(given, gold):
        return True
    if based := re.fullmatch(r"(\d+)_\{?\d+\}?", gold):  # the question names the base, so a reply need not
        return re.sub("[{}]", "", given) in (based[1], re.sub("[{}]", "", gold))
    if gold.isalpha() and len(gold) > 1 and given.isalpha():  # as products, "no" would equal "on"
        return False
    if any(WORD.search(text) or _NOT_ARITHMETIC.fullmatch(text) for text in (given, gold)):
        return False
    if {given[:2] == "\\{", gold[:2] == "\\{"} == {True, False} and any(
        text.startswith(("(", "[")) for text in (given, gold)
    ):
        return False  # a set is no pair or interval
    if any(given.count(dropped) != gold.count(dropped) for dropped in ("'", "dots")):  # by Math-Verify's parser
        return False
    return _equivalent(_as_latex(given), _as_latex(gold))


def _same_text(given: str, gold: str) -> bool:
    """Returns whether two answers are spelled alike. Case counts in symbols, but not in words."""
    if WORD.search(gold) or (gold.isalpha() and len(gold) > 1):
        given, gold = given.casefold(), gold.casefold()
    given, gold = (re.sub(r"(?<![\d,]) | (?!\d)|(?<=,) (?!\d{3}\b)", "", text) for text in (given, gold))
    return bool(gold) and given == gold


def _chosen_letter(reply: str) -> str | None:
    mark = answers.marked(reply)
    if mark is not None:
        return choices.chosen_letter(answers.stated(mark) or mark)
    if len(reply) > answers.MAX_ANSWER_CHARACTERS:
        reply = reply[-answers.MAX_ANSWER_CHARACTERS :].partition("\n")[2] or "." + reply[-100:]
    if statement := answers.stated(reply):
        return choices.chosen_letter(statement)
    *lines, last_line = reply.split("\n")
    if len(bare(last_line)) <= len("(C)") and (letter := choices.chosen_letter(last_line)):
        return letter if set(map(choices.chosen_letter, lines)) <= {letter, None} else None
    return choices.chosen_letter(reply.replace("\n", ". "))


def _result(expression: str, last: bool) -> str:
    """Returns the right side of `4 + 5 = 9`. Of `1/3 \\approx 0.33`, the last side or the exact one."""
    side = expression.rpartition("=")[2]
    if _OTHER_THAN_EQUALITY.search(expression) or side.count("{") != side.count("}"):
        return expression
    exact, _, rounded = (part.strip() for part in side.partition("\\approx"))
    return rounded if rounded and (last or not re.search(r"[\d\\]", exact)) else exact


def _is_arithmetic(expression: str) -> bool:
    """Returns whether an expression is a sum or product of plain numbers, which only restates "What is 3+4?"."""
    operands = [operand.strip("() ") for operand in _OPERATOR.split(expression.replace(")/", ")*"))]
    return len(operands) > 1 and all(numbers.value(operand) is not None for operand in operands)


def _as_latex(expression: str) -> str:
    """Respells what Math-Verify's parser would misread: mixed numbers, and commas between digits."""
    if (value := numbers.value(expression)) is not None:
        return rf"\frac{{{value.numerator}}}{{{value.denominator}}}"
    expression = re.sub(r"(?<![\d.^/])(\d+) (\d+)/(\d+)", r"\1\\frac{\2}{\3}", expression)
    if ", " in expression or not re.search(r"[(\[]|\\\{", expression):
        expression = re.sub(r"(?<![\d,.])[1-9]\d{0,2}(?:,\d{3})+(?!,?\d)", lambda m: m[0].replace(",", ""), expression)
    return expression.replace(",", ", ")

"""Finds the final answer in a reply or a gold answer. It imports no sympy, and takes linear time."""

import re

from pulse_swarm.rewards import choices, expressions, units
from pulse_swarm.rewards.notation import WORD, bare, normalize

MAX_TEXT_CHARACTERS = 100_000  # of a longer text, only the end is read
MAX_ANSWER_CHARACTERS = 1_000
MAX_MARKS = 20

_MARK = re.compile(r"\\(?:boxed|fbox|framebox)(?![A-Za-z])|(?<!#)####(?!#)|<answer>")
_BETWEEN_BOXES = re.compile(r"(?:[\s$]|\\[()\[\]])*+(?:,? ?(?:or|and)|,)(?:[\s$]|\\[()\[\]])*+(?:[a-z] ?= ?)?")
_STATEMENT = re.compile(r"(?:\b(?:answer|option|choice)(?: is\b:?|:)|答案[是为]?:?|ответ:) ?", re.IGNORECASE)
_END_OF_STATEMENT = re.compile(r"(?<![A-Z])\. |\n|,? (?:because|since|which|as|after)\b")
_SECOND_THOUGHT = re.compile(
    r"(?:\b(?:wait|actually|no,|sorry|correction|mistake)|^\W*(?:but|or))(?!\w)", re.IGNORECASE
)
_DOUBT = re.compile(r"\b(?:or|not?|maybe|wait|wrong|incorrect)\b", re.IGNORECASE)
_LABEL = re.compile(r"[^\W\d]+: ")
_PROSE = re.compile(r"(?<![\\\w])[A-Za-z]{2,20}:? [a-z]{2,20}\b|[\u3040-\u9fff]{2}|[\u0400-\u04ff]{2} [\u0400-\u04ff]")
_MORE_THAN_AN_EXPRESSION = re.compile(
    r"\n|(?<![\\A-Za-z\d])[A-Za-z]{2}(?: [A-Za-z\d$]|')|[:.!?;] "
    r"|[^\x00-\x7f°\u0370-\u03ff]|<[/|\w]+>|^#|^\*|[!?,;:*]$|[-=]>"
)
_MATHEMATICAL = re.compile(r"\d|\\[A-Za-z]|\w ?[+^=<>] ?[-\w]|^[-(\[|]*[A-Za-z\u0370-\u03ff](?:\|?$| ?[-*/,(] ?[a-z])")


def readable(text: str) -> str:
    """Returns the normalized end of a text, which is what the functions below take."""
    return normalize(text[-MAX_TEXT_CHARACTERS:])


def is_math(answer: str) -> bool:
    """Returns whether a gold answer is a number, a marked answer, an expression or a choice letter."""
    if answer.isdecimal():
        return True
    if _MARK.search(answer) and has_mark(answer):
        return True
    if len(answer) > MAX_ANSWER_CHARACTERS:
        return False
    text = bare(normalize(answer))
    if choices.gold_letter(text) or re.fullmatch(r"\$?\\[A-Za-z]+\{.*\}\$?", answer):
        return True
    return not _has_words(text) and bool(_MATHEMATICAL.search(text)) and text[-1] not in "-+*/^=,"


def has_mark(text: str) -> bool:
    """Returns whether a text marks a final answer."""
    return bool(marked(readable(text)))


def marked(text: str) -> str | None:
    """Returns what the last mark holds: None if there is no mark, and "" if that box is cut off.

    Boxes with only "or", "and" or a comma between them are one list.
    """
    listed: list[str] = []
    following = 0
    for mark in reversed(list(_MARK.finditer(text))[-MAX_MARKS:]):
        rest = text[mark.end() : mark.end() + MAX_ANSWER_CHARACTERS]
        if mark[0].startswith("\\"):
            inside, length = _box(rest)
            if listed and not _BETWEEN_BOXES.fullmatch(text, mark.end() + length, following):
                break
            if inside is None:
                return ""
            if inside.strip() and inside.strip() not in listed:
                listed.insert(0, inside.strip())
            following = mark.start()
        elif listed:
            break
        elif inside := _tagged(rest) if mark[0] == "<answer>" else _after_hashes(rest):
            return inside
    return ", ".join(listed) or None


def stated(text: str) -> str | None:
    """Returns the rest of the sentence after the last "the answer is" or "Answer:", unless it is then retracted."""
    statements = list(_STATEMENT.finditer(text))
    if not statements:
        return None
    statement, *after = _END_OF_STATEMENT.split(text[statements[-1].end() :].lstrip(), maxsplit=1)
    return None if after and _SECOND_THOUGHT.search(after[0]) else statement


def given_expression(reply: str) -> str:
    """Returns a reply's final expression: the marked one, or else the stated one, or else the last."""
    _, is_final, ending = reply.rpartition("final answer")
    if is_final and not _MARK.search(ending) and (final := _stated_expression(f"answer{ending}")):
        return final  # it overrules the boxes before it
    if (mark := marked(reply)) is not None:
        return _marked_expression(mark)
    if not _MORE_THAN_AN_EXPRESSION.search(reply) and not WORD.search(reply):
        return bare(reply)
    return _stated_expression(reply) or expressions.last(reply) or bare(stated(reply) or reply)


def gold_expression(answer: str) -> str:
    """Returns a gold answer's final expression. Only a worked solution is searched: `Apollo 11` stays as it is."""
    text = bare(answer)
    is_worked = (_PROSE.search(answer) and _has_words(text)) or _LABEL.match(answer) or marked(answer)
    return given_expression(answer) if is_worked else text


def _has_words(text: str) -> bool:
    """Returns whether a text has words other than a unit."""
    return bool(WORD.search(units.split(text)[0] if len(text) <= MAX_ANSWER_CHARACTERS else text))


def _marked_expression(mark: str) -> str:
    """Returns the expression in a mark. If the mark is a sentence, that is its only one, or its last calculation."""
    if not _has_words(bare(mark)) and not _LABEL.match(mark):
        return bare(mark)
    found = expressions.find(mark)
    is_clear = len(found) == 1 or (found and "=" in found[-1].text)
    return found[-1].text if is_clear and not _DOUBT.search(mark) else bare(mark)


def _stated_expression(reply: str) -> str:
    """Returns the expression that begins a statement, unless it only begins the working, as in "Answer: 1. Add"."""
    statement = stated(reply) or ""
    found = expressions.find(statement)
    is_working = "=" in statement or (
        statement == "1" and re.search(r"1\. [A-Z].*\n+2\. ", reply[-MAX_ANSWER_CHARACTERS:])
    )
    return found[0].text if len(found) == 1 and not found[0].before.strip() and not is_working else ""


def _box(rest: str) -> tuple[str | None, int]:
    """Returns what the box at the start holds, or None if it is never closed, and where it ends."""
    if not rest.lstrip().startswith("{"):
        unbraced = re.match(r" ?(-?\d[^\s$]*)?", rest)
        assert unbraced
        return (unbraced[1] or "").rstrip(",."), unbraced.end()
    depth = 0
    for brace in re.finditer(r"\\.|[{}]", rest):
        depth += (brace[0] == "{") - (brace[0] == "}")
        if not depth:
            return rest[rest.index("{") + 1 : brace.start()], brace.end()
    return None, len(rest)


def _tagged(rest: str) -> str:
    inside, closed, _ = rest.partition("</answer>")
    return inside.strip() if closed else ""


def _after_hashes(rest: str) -> str:
    """Returns the line after `####`, unless it is a Markdown heading: words, with more text below."""
    line, _, below = rest.strip().partition("\n")
    is_heading = below and WORD.search(line) and not re.fullmatch(r"[-$\d.,/]+ [a-z]+\.?", line.strip())
    return "" if is_heading else line.strip()

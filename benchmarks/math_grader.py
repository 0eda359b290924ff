"""`math_answer` beside plain Math-Verify, on the cases in the tests. Usage: math_grader.py [GRADED.jsonl].

The rows of GRADED have a `completion`, an `answer` and `is_correct`.
"""

import json
import logging
import site
import sys
import time
from collections.abc import Callable
from pathlib import Path

site.addsitedir(str(Path(__file__).parents[1] / "tests" / "rewards"))

from math_verify import parse, verify
from test_math_answer import RIGHT, WRONG

from pulse_swarm.rewards import math_answer
from timing import print_table


def plain_math_verify(completion: str, answer: object) -> bool:
    """Compares with unmodified Math-Verify, with only thinking and `####` handled around it."""

    def boxed(text: str) -> str:
        line = text.rpartition("####")[2].strip().partition("\n")[0]
        return rf"\boxed{{{line}}}" if "####" in text else text

    reply, gold = completion.rpartition("</think>")[2], boxed(str(answer))
    gold = gold if "$" in gold or "boxed" in gold else f"${gold}$"
    return "<think>" not in reply and bool(verify(parse(gold), parse(boxed(reply))))


def table_row(grade: Callable[[str, object], bool], graded: list[dict[str, str]]) -> list[str]:
    cases = ([case for kind in kinds.values() for case in kind] for kinds in (RIGHT, WRONG))
    cells = [f"{sum(grade(*case) for case in some)} of {len(some)}" for some in cases]
    began = time.perf_counter()
    agreed = sum(grade(each["completion"], each["answer"]) == each["is_correct"] for each in graded)
    return [*cells, f"{agreed} of {len(graded)}", f"{1e3 * (time.perf_counter() - began) / max(1, len(graded)):.1f}"]


if __name__ == "__main__":
    logging.disable()
    rows = [json.loads(line) for path in sys.argv[1:] for line in Path(path).read_text().splitlines()]
    graders = {"`math_answer`": lambda text, gold: math_answer([text], [gold]) == [1], "Math-Verify": plain_math_verify}
    header = [
        "",
        "Right answers rewarded",
        "Wrong answers rewarded",
        "GSM8K labels agreed with",
        "ms for each of those",
    ]
    print_table(header, ([name, *table_row(grade, rows)] for name, grade in graders.items()))

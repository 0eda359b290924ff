"""Writes tasks.jsonl: small functions on lists of integers, each with asserts, in the layout of MBPP."""

import json
import random
from itertools import product
from pathlib import Path

FILTERS = {
    "even numbers": lambda n: n % 2 == 0,
    "odd numbers": lambda n: n % 2 == 1,
    "positive numbers": lambda n: n > 0,
    "negative numbers": lambda n: n < 0,
    "multiples of 3": lambda n: n % 3 == 0,
    "multiples of 5": lambda n: n % 5 == 0,
    "numbers above 4": lambda n: n > 4,
    "numbers below 7": lambda n: n < 7,
    "numbers that are not multiples of 4": lambda n: n % 4 != 0,
    "numbers from 2 to 8": lambda n: 2 <= n <= 8,
}
RESULTS = {
    "the sum of the {}": sum,
    "the count of the {}": len,
    "the largest of the {}": max,
    "the smallest of the {}": min,
    "the first of the {}": lambda kept: kept[0],
    "the last of the {}": lambda kept: kept[-1],
    "the sum of the squares of the {}": lambda kept: sum(n * n for n in kept),
    "the {}, sorted": sorted,
    "the {}, in reverse order": lambda kept: kept[::-1],
    "the {}, each doubled": lambda kept: [2 * n for n in kept],
}

chance, lines = random.Random(0), []
for (numbers, keeps), (result, compute) in product(FILTERS.items(), RESULTS.items()):
    tests = []
    while len(tests) < 4:
        given = chance.sample(range(-9, 16), 8)
        if len(kept := list(filter(keeps, given))) > 1:
            tests.append(f"assert f({given}) == {compute(kept)}")
    lines.append(json.dumps({"text": result.format(f"{numbers} in the list xs"), "test_list": tests}) + "\n")
Path(__file__).with_name("tasks.jsonl").write_text("".join(lines))

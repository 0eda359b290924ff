"""`python -m fuzzing COUNT [SEED]` gives each parser that many inputs, and prints how they fared."""

import sys

from fuzzing.parsers import all_parsers
from fuzzing.trial import fuzz

if __name__ == "__main__":
    count, seed = (*map(int, sys.argv[1:]), 0)[:2]
    print("| Parser | Inputs | Accepted | Slowest, ms | Most memory, kB |")
    for name, parser in all_parsers().items():
        result = fuzz(parser, count, seed)
        print(
            f"| {name} | {count} | {result.accepted} | {1000 * result.seconds:.0f} | {result.bytes // 1000} |",
            flush=True,
        )

"""`python -m fuzzing COUNT [SEED]` gives each parser that many inputs, and prints how they fared."""

import sys

from fuzzing.parsers import all_parsers
from fuzzing.trial import fuzz

if __name__ == "__main__":
    count, seed = (*map(int, sys.argv[1:]), 0)[:2]
    print("| Parser | Inputs | Accepted | Slowest, ms | Most memory, kB |")
    for name, parser in all_parsers().items():
        result = fuzz(parser, count, seed)
        cells = name, count, result.accepted, round(1000 * result.seconds), result.bytes // 1000
        print("|", " | ".join(map(str, cells)), "|", flush=True)

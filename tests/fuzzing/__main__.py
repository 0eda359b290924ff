"""`python -m fuzzing COUNT [SEED]` gives each parser that many inputs, on every core, and prints how they fared."""

import multiprocessing
import sys
from concurrent.futures import ProcessPoolExecutor

import torch

from fuzzing.parsers import all_parsers
from fuzzing.trial import fuzz


def row_of(name):
    result = fuzz(parsers[name], count, seed)
    return name, count, result.accepted, round(1000 * result.seconds), result.bytes // 1000


if __name__ == "__main__":
    torch.set_num_threads(1)
    parsers, (count, seed) = all_parsers(), (*map(int, sys.argv[1:]), 0)[:2]
    print("| Parser | Inputs | Accepted | Slowest, ms | Most memory, kB |", flush=True)
    with ProcessPoolExecutor(mp_context=multiprocessing.get_context("fork")) as pool:
        for cells in pool.map(row_of, parsers):
            print("|", " | ".join(map(str, cells)), "|", flush=True)

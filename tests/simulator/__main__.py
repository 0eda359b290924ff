"""`python -m simulator SEED` tells one seed's story. `python -m simulator FIRST COUNT` tries many, on every core."""

import gc
import multiprocessing
import sys
import time
from collections import Counter

from simulator.storm import weather


def tell(seed):
    try:
        story, failure = weather(seed).story, None
    except Exception as error:
        story, failure = error.world.story, error
    for when, who, what in story:
        print(f"{when:11.6f}  {who:12} {what}")
    if failure:
        raise failure


def attempt(seed):
    try:
        return seed, weather(seed).counts, None
    except Exception as error:
        return seed, Counter(), repr(error)


def survey(first, count):
    began, totals, failures = time.monotonic(), Counter(), 0
    gc.freeze()
    with multiprocessing.get_context("fork").Pool() as pool:
        for seed, counts, failure in pool.imap_unordered(attempt, range(first, first + count)):
            totals += counts
            if failure:
                failures += 1
                print(f"seed {seed}: {failure}", flush=True)
    print(f"{count - failures} of {count} seeds passed in {time.monotonic() - began:.0f} s. Events: {dict(totals)}")
    sys.exit(failures > 0)


if __name__ == "__main__":
    numbers = list(map(int, sys.argv[1:]))
    (tell if len(numbers) == 1 else survey)(*numbers)

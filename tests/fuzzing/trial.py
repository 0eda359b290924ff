"""Feeds one parser, and watches for errors of the wrong kind, hangs and large allocations."""

import faulthandler
import sys
import time
import tracemalloc
from contextlib import suppress
from dataclasses import dataclass
from random import Random

HANG_SECONDS = 120
MAX_BYTES = 4 << 20
WARM_UP_INPUTS = 100  # which compile kernels and fill caches


@dataclass
class Result:
    accepted: int = 0
    seconds: float = 0.0
    """Of the slowest input, in processor time."""
    bytes: int = 0
    """The most that Python, NumPy and Numba allocated for one input."""


def fuzz(parser, count, seed):
    random, result = Random(seed), Result()
    for _ in range(WARM_UP_INPUTS):
        with suppress(*parser.refusals):
            parser.read(parser.make(random))
    tracemalloc.start()  # once: CPython can crash if tracing starts or stops while a watchdog thread starts
    try:
        for number in range(count):
            if number % 100 == 0:  # a watchdog thread ends even a loop in compiled code
                faulthandler.dump_traceback_later(HANG_SECONDS, exit=True, file=sys.__stderr__)
            _try(parser, parser.make(random), result)
    finally:
        faulthandler.cancel_dump_traceback_later()
        tracemalloc.stop()
    return result


def _try(parser, data, result):
    try:
        is_accepted, seconds, size = _measure(parser, data)
        if seconds > result.seconds or size > result.bytes:  # again, in case the interpreter was only tidying up
            _, seconds, size = map(min, _measure(parser, data), (is_accepted, seconds, size))
        assert size < MAX_BYTES
    except Exception as error:
        error.add_note(f"the input: {data!r}"[:5000])
        raise
    result.accepted += is_accepted
    result.seconds, result.bytes = max(result.seconds, seconds), max(result.bytes, size)


def _measure(parser, data):
    tracemalloc.clear_traces()
    is_accepted, began = False, time.process_time()
    with suppress(*parser.refusals):
        parser.read(data)
        is_accepted = True
    return is_accepted, time.process_time() - began, tracemalloc.get_traced_memory()[1]

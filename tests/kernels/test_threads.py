"""The thread pool that runs the kernels."""

import threading

import numba
import numpy as np
import pytest
import torch

from pulse_kernels import openmp
from pulse_kernels.threads import parallel_stream


@pytest.fixture(autouse=True)
def three_threads(monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)


def test_results_come_in_order_and_few_are_in_flight():
    begun, taken = [], []

    def take(result):
        assert len(begun) <= len(taken) + 4 * 3 * 5
        taken.append(result)

    parallel_stream(lambda item: begun.append(item) or -item, range(1000), take, batch=5)
    assert taken == [-item for item in range(1000)]


def test_ctrl_c_while_a_thread_starts_leaves_no_work_running(monkeypatch):
    start, threads, begun = threading.Thread.start, [], []

    def interrupted(thread):
        start(thread)
        threads.append(thread)
        if len(threads) == 2:
            raise KeyboardInterrupt

    monkeypatch.setattr(threading.Thread, "start", interrupted)
    with pytest.raises(KeyboardInterrupt):
        parallel_stream(begun.append, range(100), print)
    for thread in threads:
        thread.join()
    assert begun == []


@numba.njit(nogil=True)
def count_visit(piece, visits):
    if piece >= len(visits):
        raise MemoryError
    visits[piece] += 1


visit_each = openmp.parallel_for(count_visit)


@numba.njit(nogil=True)
def visit(team, count, visits):
    visit_each(team, count, (visits,))


@pytest.mark.parametrize("elements", [1, openmp.MIN_SHARED_ELEMENTS])
def test_parallel_for_does_each_piece_once_and_passes_an_error_on(elements):
    visit(openmp.team(elements), 100_000, visits := np.zeros(100_000, np.int64))
    assert (visits == 1).all()
    with pytest.raises(RuntimeError, match="can't allocate memory"):
        visit(openmp.team(elements), 100_001, visits)

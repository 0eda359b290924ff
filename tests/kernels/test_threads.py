"""The thread pool that runs the kernels."""

import threading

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


@pytest.fixture(params=["OpenMP", "a thread pool"])
def parallel_for(request, monkeypatch):
    if request.param != "OpenMP":
        monkeypatch.setattr(openmp, "_run_on_each_thread", None)
    return openmp.parallel_for


def test_parallel_for_does_each_item_once_and_several_at_a_time(parallel_for):
    all_there, done = threading.Barrier(3, timeout=60), []
    parallel_for(lambda item: (all_there.wait(), done.append(item)), range(9))
    assert sorted(done) == list(range(9))


def test_parallel_for_passes_an_error_on(parallel_for):
    with pytest.raises(ZeroDivisionError):
        parallel_for(lambda item: 1 / item, [2, 1, 0])

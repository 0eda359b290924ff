"""Two processes under one identity are told from a restart, and from a replay."""

import pytest

from pulse_swarm.protocol.messages import Status
from pulse_swarm.protocol.peer_table import DuplicateDetector
from pulse_swarm.protocol.wire import sign
from support.runs import digest, identity


def status(started, serial, **fields):
    about = {"run": digest(), "role": "trainer", "name": "a", "device": "", "head": None, "activity": ""}
    return sign(identity("a"), Status(**about, started=started, serial=serial, **fields))


@pytest.mark.parametrize(
    ("heard", "is_duplicate"),
    [
        ([(0, 10), (20, 21), (0, 22), (20, 23)], True),
        ([(20, 21), (0, 22), (20, 23)], True),
        ([(0, 10), (20, 21), (20, 23)], False),  # a restart
        ([(0, 10), (20, 21), (0, 11), (20, 23)], False),  # its last status comes late
        ([(0, 90), (20, 21), (20, 23)], False),  # its clock was set back
        ([(0, 10), (20, 21), (0, 22)], False),  # the first process is never told to stop
    ],
)
def test_only_the_later_of_two_running_processes_is_a_duplicate(heard, is_duplicate):
    duplicates, statuses = DuplicateDetector(), [status(*times) for times in heard]
    for each in statuses:
        duplicates.note(each)
    assert (duplicates.original_of(statuses[-1]) is not None) == is_duplicate

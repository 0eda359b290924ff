"""Which way a node takes to a commit, and what it keeps for others to take."""

from math import inf

import pytest

from pulse_swarm.protocol.chain import Chain
from pulse_swarm.protocol.manifest import BlobRef
from pulse_swarm.protocol.messages import Snapshot
from pulse_swarm.protocol.retention import plan_retention
from pulse_swarm.protocol.route import plan_route, round_blobs, snapshot_blobs
from support.runs import blob, commit, digest, identity, manifest

RUN = manifest()
ROUND_BYTES = 4  # a patch and three sums


@pytest.fixture(scope="module")
def chain():
    chain = Chain(RUN)
    chain.headers = [chain.root]
    for _ in range(70):
        chain.headers.append(chain.add(commit(RUN, identity("alice"), chain.headers[-1])))
    return chain


def snapshot_of(header, size=10):
    return Snapshot(
        commit=header.id, weights=blob(header.id), state=BlobRef(hash=digest(header.id, "state"), size=size - 1)
    )


def start_of_route(chain, head, snapshot, role="trainer", held=(), gaps=()):
    route = plan_route(chain, head, chain.headers[70], [snapshot], role=role, is_held=held.__contains__, gaps=gaps)
    assert route is None or route.headers == chain.headers[route.start.round + 1 :]
    return route and route.start.round


def test_the_route_has_the_fewest_bytes_and_goes_around_what_nobody_serves(chain):
    headers = chain.headers
    small, large = snapshot_of(headers[66]), snapshot_of(headers[66], size=10_000)
    assert start_of_route(chain, headers[0], small) == 66
    assert start_of_route(chain, headers[0], small, gaps={small}) == 0
    assert start_of_route(chain, headers[0], large) == 0
    assert start_of_route(chain, headers[0], large, role="rollout") == 66
    assert start_of_route(chain, headers[0], large, held=snapshot_blobs("trainer", large)) == 66
    assert start_of_route(chain, headers[0], large, gaps={headers[3].id}) == 66
    assert start_of_route(chain, headers[0], large, gaps={headers[67].id}) is None
    assert start_of_route(chain, headers[62], small) == 62
    assert start_of_route(chain, headers[62], small, gaps={headers[63].id}) == 66


def test_after_a_fork_only_a_bootstrap_can_start_where_the_histories_part(chain):
    sibling = chain.add(commit(RUN, identity("bob"), chain.headers[68]))
    own = snapshot_of(chain.headers[60])
    assert [start_of_route(chain, sibling, own, role) for role in ("bootstrap", "trainer")] == [68, 60]
    assert start_of_route(chain, sibling, snapshot_of(sibling)) == 0


def retained(chain, room=inf, being_read=()):
    """The first round that is kept, and the rounds of the snapshots."""
    snapshots = [snapshot_of(chain.headers[number]) for number in (60, 40, 20)]
    blobs = [blob for header in chain.headers[1:] for blob in round_blobs("trainer", header)]
    sizes = {b.hash: b.size for b in (*blobs, *(b for s in snapshots for b in snapshot_blobs("trainer", s)))}
    read = {blob.hash for blob in being_read}
    kept = plan_retention(
        chain, chain.headers[70], snapshots, role="trainer", sizes=sizes, pinned=(), being_read=read, room=room
    )
    rounds = [
        header.round for header in chain.headers[1:] if {b.hash for b in round_blobs("trainer", header)} <= kept.blobs
    ]
    assert rounds == list(range(rounds[0], 71))
    assert kept.bytes <= room or rounds[0] == 61
    return rounds[0], [chain[snapshot.commit].round for snapshot in kept.snapshots]


def test_two_snapshots_are_kept_and_the_older_history_goes_first_when_room_is_short(chain):
    least = 10 + 10 * ROUND_BYTES
    assert retained(chain) == (41, [60, 40])
    assert retained(chain, room=least + 20 * ROUND_BYTES) == (41, [60])
    assert retained(chain, room=least + 5 * ROUND_BYTES) == (56, [60])
    assert retained(chain, room=0) == (61, [60])


def test_a_reader_holds_all_that_it_will_need_next(chain):
    old = snapshot_of(chain.headers[20])
    assert retained(chain, being_read=[old.weights]) == (21, [60, 40, 20])
    assert retained(chain, being_read=round_blobs("trainer", chain.headers[7])[-1:]) == (7, [60, 40])
    assert retained(chain, being_read=[old.weights], room=0) == (61, [60, 20])

"""Peers that accept no connection, and the bootstrap between them."""

import pytest

from pulse_swarm.net.relay import RelayLimit, reserve
from support.peers import eventually


async def test_peers_that_do_not_listen_reach_each_other_also_after_the_relay_restarts(start_peer):
    relay = await start_peer(role="bootstrap")
    alice, bob = [await start_peer(relay, listen=None) for _ in range(2)]
    await alice.gets_through(bob)
    assert (alice.network.addresses, alice.is_relayed_to(bob), alice.is_relayed_to(relay)) == ((), True, False)

    relay.daemon.kill()
    await eventually(lambda: relay.events_of("warning"))
    for peer in (alice, bob):
        await peer.gets_through(relay)
    await bob.gets_through(alice)


@pytest.mark.slow
async def test_every_start_of_a_relay_grants_the_limit_that_was_asked_for(start_peer):
    """About half of the daemon's starts do not."""
    for _ in range(5):
        relay = await start_peer(role="bootstrap")
        assert await reserve((await start_peer(relay, listen=None)).p2p, relay.id) == RelayLimit()


async def test_a_relayed_connection_gives_way_to_a_direct_one_and_then_outlives_the_relay(start_peer):
    relay = await start_peer(role="bootstrap")
    hidden, public = await start_peer(relay, listen=None), await start_peer(relay, role="rollout")
    await public.gets_through(hidden)
    assert public.is_relayed_to(hidden)

    hidden.network.locate(public.id, "rollout", public.network.addresses)  # as its heartbeat would
    await eventually(lambda: hidden.is_relayed_to(public) is False)
    relay.daemon.suspend()
    try:
        await public.gets_through(hidden)
    finally:
        relay.daemon.resume()

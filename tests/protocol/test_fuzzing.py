"""A short, seeded share of `make fuzz`, and a live swarm that gets spoilt messages which parse."""

from collections import defaultdict
from functools import partial
from random import Random

import pytest

from fuzzing.mutations import knowingly
from fuzzing.parsers import Parser, all_parsers, resign
from fuzzing.trial import fuzz
from pulse_swarm.errors import PeerError
from pulse_swarm.protocol.peer_table import proves_duplicate
from pulse_swarm.protocol.wire import decode, encode
from simulator.clock import PROCESS
from simulator.network import Port
from simulator.world import World

INPUTS = 300


def test_every_parser_refuses_or_reads_what_it_is_given():
    for name, parser in all_parsers().items():
        assert 0 < fuzz(parser, INPUTS, seed=0).accepted < INPUTS, f"{name} must read some inputs, and refuse some"


@pytest.mark.parametrize(("read", "error"), [(lambda _: {}[0], KeyError), (lambda _: bytes(10**7), AssertionError)])
def test_the_fuzzer_notices_a_crash_and_a_large_allocation(read, error):
    with pytest.raises(error):
        fuzz(Parser(lambda random: b"", read), 1, seed=0)


def test_the_fuzzer_outlasts_thousands_of_its_watchdog_threads():
    assert fuzz(Parser(lambda random: b"", len), 200_000, seed=0).accepted == 200_000


@pytest.mark.parametrize("seed", range(4))
def test_no_message_that_parses_crashes_a_node(seed, monkeypatch):
    babble(seed, monkeypatch)


@pytest.mark.slow
@pytest.mark.parametrize("first", range(4, 150, 30))
def test_no_message_that_parses_crashes_a_node_in_many_swarms(first, monkeypatch):
    for seed in range(first, min(first + 30, 150)):
        with monkeypatch.context() as patches:
            babble(seed, patches)


def babble(seed, monkeypatch):
    """One admitted peer of each role signs anything. When they have been banned, the rest must agree and advance."""
    with World(seed, open=False, exchange_timeout_seconds=20.0) as world:
        world.hands_out_invites = True
        world.start(world.bootstrap)
        honest = [world.bootstrap, *world.add("trainer", 2), *world.add("rollout")]
        babblers = [host for role in ("trainer", "rollout", "bootstrap") for host in world.add(role)]
        world.reach(2)
        keys, random, call, delivered = {host.peer_id: host.identity for host in babblers}, Random(seed), Port.call, []
        world.suspects |= {host.peer_id for host in world.hosts}  # a wrong blob hash makes its honest holder look bad
        world.observe_write = lambda *_: None  # the auditor cannot follow what such peers commit
        world.auditor.check_weights = world.auditor.check_books = lambda *_: None
        world.commit_of = defaultdict(str)

        def spoil(kind, message):
            for _ in range(5 * (random.random() < 0.3)):
                try:
                    delivered.append(decode(kind, knowingly(encode(message), random, partial(resign, keys=keys))))
                except PeerError:
                    continue
                return delivered[-1]
            return message

        async def babbling(self, peer, method, request):
            reply = await call(self, peer, method, spoil(method.request, request) if self._me in keys else request)
            return spoil(method.reply, reply) if peer in keys else reply

        def spares_babblers(own, other):  # their altered statuses are just what a second process would sign
            return PROCESS.get().peer_id not in keys and proves_duplicate(own, other)

        monkeypatch.setattr("pulse_swarm.swarm.membership.proves_duplicate", spares_babblers)
        monkeypatch.setattr(Port, "call", babbling)
        world.run_for(100)
        for host in babblers:
            world.order("ban", host)
        world.reach(max(world.rounds(honest)) + 5, honest)
        assert len(delivered) > 100

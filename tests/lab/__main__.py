"""A tiny swarm across two homes and two servers, through an outage and a change of address."""

import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

from lab.sites import Home, Server, seal
from lab.wires import Wires

BITS_PER_SECOND, DELAY_SECONDS = 20e6, 0.025
PUBLIC = "192.0.0.{}"  # libp2p takes the upper half of this reserved block for the internet
PROBE_BYTES = 5_000_000
OUTAGE_ROUNDS = 10
HELPERS = 3  # libp2p believes an outside address once four peers have seen it

_SOURCE = f"""import socket
with socket.create_server(("", 9)) as server:
    print(flush=True)
    server.accept()[0].sendall(bytes({PROBE_BYTES}))"""
_SINK = """import socket, sys, time
began = time.monotonic()
with socket.create_connection((sys.argv[1], 9), timeout=3) as link:
    connected, size = time.monotonic(), len(link.makefile("rb").read())
rate = 8e-6 * size / (time.monotonic() - connected)
print(f"{rate:.0f} Mbit/s with a round trip of {1000 * (connected - began):.0f} ms")"""


def probe(source, sink):
    """What a download from one site to another gets, or None if it cannot connect."""
    with subprocess.Popen([*source.inside, sys.executable, "-c", _SOURCE], stdout=subprocess.PIPE) as serving:
        serving.stdout.readline()
        command = [*sink.inside, sys.executable, "-c", _SINK, source.link.address]
        result = subprocess.run(command, capture_output=True, text=True, timeout=60)
        serving.kill()
    return result.stdout.strip() or None


@contextmanager
def stage(what):
    print(f"{what} ...", end=" ", flush=True)
    began = time.monotonic()
    yield
    print(f"{time.monotonic() - began:.0f} s")


def is_relayed(node, other):
    return [False, *(event["relayed"] for event in node.events("route") if event["peer_id"] == other.peer_id)][-1]


def main(folder):
    from pulse_swarm.model.tiny import write_tiny_model
    from support.processes import ENDLESS, Swarm, overlapped_share, wait_until

    wires = Wires(BITS_PER_SECOND, DELAY_SECONDS)
    hub, rented = Server("hub", wires, PUBLIC.format(129)), Server("rented", wires, PUBLIC.format(130))
    east, west = Home("east", wires, PUBLIC.format(131)), Home("west", wires, PUBLIC.format(132))
    mild = [Home(f"mild{n}", wires, PUBLIC.format(140 + n), keeps_ports=True) for n in range(2)]
    others = [Server(f"other{n}", wires, PUBLIC.format(150 + n)) for n in range(HELPERS)]
    wires.start()
    print(f"From a server to a home: {probe(hub, east)}. From a home to a home: {probe(west, east) or 'no way in'}.")

    write_tiny_model(folder / "model")
    with Swarm(folder, folder / "model") as swarm:
        swarm.write_run(rounds=ENDLESS)
        with stage("A trainer in each home and a rollout node on a server join, with no extra flag"):
            bootstrap = swarm.bootstrap("bootstrap", "--listen", "/ip4/0.0.0.0/tcp/31337", wrapper=hub.inside)
            assert bootstrap.address.startswith(f"/ip4/{hub.link.address}/tcp/31337/")
            sites = {"trainer-east": east, "trainer-west": west, "rollout-west": west, "rollout-rented": rented}
            nodes = [swarm.node(name, bootstrap.address, wrapper=site.inside) for name, site in sites.items()]
            trainers, rollouts = nodes[:2], nodes[2:]
            together = rollouts[0].commit_with(*trainers)
        with stage("They train for 12 rounds"):
            rollouts[0].reach(together["round"] + 12)
            for rollout in rollouts:
                trainers[0].expect("step", lambda step, rollout=rollout: step["sampler"] == rollout.peer_id)
        wait_until(
            lambda: [is_relayed(trainers[1], node) for node in (trainers[0], *rollouts)] == [True, False, False],
            "direct links",
        )
        print("The homes talk through the relay, and directly to the server and within a home.")

        with stage("One home is cut off, and both sides train on"):
            west.link.is_cut = True
            for trainer in trainers:
                trainer.reach(trainer.commit_with(trainer)["round"] + OUTAGE_ROUNDS)
        with stage("It comes back, and there is one history again"):
            west.link.is_cut = False
            for node in nodes:
                node.commit_with(*trainers)
        with stage("The other home gets a new address, and rejoins"):
            east.move_to(PUBLIC.format(133))
            trainers[1].reach(trainers[1].events("synced")[-1]["round"] + 2)  # past any round that was under way
            last = [node.commit_with(*trainers) for node in nodes][-1]

        for node in nodes:
            node.reach(last["round"])
        held = [node.expect("synced", lambda event: event["commit"] == last["commit"]) for node in nodes]
        assert len({event["weights_hash"] for event in held}) == 1
        assert not any(node.events("rejected") for node in (*nodes, bootstrap))
        shares = [overlapped_share(trainer) for trainer in trainers]
        assert all(shares)
        print("The trainers took {:.0%} and {:.0%} of their steps during an exchange.".format(*shares))
        scores = sorted((event for node in trainers for event in node.events("eval")), key=lambda event: event["round"])
        print(f"All four hold the same weights in round {last['round']}.", end=" ")
        print(f"The held-out score went from {scores[0]['score']:.2f} to {scores[-1]['score']:.2f}.")
        for node in nodes:
            node.interrupt()

        with stage(f"With {HELPERS + 1} bootstraps, two homes with milder routers punch through to each other"):
            listen = ("--listen", "/ip4/0.0.0.0/tcp/31337")
            helpers = [
                swarm.bootstrap(site.name, *listen, helping=bootstrap.address, wrapper=site.inside) for site in others
            ]
            entry_points = [flag for helper in helpers for flag in ("--bootstrap", helper.address)]
            one, other = (
                swarm.node(f"trainer-{site.name}", bootstrap.address, *entry_points, wrapper=site.inside)
                for site in mild
            )
            one.commit_with(one, other)
            wait_until(lambda: not is_relayed(one, other), "a hole")
            for relay in (bootstrap, *helpers):
                relay.kill()
            one.reach(one.commit_with(one, other)["round"] + 2)
            one.commit_with(one, other)


if __name__ == "__main__":
    seal()
    with tempfile.TemporaryDirectory(prefix="pulse-lab-") as scratch:
        try:
            main(Path(scratch))
        except AssertionError:
            for output in sorted(Path(scratch).glob("*.out")):
                print(f"\n{output.stem}:", *output.read_text().splitlines()[-15:], sep="\n  ")
            raise

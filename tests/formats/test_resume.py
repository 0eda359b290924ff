"""A run that release 0.1.0 left at Ctrl-C goes on under today's processes."""

import re
import socket

import pytest
from safetensors.torch import load_file

from pulse_swarm import weights_hash
from pulse_swarm.protocol.chain import Chain
from pulse_swarm.store.export import Wanted, export
from pulse_swarm.store.folder import StateFolder
from support.processes import hashes_in, run

LISTEN = "--listen", "/ip4/127.0.0.1/tcp/0"


@pytest.fixture
def reported(unpack, tmp_path):
    """Holds the ports that the folders remember, so that the peers move to free ones and dial nobody else."""
    reported, held = unpack("packed"), []
    for note in tmp_path.glob("*/port"):
        held.append(socket.socket())
        held[-1].setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)  # two of these tests may run at once
        held[-1].bind(("127.0.0.1", int(note.read_text())))
    yield reported
    for port in held:
        port.close()


@pytest.mark.parametrize(
    "names",
    [["trainer-a"], pytest.param(["trainer-a", "trainer-b", "rollout"], marks=pytest.mark.slow)],
    ids=["one trainer", "the whole swarm"],
)
def test_the_run_resumes(swarm, reported, names):
    folder = StateFolder(swarm.folder / "bootstrap")
    stored = folder.load_head(Chain(folder.run()))
    bootstrap = swarm.bootstrap("bootstrap", *LISTEN)
    # None has an invite. The first trainer's consent is stored, and the second always gave its own by the flag.
    flags = {"trainer-b": ("--trust-code", folder.run().body.code_hash)}
    nodes = [swarm.node(name, bootstrap.address, *LISTEN, *flags.get(name, ())) for name in names]
    trainers = nodes[:2]
    together = trainers[0].commit_with(*trainers)["round"]
    wanted = max(together, stored.round + 2)
    bootstrap.expect("final", lambda event: event["round"] >= wanted)
    for node in nodes:
        node.reach(wanted)
    for process in (*nodes, bootstrap):
        process.interrupt()
        assert process.peer_id == reported["peers"][process.folder.name]["peer_id"]
        assert [event for kind in ("damaged", "fork", "rejected", "applying") for event in process.events(kind)] == []
    assert bootstrap.invite == reported["invite"]  # which follows from the ban

    chain = Chain(folder.run())
    folder.load_head(chain)
    assert chain.leads_to(stored.id, chain.final)
    assert (len(chain.orders.log), chain.orders.banned) == (8, {reported["banned"]})
    assert trainers[0].events("synced")[0]["commit"] == stored.id  # by its checkpoint
    header = export(folder, swarm.folder / "export", Wanted(), lambda *_: None).header
    assert header.round >= wanted
    exported = weights_hash(load_file(swarm.folder / "export" / "model.safetensors"))
    assert exported in [hashes_in(trainer.folder).get(header.round) for trainer in trainers]


@pytest.mark.slow
def test_the_run_is_amended_before_its_first_start_under_this_release(swarm, reported):
    path = swarm.folder / "run.toml"
    path.write_text(re.sub("(?m)^learning_rate = .*", "learning_rate = 1e-4", path.read_text()))
    said = run("pulse-swarm", "amend", cwd=swarm.folder).stdout
    assert re.findall(r"(?m)^  (\S+):", said) == ["grpo.learning_rate"] and "goes out when it starts" in said
    bootstrap = swarm.bootstrap("bootstrap", *LISTEN)
    trainer = swarm.node("trainer-a", bootstrap.address, *LISTEN)
    first = trainer.expect("order", lambda event: event["action"] == "amend")["round"] + 1
    bootstrap.expect("final", lambda event: event["round"] > first)
    assert trainer.events("step")[-1]["learning_rate"] == 1e-4
    assert not bootstrap.events("warning") and not trainer.events("rejected")

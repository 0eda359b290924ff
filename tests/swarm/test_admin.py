"""The organiser's commands, on real processes."""

import json
import re
import urllib.error
import urllib.request

import pytest

from pulse_bootstrap.create_run import create_or_resume_run
from pulse_swarm.errors import RefusedError
from pulse_swarm.monitor.events import EventLog
from pulse_swarm.protocol import methods
from pulse_swarm.protocol.messages import Position
from pulse_swarm.store.folder import StateFolder
from support.hostile import puppet_among
from support.processes import ENDLESS, fetch, hashes_in, run, wait_until
from support.runs import identity


def test_a_run_from_the_first_approval_to_the_stop(swarm):
    swarm.write_run(open=False, rounds=ENDLESS, inner_steps=16)
    bootstrap = swarm.bootstrap()
    assert f"--role trainer --bootstrap {bootstrap.address} --invite {bootstrap.invite}\n" in bootstrap.output
    assert f"--role rollout --bootstrap {bootstrap.address}\n" in bootstrap.output
    stranger = swarm.node("trainer-1", bootstrap.address)
    friend = swarm.node("trainer-2", bootstrap.address, "--invite", bootstrap.invite)
    rollout = swarm.node("rollout-1", bootstrap.address)
    rollout.commit_with(friend)

    assert bootstrap.expect("applied")["peer_id"] == stranger.peer_id
    assert stranger.events("synced") == []
    assert bootstrap.state()["applicants"] == [{"peer_id": stranger.peer_id, "name": "trainer-1", "role": "trainer"}]
    (line,) = set(re.findall(r"pulse-swarm admit \w+$", stranger.output, re.MULTILINE))
    assert "Admitted" in run(*line.split(), cwd=swarm.folder).stdout
    rollout.commit_with(friend, stranger)

    assert bootstrap.state()["applicants"] == []

    rollout.interrupt()
    bootstrap.order("pause")
    friend.expect("waiting", lambda event: "resume" in event["reason"])
    assert bootstrap.state()["state"] == "paused"
    kept = friend.events("synced")[-1]["round"] - 2
    assert f"to round {kept}" in bootstrap.order("rollback", kept)
    assert friend.expect("fork", lambda event: event["round"] == kept)
    assert "--invite" in bootstrap.order("ban", stranger.peer_id)
    stranger.finish(status=1)
    assert "has banned this node" in stranger.output
    assert bootstrap.peer(stranger.peer_id)["banned"]

    rollout = swarm.node("rollout-1", bootstrap.address)
    rollout.expect("synced", lambda event: event["round"] == kept)
    bootstrap.order("resume")
    rollout.commit_with(friend)
    bootstrap.order("stop")
    for node in (friend, rollout):
        node.finish()
    last = friend.expect("finished")
    assert rollout.expect("finished")["weights_hash"] == last["weights_hash"] == bootstrap.state()["weights_hash"]
    assert friend.events("eval")[-1]["round"] == last["round"]
    assert [order["action"] for order in rollout.events("order")] == ["pause", "rollback", "ban", "resume", "stop"]
    refused = {event["peer_id"] for process in (bootstrap, friend, rollout) for event in process.events("rejected")}
    assert refused <= {stranger.peer_id}

    logged = b"".join(path.read_bytes() for path in swarm.folder.glob("*/events.jsonl"))
    assert not any(invite.encode() in logged for invite in re.findall(r"--invite (\w+)", bootstrap.output))
    shown = logged + bootstrap.output.encode() + json.dumps(bootstrap.state()).encode()
    for key in swarm.folder.glob("*/*.key"):
        secret = key.read_bytes()[4:36]
        assert key.stat().st_mode & 0o077 == 0
        assert secret.hex().encode() not in shown
        assert [path for path in swarm.folder.rglob("*") if path.is_file() and secret in path.read_bytes()] == [key]


@pytest.mark.slow
async def test_a_private_run_serves_outsiders_nothing(swarm):
    assert run("pulse-swarm", "init", swarm.folder, "--tiny", "--private", "--rounds", ENDLESS).returncode == 0
    bootstrap = swarm.bootstrap()
    outsider = swarm.node("rollout-1", bootstrap.address)
    trainer = swarm.node("trainer-1", bootstrap.address, "--invite", bootstrap.invite)
    assert f"--role rollout --bootstrap {bootstrap.address} --invite" in bootstrap.output
    head = trainer.reach(2)
    outsider.expect("applying")
    held = sorted(path.name for path in outsider.folder.rglob("*") if path.is_file())
    assert held == ["events.jsonl", "format", "identity.key", "lock", "port"]

    async with puppet_among(bootstrap, trainer) as puppet:
        puppet.run = StateFolder(bootstrap.folder).run()  # as if it had leaked
        model = puppet.run.body.model_files["model.safetensors"]
        position = Position(**{name: head[name] for name in Position.model_fields})
        requests = {
            methods.DESCRIBE: methods.Nothing(),
            methods.HEARTBEAT: methods.Heartbeat(status=puppet.status("rollout", head=position)),
            methods.ORDERS: methods.OrdersRequest(after=None),
            methods.PEER_LIST: methods.PeerListRequest(),
            methods.COMMITS: methods.CommitsRequest(newest=head["commit"], count=1),
            methods.BLOB_INDEX: methods.IndexRequest(**model.model_dump()),
            methods.BLOB_CHUNK: methods.ChunkRequest(blob=model, chunk=0),
            methods.JOIN_TREE: methods.TreeRequest(patch=model, addresses=()),
        }
        for process in (bootstrap, trainer):
            for method, request in requests.items():
                with pytest.raises(RefusedError, match="private"):
                    await puppet.network.call(process.peer_id, method, request)
            await puppet.directory.meet(process.peer_id)
        assert await puppet.directory.look_up(puppet.run.id, "trainer") == {}
    assert "The run is private" in run("pulse-swarm", "status", "--bootstrap", bootstrap.address).stderr

    url = bootstrap.expect("dashboard")["url"]
    for request, status in (({"headers": {"Host": "rebound.example"}}, 403), ({"method": "POST"}, 405)):
        with pytest.raises(urllib.error.HTTPError, match=str(status)):
            fetch(urllib.request.Request(f"{url}/api/v1/state", **request))

    bootstrap.order("admit", outsider.peer_id)
    weights = outsider.reach(3)
    assert wait_until(lambda: hashes_in(trainer.folder).get(weights["round"]), "the round") == weights["weights_hash"]


@pytest.mark.slow
def test_an_open_run_says_what_it_risks(tmp_path, tiny_model):
    assert "spoil its model" in run("pulse-swarm", "init", tmp_path, "--model", tiny_model, "--open").stdout


def test_mistaken_orders_are_explained_and_one_for_a_stopped_bootstrap_waits(swarm):
    peer = identity("friend").peer_id
    with StateFolder.claim(swarm.folder / "bootstrap") as folder, StateFolder.claim(swarm.folder / "node") as node:
        create_or_resume_run(swarm.write_run(open=False), folder, EventLog(None))
        node.pin(folder.run())
    (folder.path / "lock").write_text("")
    for arguments, cause in [
        (("admit", peer[:-3]), "is not a peer id"),
        (("ban", folder.key().peer_id), "own bootstrap"),
        (("rollback", 5), "no round 5 yet"),
        (("pause", "--state-dir", "node"), "does not hold the key"),
        (("stop", "--state-dir", "nowhere"), "is not a state folder"),
    ]:
        result = run("pulse-swarm", *arguments, cwd=swarm.folder)
        assert (result.returncode, cause in result.stderr) == (1, True), result.stderr
    assert (folder.outbox(), node.has_key("organiser")) == ([], False)
    assert "goes out when it starts" in run("pulse-swarm", "admit", peer, cwd=swarm.folder).stdout
    assert "already" in run("pulse-swarm", "admit", peer, cwd=swarm.folder).stdout
    assert [order.body.peer for order in folder.outbox()] == [peer]

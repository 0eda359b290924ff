"""A researcher's own data and reward code, from `init` to an export, and what a volunteer meets on the way."""

import asyncio
import json
import os
import pty
import re
import select
import signal
from contextlib import contextmanager, suppress

import pytest
from safetensors.torch import load_file

from pulse_swarm import weights_hash
from pulse_swarm.errors import RefusedError
from pulse_swarm.protocol.methods import BLOB_CHUNK, ChunkRequest
from pulse_swarm.store.folder import StateFolder
from support.hostile import puppet_among
from support.processes import command_line, events_in, hashes_in, run, wait_until

REWARDS = """
import os
from digits import following

print("imported")

def successor(completions, Last, **kwargs):
    return [float(completion[0]["content"] == following(last)) for completion, last in zip(completions, Last)]

async def fragile(completions, trainer_state, **kwargs):
    if 2 <= trainer_state.global_step < 4 and len(completions) > 256:
        print("crashed")
        os._exit(9)
    return [0.0] * len(completions)
"""
SETTINGS = {"rounds": 200, "held_out": 64, "eval_every": "1\ntarget_score = 0.5\nreward_files = ['../digits.py']"}


@pytest.fixture
def run_file(swarm):
    folder = swarm.folder
    rows = "".join(f"{a} {b};{c}\r\n" for a in range(10) for b in range(10) for c in range(10))
    (folder / "data.csv").write_bytes(f"My digits\r\n\r\nStart;Last\r\n{rows}".encode("utf-16"))
    (folder / "rewards.py").write_text(REWARDS)
    (folder / "digits.py").write_text("def following(digit):\n    return str((digit + 1) % 10)")
    flags = ["--data", "data.csv", "--prompt-template", "{start} {last}", "--reward", "rewards.py:successor"]
    created = run("pulse-swarm", "init", "run", "--tiny", *flags, "--reward", "rewards.py:fragile", cwd=folder)
    assert "Read 1,000 rows" in created.stdout, created.stderr
    assert "taken for a title" in created.stdout
    assert "like this (3 tokens):\n-----\n0 0 0\n-----\n" in created.stdout
    assert "will see the training prompts" in created.stdout
    path = folder / "run" / "run.toml"
    for name, value in SETTINGS.items():
        path.write_text(re.sub(f"(?m)^{name} = .*", f"{name} = {value}", path.read_text()))
    return path


@contextmanager
def on_a_terminal(*arguments, variables):
    """Yields a function that types something, and then waits until the screen has shown some text."""
    pid, terminal = pty.fork()
    if not pid:
        os.execve((line := command_line(*arguments))[0], line, os.environ | {"TERM": "xterm"} | variables)
    shown = bytearray()

    def has_shown(text):
        with suppress(OSError):
            while select.select([terminal], [], [], 0)[0]:
                shown.extend(os.read(terminal, 1 << 16))
        return text.encode() in shown

    def converse(typed, awaited):
        os.write(terminal, typed.encode())
        wait_until(lambda: has_shown(awaited), repr(awaited))
        return shown.decode(errors="replace")

    try:
        yield converse
    finally:
        os.kill(pid, signal.SIGKILL)
        os.waitpid(pid, 0)
        os.close(terminal)


async def ask_as_a_stranger(bootstrap):
    async with puppet_among(bootstrap) as stranger:
        for blob in stranger.run.body.code_files.values():
            with pytest.raises(RefusedError, match="not admitted"):
                await stranger.network.call(bootstrap.peer_id, BLOB_CHUNK, ChunkRequest(blob=blob, chunk=0))


@pytest.mark.filterwarnings("ignore:.*forkpty")
def test_from_a_spreadsheet_and_reward_code_to_the_best_model(swarm, run_file):
    folder = swarm.folder
    bootstrap = swarm.start("run/bootstrap", "pulse-bootstrap", "--run", run_file, "--dashboard", "127.0.0.1:0")
    address, code = bootstrap.address, bootstrap.expect("inviting")["code_hash"]
    variables = {"PULSE_BOOTSTRAP": address, "PULSE_THREADS": "1", "XDG_STATE_HOME": str(folder / "home")}
    usual = f"home/pulse-swarm/rollout-{address[-8:]}"
    (folder / usual).parent.mkdir(parents=True)
    with StateFolder.claim(folder / usual):  # as by another node
        rollout = swarm.start(
            f"{usual}-2", "pulse-node", "--role", "rollout", "--max-upload", "8Mbit", variables=variables
        )
        unattended = swarm.node("trainer-1", address, "--invite", bootstrap.invite, "--trust-code", "0" * 64)
        asyncio.run(ask_as_a_stranger(bootstrap))
        unattended.finish(status=1)
        assert f"add --trust-code {code}" in unattended.output
        briefing = rollout.expect("briefing")
    model = StateFolder(bootstrap.folder).run().body.model_files
    missing = sum(blob.size for name, blob in model.items() if name != "config.json")  # which the estimate has read
    assert (briefing["download_bytes"], briefing["fits"]) == (missing, True)
    assert "This node will download" in rollout.output

    trainer = unattended.folder
    flags = ["--role", "trainer", "--state-dir", trainer, "--max-disk", "50MB", "--gradient-checkpointing"]
    with on_a_terminal("pulse-node", *flags, variables=variables) as converse:
        assert f"{trainer}/code/digits.py" in converse("y\n", "Run it? [y/N]")
        doctor = run("pulse-swarm", "doctor", "--json", env=os.environ | variables)
        assert not list(folder.rglob("rewards.log")), "not by the bootstrap, nor on a yes that came before the question"
        screen = converse("y\n", "the run is over")
    assert re.search(r"(?s)╭.*tiny: tiny-model.*held out.*╰", screen)
    findings = {finding["subject"]: finding["verdict"] for finding in json.loads(doctor.stdout)}
    assert {
        findings[subject] for subject in ("device", "network", "relay", "clock", "sandbox", "trainer", "rollout")
    } == {"ok"}

    rollout.finish()
    assert "reached the target score" in rollout.expect("finished")["reason"]
    assert rollout.expect("finished")["round"] == max(hashes_in(trainer)) < SETTINGS["rounds"]
    assert list(folder.rglob("rewards.log")) == [trainer / "rewards.log"]
    assert not any(b"following" in path.read_bytes() for path in rollout.folder.glob("blobs/*"))
    assert ("crashed" in (trainer / "rewards.log").read_text(), events_in(trainer, "unscored")) == (True, []), (
        "it was retried"
    )
    assert events_in(trainer, "step")[0]["rewards"].keys() == {"successor", "fragile"}

    best = max(events_in(trainer, "eval"), key=lambda event: event["score"])
    result = run("pulse-swarm", "export", "--best", "--out", folder / "best", env=os.environ | variables)
    assert f"Wrote round {best['round']}" in result.stdout, result.stderr
    assert weights_hash(load_file(folder / "best" / "model.safetensors")) == hashes_in(trainer)[best["round"]]


@pytest.mark.slow
def test_check_and_a_rehearsal(swarm, run_file):
    result = run("pulse-swarm", "check", run_file, "--json")
    report = json.loads(result.stdout)
    assert (report["prompts"], report["held_out"], report["can_learn"], report["warnings"]) == (1000, 64, True, [])
    assert 0 < report["rewards"]["successor"]["mean"] < 0.3

    out, flags = swarm.folder / "rehearsal", ["--rounds", 2, "--trainers", 1, "--rollouts", 0]
    result = run("pulse-swarm", "demo", "--run", run_file, *flags, "--out", out, env=os.environ | {"PULSE_ROLE": "x"})
    assert (result.returncode, result.stderr) == (0, "")
    assert "crashed" in (out / "trainer-1" / "rewards.log").read_text()
    assert list(hashes_in(out / "trainer-1")) == [0, 1, 2]
    assert not (run_file.parent / "bootstrap").exists()

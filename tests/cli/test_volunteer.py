"""What a volunteer's flags promise, and what a node tells them of their machine."""

import subprocess
import sys

import pytest

from pulse_node.cores import count_nodes
from pulse_node.parts import Loader
from pulse_node.preflight import preflight
from pulse_swarm.cli.console import showing
from pulse_swarm.cli.doctor import examine
from pulse_swarm.cli.options import claim_first_free, parse_rate
from pulse_swarm.cli.process import command_of
from pulse_swarm.config import machine
from pulse_swarm.config.machine import Machine
from pulse_swarm.config.resources import MemoryEstimate
from pulse_swarm.config.settings import Settings
from pulse_swarm.errors import UserError
from pulse_swarm.monitor.events import EventLog
from pulse_swarm.net.address import PeerAddress
from pulse_swarm.store.folder import StateFolder
from pulse_swarm.swarm.membership import Profile
from support.runs import identity, manifest
from support.shapes import SHAPES

GB = 10**9
TRAINER = MemoryEstimate("trainer", SHAPES["0.5B"], Settings())


@pytest.mark.parametrize(
    ("free", "phrases"),
    [
        (Machine(64 * GB, 100 * GB), None),
        (Machine(16 * GB, 100 * GB, gpu_memory=24 * GB), None),
        (Machine(8 * GB, 100 * GB), ["of memory, and 8.0 GB is free", "Use --role rollout"]),
        (Machine(64 * GB, 5 * GB), ["of disk, and 5.0 GB is free", "Use --role rollout"]),
        (Machine(16 * GB, 100 * GB, gpu_memory=3 * GB), ["of GPU memory", "Use --role rollout"]),
        (Machine(64 * GB, 100 * GB, gpu_memory=GB // 2), ["of GPU memory", "--device cpu"]),
        (Machine(2 * GB, 100 * GB), ["of memory", "Even --role rollout does not fit"]),
    ],
)
def test_whether_a_trainer_fits(free, phrases):
    assert (free.shortage(TRAINER) is None) == (phrases is None)
    assert all(phrase in f"{free.shortage(TRAINER)} {free.advice(TRAINER)}" for phrase in phrases or ())


def test_a_node_that_does_not_fit_stops_before_it_downloads(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(machine, "available_memory", lambda: 8 * GB)
    run, events = manifest().body.model_copy(update={"parameters": 500_000_000}), EventLog(None)
    with StateFolder.claim(tmp_path) as folder, showing(events):
        with pytest.raises(UserError, match=r"Use --role rollout.*--skip-checks"):
            preflight(
                run,
                TRAINER.shape,
                Profile(identity("a"), "trainer", "a", "cpu"),
                Loader(),
                folder,
                events,
                is_strict=True,
            )
        preflight(
            run, TRAINER.shape, Profile(identity("a"), "trainer", "a", "cpu"), Loader(), folder, events, is_strict=False
        )
        with pytest.raises(UserError, match="--max-disk is too low"):
            preflight(
                run,
                TRAINER.shape,
                Profile(identity("a"), "rollout", "a", "cpu", max_disk=GB // 2),
                Loader(),
                folder,
                events,
                is_strict=False,
            )
    printed = capsys.readouterr().out
    assert "'pulse' trains test (500M parameters) for 100 rounds" in printed
    assert "warning: A trainer of this run needs" in printed


def test_nothing_is_stored_beyond_max_disk(tmp_path):
    with StateFolder.claim(tmp_path) as folder:
        folder.limit_disk(10_000, 2_000)
        kept = folder.blobs.put(bytes(3_000))
        (tmp_path / "wandb" / "run").mkdir(parents=True)
        (tmp_path / "wandb" / "run" / "log").write_bytes(bytes(2_000))
        for write in (
            lambda: folder.blobs.put(bytes(1_500)),
            lambda: folder.blobs.put_written(lambda f: f.write(bytes(1_500))),
        ):
            with pytest.raises(OSError, match="--max-disk"):
                write()
        assert [path.name for path in (tmp_path / "blobs").iterdir()] == [kept.hash]
        assert folder.blobs.put(bytes(900)) in folder.blobs


def test_two_nodes_get_a_folder_each_and_keep_their_identities(tmp_path):
    seen = []
    for _ in range(2):
        with claim_first_free(tmp_path / "rollout") as first, claim_first_free(tmp_path / "rollout") as second:
            seen.append([(folder.path.name, folder.key().peer_id) for folder in (first, second)])
    assert seen[0] == seen[1]
    assert len(set(dict(seen[0]).values())) == 2


def test_other_nodes_on_the_machine_are_counted(tmp_path):
    (tmp_path / "pulse-node").write_text("print(flush=True); input()")
    with subprocess.Popen(
        [sys.executable, tmp_path / "pulse-node"], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as other:
        other.stdout.readline()
        assert count_nodes() >= 2
        other.communicate(b"\n")


def test_rates():
    rates = [parse_rate(text, "--max-upload") for text in ("8Mbit", "8 Mbps", "8Mb/s", "1MB", "1m", "1 MB/s", "1000kB")]
    assert rates == [1_000_000] * 7
    for text, problem in (("fast", "not a rate"), ("10", "too slow")):
        with pytest.raises(UserError, match=problem):
            parse_rate(text, "--max-upload")


@pytest.mark.parametrize("module", ["pulse_swarm.cli.commands", "pulse_node.cli", "pulse_bootstrap.cli"])
def test_every_flag_has_an_environment_variable(module):
    commands, variables = [command_of(module)], {}
    for command in commands:
        commands += getattr(command, "commands", {}).values()
        variables |= {p.opts[-1]: p.envvar for p in command.params if p.opts[-1].startswith("-") and not p.is_eager}
    assert variables["--state-dir"] == "PULSE_STATE_DIR"
    assert all(variable.startswith("PULSE_") for variable in variables.values())


async def test_doctor_names_each_problem(tmp_path, dead_address):
    (tmp_path / "file").touch()
    findings = await examine(PeerAddress.parse(dead_address), tmp_path / "file" / "state", "cuda:99")
    assert [finding.subject for finding in findings if finding.verdict == "problem"] == ["device", "disk", "network"]
    assert list(tmp_path.iterdir()) == [tmp_path / "file"]

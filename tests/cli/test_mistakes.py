"""What a user sees after a slip: a short message with the cause and the fix."""

import socket
import subprocess
import sys

import pytest

from pulse_swarm import __version__
from pulse_swarm.cli.console import showing
from pulse_swarm.cli.options import parse_size
from pulse_swarm.cli.process import printable
from pulse_swarm.monitor.events import EventLog
from pulse_swarm.net.address import endpoints_in
from pulse_swarm.store.folder import StateFolder
from support.processes import run


def assert_refused(arguments, *phrases):
    result = run(*arguments)
    assert result.returncode == 1
    assert result.stderr.startswith("error: ")
    assert len(result.stderr.splitlines()) <= 3, result.stderr
    for phrase in phrases:
        assert phrase in result.stderr


@pytest.mark.parametrize(
    ("address", "problem"),
    [
        ("localhost:31337", "must start like"),
        ("/ip4/127.0.0.999/tcp/1/p2p/x", "must start like"),
        ("/ip4/127.0.0.1/tcp/99999/p2p/x", "must start like"),
        ("/ip4/127.0.0.1/tcp/1", "must end in /p2p/"),
        ("/ip4/127.0.0.1/tcp/1/p2p/12D3KooWabc", "cut short"),
    ],
)
def test_a_malformed_address(address, problem):
    assert_refused(["pulse-node", "--role", "trainer", "--bootstrap", address], problem, "Copy the whole address")


@pytest.mark.parametrize(("flag", "form"), [("--listen", "/ip4/127.0.0.1/tcp/{}"), ("--dashboard", "127.0.0.1:{}")])
def test_a_busy_or_malformed_port(swarm, flag, form):
    command = ["pulse-bootstrap", "--run", swarm.write_run(), flag]
    with socket.create_server(("127.0.0.1", 0), reuse_port=True) as busy:
        port = busy.getsockname()[1]
        assert_refused([*command, form.format(port)], f"Port {port}", "already in use", flag)
    assert_refused([*command, form.format("http")], flag, "Write it like")


def test_a_disk_limit_that_is_no_size(dead_address):
    assert_refused(["pulse-node", "--role", "rollout", "--bootstrap", dead_address, "--max-disk", "lots"], "like 20GB")
    sizes = [parse_size(text, "--max-disk") for text in ("20GB", "1.5 g", "2MiB", "4096")]
    assert sizes == [20 * 10**9, 1_500_000_000, 2 << 20, 4096]


@pytest.mark.parametrize(
    ("listening", "printed", "warning"),
    [
        (["/ip4/127.0.0.1/tcp/1"], "127.0.0.1", "private to this machine"),
        (["/ip4/127.0.0.1/tcp/1", "/ip4/192.168.1.2/tcp/1"], "192.168.1.2", "--announce"),
        (["/ip4/100.64.0.9/tcp/1"], "100.64.0.9", "--announce"),
        (["/dns4/desk.local/tcp/1"], "desk.local", "--announce"),
        (["/ip4/10.0.0.2/tcp/1", "/p2p-circuit", "/dns4/example.org/tcp/1"], "example.org", None),
    ],
)
def test_the_join_line_has_the_widest_address_and_a_warning_if_that_is_private(listening, printed, warning, capsys):
    events, (best, *_) = EventLog(None), endpoints_in(listening)
    with showing(events):
        events.emit("inviting", address=str(best), local=best.is_loopback, public=best.is_public, access="approval")
    output = capsys.readouterr().out
    assert f"/{printed}/tcp/1\n" in output
    assert warning in output if warning else "Warning" not in output


def test_a_state_folder_in_use(tmp_path, dead_address):
    with StateFolder.claim(tmp_path):
        command = ["pulse-node", "--role", "rollout", "--bootstrap", dead_address, "--state-dir", tmp_path]
        assert_refused(command, "in use by process", "its own --state-dir")


def test_a_state_folder_that_is_somebody_elses(tmp_path, dead_address):
    (tmp_path / "model").mkdir()
    command = ["pulse-node", "--role", "rollout", "--bootstrap", dead_address, "--state-dir", tmp_path]
    assert_refused(command, "not a state folder", "'model'")
    assert [path.name for path in tmp_path.iterdir()] == ["model"]


@pytest.mark.parametrize("command", ["pulse-swarm", "pulse-node", "pulse-bootstrap"])
def test_the_version(command):
    result = run(command, "--version")
    assert (result.returncode, result.stdout) == (0, f"pulse-swarm {__version__}\n")


def test_frozen_objects_are_finalised_at_exit():
    """Triton's extension reports those of its own that are not."""
    script = """
import os
from pulse_swarm.cli.process import start_collecting_garbage
class Cycle:
    def __del__(self, write=os.write): write(1, b"finalised")
cycle = Cycle(); cycle.itself = cycle
start_collecting_garbage()
"""
    assert subprocess.run([sys.executable, "-c", script], capture_output=True).stdout == b"finalised"


@pytest.mark.slow
def test_an_unknown_model(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    created = run("pulse-swarm", "init", tmp_path, "--model", "nobody/no-such-model")
    assert ("What is 0+0?" in created.stdout, "cannot load the tokenizer" in created.stdout) == (True, True)
    assert_refused(["pulse-bootstrap", "--run", tmp_path / "run.toml"], "'nobody/no-such-model'", "Set `model`")


def test_a_misspelt_setting_or_a_missing_run_file(swarm):
    path = swarm.write_run()
    path.write_text(path.read_text().replace("temperature", "temprature"))
    assert_refused(["pulse-bootstrap", "--run", path], "'temprature'", "Did you mean 'temperature'")
    assert_refused(["pulse-bootstrap", "--run", path.with_name("absent.toml")], "absent.toml", "pulse-swarm init")


@pytest.mark.slow
def test_an_unknown_device(tmp_path, dead_address):
    command = ["pulse-node", "--role", "rollout", "--bootstrap", dead_address, "--state-dir", tmp_path]
    assert_refused([*command, "--device", "cuda:99"], "no device 'cuda:99'", "auto, cpu")


def test_asking_a_bootstrap_that_is_down(dead_address):
    assert_refused(["pulse-swarm", "status", "--bootstrap", dead_address], "does not answer", "is running")


def test_folders_that_would_be_overwritten_or_hold_nothing(tmp_path):
    (tmp_path / "precious").touch()
    assert_refused(["pulse-swarm", "demo", "--tiny", "--out", tmp_path], "already exists")
    assert_refused(["pulse-swarm", "export", "--state-dir", tmp_path, "--out", tmp_path], "already exists")
    assert_refused(["pulse-swarm", "export", "--state-dir", tmp_path, "--out", tmp_path / "new"], "not a state folder")
    assert [path.name for path in tmp_path.iterdir()] == ["precious"]


@pytest.mark.parametrize(("moment", "status"), [("working", 130), ("waiting", 0)])
def test_ctrl_c_while_starting_or_waiting(swarm, dead_address, moment, status):
    node = swarm.node("trainer-1", dead_address, forks=moment != "working")
    node.expect(moment)
    node.interrupt(status)


@pytest.mark.parametrize("package", ["pulse_swarm", "pulse_node", "pulse_bootstrap"])
def test_help_does_not_import_torch(package):
    result = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", package, "--help"], capture_output=True, text=True
    )
    assert "Usage:" in result.stdout
    assert "typer" in result.stderr
    assert "torch" not in result.stderr


def test_a_peers_text_cannot_steer_the_terminal():
    assert printable("caf\u00e9\x1b[2J\r\n\u202e") == "caf\u00e9\\x1b[2J\\r\\n\\u202e"

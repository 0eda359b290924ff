"""Real processes of the installed commands, watched through their event logs."""

import json
import os
import re
import signal
import subprocess
import sys
import time
import urllib.request
from contextlib import suppress
from pathlib import Path
from statistics import fmean

import psutil

from pulse_swarm.config import presets
from pulse_swarm.config.run_file import RunFile
from pulse_swarm.envs.datasets.rows import format_rows
from pulse_swarm.monitor.events import EventReader
from support.forked import MAIN_MODULES, Forked
from support.runs import settings_with

PATIENCE_SECONDS = 150
ENDLESS = 100_000


def command_line(command, *arguments):
    return [str(Path(sys.executable).with_name(command)), *map(str, arguments)]


def run(*arguments, timeout=PATIENCE_SECONDS, **options):
    return subprocess.run(command_line(*arguments), capture_output=True, text=True, timeout=timeout, **options)


def wait_until(condition, what, seconds=PATIENCE_SECONDS):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.05)
    return result


def events_in(folder, kind):
    return [event for event in EventReader(folder / "events.jsonl").new_events() if event["event"] == kind]


def hashes_in(folder):
    return {event["round"]: event["weights_hash"] for event in events_in(folder, "synced")}


def assert_agree(*nodes):
    """In the end: after a fork, a node's last word on a round counts."""
    histories = [hashes_in(node.folder) for node in nodes]
    common = set.intersection(*map(set, histories))
    assert len(common) > 2
    disputed = sorted(number for number in common if len({history[number] for history in histories}) > 1)
    assert not disputed, {
        node.folder.name: [e for e in events_in(node.folder, "synced") if e["round"] == disputed[0]]
        + events_in(node.folder, "fork")
        for node in nodes
    }


def overlapped_share(trainer):
    return fmean(step["overlapped"] for step in trainer.events("step"))


def fetch(url):
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url, timeout=10) as response:
        return response.read().decode()


def is_running(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


class Process:
    """In its own process group, as under a shell. Sees only the events of this start.

    It is the installed command, unless `forks` lets it be forked and nothing has to affect its start.
    """

    def __init__(self, folder, *arguments, wrapper=(), variables=None, forks=False):
        self.folder, self._is_torchrun = folder, arguments[0] == "torchrun"
        self._reader = EventReader(folder / "events.jsonl")
        list(self._reader.new_events())
        self._events = []
        self._output = folder.with_name(f"{folder.name}.out")
        if forks and arguments[0] in MAIN_MODULES and not (wrapper or variables):
            self._output.write_text("")
            self.popen = Forked(list(map(str, arguments)), self._output)
            return
        with self._output.open("w") as output:
            self.popen = subprocess.Popen(
                [*map(str, wrapper), *command_line(*arguments)],
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                process_group=0,
                env=os.environ | (variables or {}),
            )

    @property
    def output(self):
        return self._output.read_text()

    def events(self, kind):
        self._events += self._reader.new_events()
        return [event for event in self._events if event["event"] == kind]

    def expect(self, kind, condition=lambda event: True):
        def found():
            ended = self.popen.poll() is not None
            event = next(filter(condition, self.events(kind)), None)
            assert event or not ended, f"{self.folder.name} ended without the {kind} event:\n{self.output}"
            return event

        return wait_until(found, f"the {kind} event of {self.folder.name}")

    def reach(self, round_number):
        return self.expect("synced", lambda event: event["round"] >= round_number)

    def commit_with(self, *trainers):
        """Waits for a round from now on in which exactly these have a part."""
        since, wanted = time.time(), {trainer.peer_id for trainer in trainers}
        return self.expect("synced", lambda event: event["time"] > since and set(event["contributors"]) == wanted)

    @property
    def daemon(self):
        (child,) = (child for child in psutil.Process(self.popen.pid).children() if child.name() == "p2pd")
        return child

    @property
    def peer_id(self):
        return self.expect("listening")["peer_id"]

    @property
    def address(self):
        return self.expect("inviting")["address"]

    @property
    def invite(self):
        """The latest that a bootstrap has printed."""
        return wait_until(lambda: re.findall(r"--invite (\w+)", self.output), "an invite")[-1]

    def order(self, *arguments):
        """Runs one of the organiser's commands on this bootstrap's folder, and returns what it prints."""
        result = run("pulse-swarm", *arguments, "--state-dir", self.folder)
        assert (result.returncode, result.stderr) == (0, "")
        return result.stdout

    def state(self):
        return json.loads(fetch(self.expect("dashboard")["url"] + "/api/v1/state"))

    def peer(self, peer_id):
        """As its dashboard has it."""
        return next(peer for peer in self.state()["peers"] if peer["peer_id"] == peer_id)

    def signal(self, number):
        with suppress(ProcessLookupError):
            os.killpg(self.popen.pid, number)

    def finish(self, status=0):
        assert self.popen.wait(PATIENCE_SECONDS) == status, self.output
        assert "Traceback" not in self.output, self.output

    def interrupt(self, status=0):
        """Ctrl-C, which must end it cleanly along with everything that it started."""
        family = psutil.Process(self.popen.pid).children(recursive=True)
        self.signal(signal.SIGINT)
        self.finish(status)
        wait_until(lambda: not any(map(is_running, family)), "its children to end", seconds=5)

    def kill(self):
        if self.popen.poll() is None:
            for rank in (
                psutil.Process(self.popen.pid).children() if self._is_torchrun else ()
            ):  # in groups of their own
                with suppress(psutil.NoSuchProcess):
                    rank.kill()
            self.signal(signal.SIGKILL)
            self.popen.wait()


class Swarm:
    """Starts processes for one tiny run under a folder, and kills what is left at the end."""

    def __init__(self, folder, model, forks=False):
        self.folder, self._forks = folder, forks
        self._model = model
        self._processes = []

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for process in self._processes:
            process.kill()

    def write_run(self, **changes):
        preset = presets.successor()
        (self.folder / "prompts.jsonl").write_text(format_rows(preset.rows))
        settings = settings_with(preset.settings, **{"open": True, **changes}).model_dump()
        (self.folder / "run.toml").write_text(
            RunFile(**settings, model=str(self._model), data="prompts.jsonl").to_toml()
        )
        return self.folder / "run.toml"

    def start(self, name, *arguments, **options):
        self._processes.append(Process(self.folder / name, *arguments, **{"forks": self._forks} | options))
        return self._processes[-1]

    def bootstrap(self, name="bootstrap", *flags, helping=None, **options):
        source = ("--bootstrap", helping) if helping else ("--run", self.folder / "run.toml")
        place = ("--state-dir", self.folder / name, "--dashboard", "127.0.0.1:0")
        return self.start(name, "pulse-bootstrap", *source, *place, *flags, **options)

    def node(self, name, address, *flags, **options):
        """The name begins with the role."""
        role = ("--role", name.split("-")[0], "--name", name, "--threads", 1)
        place = ("--bootstrap", address, "--state-dir", self.folder / name)
        return self.start(name, "pulse-node", *role, *place, *flags, **options)

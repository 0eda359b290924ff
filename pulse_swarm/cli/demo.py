"""`pulse-swarm demo`: a bootstrap and its nodes as real processes on this machine."""

import asyncio
import os
import shlex
import sys
import time
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from operator import itemgetter
from pathlib import Path
from typing import get_args

from pulse_swarm.atomic import require_vacant
from pulse_swarm.cli.console import Display, showing
from pulse_swarm.cli.process import VARIABLE_PREFIX, run_interruptibly
from pulse_swarm.config.draft import Draft
from pulse_swarm.config.machine import available_memory
from pulse_swarm.config.model_shape import CONFIG_FILE, ModelShape
from pulse_swarm.config.new_run import copy_run, create_run
from pulse_swarm.config.presets import DEMO_SHAPE, TINY_SHAPE, successor, sums
from pulse_swarm.config.resources import PROCESS_BYTES, MemoryEstimate, NodeRole
from pulse_swarm.config.settings import Settings
from pulse_swarm.errors import UserError
from pulse_swarm.monitor.events import Event, EventLog, EventReader
from pulse_swarm.monitor.format import CHANNEL_NAMES, counted, describe, saving
from pulse_swarm.protocol.orders import OrderLog
from pulse_swarm.store.folder import StateFolder
from pulse_swarm.swarm.admin import Organiser

POLL_SECONDS = 0.1
STOP_SECONDS = 60.0
SHOWN_ERROR_LINES = 20

Logs = Mapping[str, Sequence[Event]]


@dataclass(frozen=True)
class DemoSwarm:
    """The run and the numbers of nodes that a demo starts."""

    tiny: bool
    trainers: int
    rollouts: int
    run: Path | None = None
    """A run file to rehearse, in place of the demo's own."""
    reward_variables: Sequence[str] = ()

    def memory_bytes(self, shape: ModelShape, settings: Settings) -> float:
        """Returns the least memory of all its processes, with one completion at a time."""
        trainer, rollout = (MemoryEstimate(role, shape, settings) for role in get_args(NodeRole))
        trainers, rollouts = (needs.cpu_memory(needs.leanest_plan) for needs in (trainer, rollout))
        return PROCESS_BYTES + self.trainers * trainers + self.rollouts * rollouts

    @property
    def command(self) -> str:
        source = f" --run {shlex.quote(str(self.run))}" if self.run else " --tiny" * self.tiny
        return f"pulse-swarm demo{source} --trainers {self.trainers} --rollouts {self.rollouts}"


def run_demo(swarm: DemoSwarm, rounds: int | None, out: Path | None) -> None:
    if swarm.run and swarm.tiny:
        raise UserError("--run brings its own model and task. Leave out --run or --tiny.")
    with showing(events := EventLog(None)):
        draft = Draft.read(swarm.run, events.working) if swarm.run else None
    if not draft:
        check_memory(swarm, available_memory())
    out = out or Path("runs", time.strftime("demo-%Y%m%d-%H%M%S"))
    require_vacant(out, "Pass another --out.")
    began = time.monotonic()
    display = Display()
    nodes = f"{counted(swarm.trainers, 'trainer')} and {counted(swarm.rollouts, 'rollout node')}"
    display.log(f"starting a bootstrap, {nodes}")
    if draft:
        run_file = copy_run(draft, out, rounds=rounds, min_trainers=swarm.trainers)
    else:
        run_file = create_run(out, tiny=swarm.tiny, is_open=True, rounds=rounds, min_trainers=swarm.trainers).path
    with display.live():
        logs = run_interruptibly(_Supervisor(swarm, run_file, display).run())
    display.say(summary(logs, time.monotonic() - began))
    if rounds_in_doubt := disagreements(logs):
        raise UserError(f"The nodes did not all hold the same weights in rounds {rounds_in_doubt}. See {out}.")
    source, target = (shlex.quote(str(out / name)) for name in ("bootstrap", "export"))
    display.say(f"\nTo keep the model:\n  pulse-swarm export --state-dir {source} --out {target}")


def check_memory(swarm: DemoSwarm, available: float, run: tuple[ModelShape, Settings] | None = None) -> None:
    """Refuses a swarm that does not fit in memory, and offers the command for a smaller one."""

    def needs(option: DemoSwarm) -> float:
        preset = (TINY_SHAPE, successor().settings) if option.tiny else (DEMO_SHAPE, sums().settings)
        return option.memory_bytes(*run or preset)

    if (needed := needs(swarm)) <= available:
        return
    smaller = [
        replace(swarm, tiny=tiny, trainers=trainers, rollouts=rollouts)
        for tiny in (swarm.tiny, not swarm.run)
        for trainers, rollouts in ((2, 2), (2, 1), (1, 1), (1, 0))
        if trainers <= swarm.trainers and rollouts <= swarm.rollouts
    ]
    offer = next((option for option in smaller if needs(option) <= available), smaller[-1])
    raise UserError(
        f"This swarm needs about {needed / 1e9:.1f} GB of memory, and {available / 1e9:.1f} GB is free. "
        f"Close other programs, or run one that needs {needs(offer) / 1e9:.1f} GB:\n  {offer.command}"
    )


@dataclass
class _DemoProcess:
    process: asyncio.subprocess.Process
    reader: EventReader
    errors: Path
    events: list[Event] = field(default_factory=list)

    def first(self, kind: str) -> Event | None:
        return next((event for event in self.events if event["event"] == kind), None)


class _Supervisor:
    """Starts the processes, follows their event logs, and stops them whatever happens."""

    def __init__(self, swarm: DemoSwarm, run_file: Path, display: Display) -> None:
        self._swarm = swarm
        self._run_file = run_file
        self._display = display
        self._children: dict[str, _DemoProcess] = {}
        self._reported: set[tuple[str, int]] = set()
        self._rounds = 0
        # Flags from the environment are meant for this command, and would have all the processes collide.
        self._variables = {name: value for name, value in os.environ.items() if not name.startswith(VARIABLE_PREFIX)}

    async def run(self) -> dict[str, list[Event]]:
        """Runs the swarm to its end, and returns each node's events."""
        try:
            bootstrap = await self._start("bootstrap", "pulse_bootstrap", "--run", str(self._run_file))
            await self._follow_until(lambda: bootstrap.first("inviting"))
            address = (bootstrap.first("inviting") or {})["address"]
            self._authorise_nodes()
            # Rollout nodes go first, or the trainers of a tiny run would be done before any was ready.
            rollouts = await self._start_nodes("rollout", self._swarm.rollouts, address)
            await self._follow_until(lambda: all(node.first("synced") for node in rollouts))
            nodes = rollouts + await self._start_nodes("trainer", self._swarm.trainers, address)
            await self._follow_until(lambda: all(node.process.returncode == 0 for node in nodes))
        finally:
            await self._stop_all()
        return {name: child.events for name, child in self._children.items() if child is not bootstrap}

    def _authorise_nodes(self) -> None:
        """Gives the nodes the invite, and consent to the reward code: whoever rehearses a run is its organiser."""
        organiser = Organiser(folder := StateFolder(self._run_file.parent / "bootstrap"))
        if self._swarm.run:
            manifest = organiser.run.body
            shape = ModelShape.of(manifest.parameters, folder.blobs.read(manifest.model_files[CONFIG_FILE]))
            check_memory(self._swarm, available_memory() + PROCESS_BYTES, (shape, manifest.settings))
        self._variables[f"{VARIABLE_PREFIX}INVITE"] = organiser.invite(OrderLog(organiser.run))
        self._variables[f"{VARIABLE_PREFIX}TRUST_CODE"] = organiser.run.body.code_hash or ""

    async def _start_nodes(self, role: str, count: int, address: str) -> list[_DemoProcess]:
        threads = max(1, _cores() // (self._swarm.trainers + self._swarm.rollouts))
        flags = ["--role", role, "--bootstrap", address, "--threads", str(threads), "--skip-checks"]
        flags += (f"--reward-env={name}" for name in self._swarm.reward_variables)
        names = [f"{role}-{number + 1}" for number in range(count)]
        return [await self._start(name, "pulse_node", "--name", name, *flags) for name in names]

    async def _start(self, name: str, module: str, *flags: str) -> _DemoProcess:
        folder = self._run_file.parent / name
        with StateFolder.claim(folder):  # or the log in it would make it look like somebody else's
            (folder / "stderr.log").touch()
        with (folder / "stderr.log").open("wb") as errors:
            process = await asyncio.create_subprocess_exec(
                *(sys.executable, "-P", "-m", module, "--state-dir", str(folder), *flags),
                stdin=asyncio.subprocess.DEVNULL,
                stdout=asyncio.subprocess.DEVNULL,
                stderr=errors,
                env=self._variables,
            )
        self._children[name] = _DemoProcess(process, EventReader(folder / "events.jsonl"), folder / "stderr.log")
        return self._children[name]

    async def _follow_until(self, condition: Callable[[], object]) -> None:
        while not condition():
            await asyncio.sleep(POLL_SECONDS)
            self._read_events()
            for name, child in self._children.items():
                status = child.process.returncode
                if status is not None and (status or not child.first("finished")):
                    await asyncio.sleep(POLL_SECONDS)  # if Ctrl-C stopped it, this process is about to be told too
                    cause = "\n".join(child.errors.read_text(errors="replace").splitlines()[-SHOWN_ERROR_LINES:])
                    cause = cause or ("It was killed: is memory short?" if status == -9 else "It was told to stop.")
                    raise UserError(f"{name} ended early, with status {status}.\n{cause.removeprefix('error: ')}")

    def _read_events(self) -> None:
        for name, child in self._children.items():
            for event in child.reader.new_events():
                child.events.append(event)
                self._display.show_activity(name, event)
                self._log_event(name, event)

    def _log_event(self, name: str, event: Event) -> None:
        """Prints every problem, and each other event of interest once, though several nodes report it."""
        kind, key = event["event"], (event["event"], event.get("round", 0))
        if kind in ("rejected", "fork", "warning", "damaged", "corrupt", "unscored") or event.get("skipped"):
            self._display.log(f"{name}: {describe(event)}", "red")
        elif kind in ("joined", "dashboard", "eval", "mirrored") and key not in self._reported:
            self._reported.add(key)
            self._rounds = event.get("rounds", self._rounds)
            if kind != "mirrored":
                self._display.log(describe(event) or "", "bold")
            elif event["round"]:
                self._display.log(self._round_line(event))

    def _round_line(self, commit: Event) -> str:
        steps = (event for child in self._children.values() for event in child.events if event["event"] == "step")
        rewards = [step["reward"] for step in steps if step["round"] == commit["round"]]
        reward = f"reward {sum(rewards) / len(rewards):.2f}, " if rewards else ""
        trainers = counted(len(commit["contributors"]), "trainer")
        return f"round {commit['round']} of {self._rounds}: {reward}{trainers}, weights {commit['weights_hash'][:12]}"

    async def _stop_all(self) -> None:
        running = [child.process for child in self._children.values() if child.process.returncode is None]
        if len(running) > 1:
            self._display.log("stopping: trainers save their state first")
        await asyncio.gather(*map(_stop, running))


async def _stop(process: asyncio.subprocess.Process) -> None:
    with suppress(ProcessLookupError):
        process.terminate()
        try:
            await asyncio.wait_for(process.wait(), STOP_SECONDS)
        except TimeoutError:
            process.kill()
    await process.wait()


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def summary(logs: Logs, seconds: float) -> str:
    """Describes what a demo achieved, from its nodes' events."""
    evaluations, steps = sorted(_of_kind(logs, "eval"), key=itemgetter("round")), _of_kind(logs, "step")
    last_sync = [max(_of_kind({name: events}, "synced"), key=itemgetter("time")) for name, events in logs.items()]
    received, dense = Counter[str](), Counter[str]()
    for event in last_sync:
        received.update(event["received_bytes"])
        dense.update(event["dense_bytes"])

    lines = ["", f"{counted(last_sync[0]['round'], 'round')} in {seconds // 60:.0f} min {seconds % 60:02.0f} s"]
    if evaluations:
        lines += _before_and_after(evaluations[0], evaluations[-1])
    lines += ["", "Bytes received by all nodes:"]
    for channel, name in CHANNEL_NAMES.items():
        lines.append(f"  {name + ':':<18}{saving(received[channel], dense[channel])}")
    if audited := sum(step["audited"] for step in steps):
        share = sum(step["audit_seconds"] for step in steps) / sum(step["seconds"] for step in steps)
        lines += ["", f"Trainers audited {counted(audited, 'group')} of samples, in {share:.1%} of their steps' time."]
    if not disagreements(logs):
        lines += ["", f"Every node held the same weights in every round. The last: {last_sync[0]['weights_hash']}"]
    return "\n".join(lines)


def disagreements(logs: Logs) -> list[int]:
    """Returns the rounds for which nodes ended up with different weights. A node may skip any round but the last."""
    held = [{e["round"]: e["weights_hash"] for e in events if e["event"] == "synced"} for events in logs.values()]
    rounds = sorted(set().union(*held))
    return [n for n in rounds if len({node.get(n) for node in held if n in node or n == rounds[-1]}) > 1]


def _before_and_after(before: Event, after: Event) -> list[str]:
    lines = ["", f"Held-out score: {before['score']:.2f} before, {after['score']:.2f} after"]
    lines.append(f"  (the mean reward of sampled answers to {after['prompts']} prompts that no trainer trained on)")
    lines += ["", "Sample answers:"]
    earlier = {example["prompt"]: example for example in before["examples"]}
    for new in after["examples"]:
        if old := earlier.get(new["prompt"]):
            lines += [f"  {old['prompt']}", f"    before: {_answer(old)}", f"    after:  {_answer(new)}"]
    return lines


def _of_kind(logs: Logs, kind: str) -> list[Event]:
    return [event for events in logs.values() for event in events if event["event"] == kind]


def _answer(example: Event) -> str:
    return f"{example['completion']!r} (reward {example['reward']:g})"

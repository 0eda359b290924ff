"""`pulse-swarm doctor`: checks whether this machine can take part. It contacts only the bootstrap that it is given."""

import json
import shutil
import tempfile
from collections.abc import Iterator
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal, NamedTuple, get_args

import typer

from pulse_swarm.cli.console import Display
from pulse_swarm.cli.options import Device, Json, new_app, state_home
from pulse_swarm.cli.process import run_interruptibly
from pulse_swarm.condition import now
from pulse_swarm.config.machine import Machine, existing_part
from pulse_swarm.config.model_shape import ModelShape
from pulse_swarm.config.resources import MemoryEstimate, NodeRole
from pulse_swarm.errors import SandboxError, UnavailableError, UserError
from pulse_swarm.monitor.events import EventLog
from pulse_swarm.monitor.format import counted, parameters, size
from pulse_swarm.net.address import NetworkConfig, PeerAddress
from pulse_swarm.protocol.identity import Identity
from pulse_swarm.protocol.manifest import Manifest
from pulse_swarm.protocol.methods import DESCRIBE, PRIVATE_RUN, Nothing
from pulse_swarm.protocol.orders import OrderLog
from pulse_swarm.sandbox.client import require_sandbox
from pulse_swarm.store.blobs import Blobs

if TYPE_CHECKING:
    from pulse_swarm.net.network import Network

LEAST_DISK_BYTES = 10**9

_STYLES = {"ok": None, "note": "yellow", "problem": "red"}

app = new_app()


@app.command()
def doctor(
    bootstrap: Annotated[
        str | None, typer.Option(metavar="MADDR", help="Of a run, to check the way to it, the clock and each role.")
    ] = None,
    state_dir: Annotated[Path | None, typer.Option(metavar="DIR", help="Default: under ~/.local/state.")] = None,
    device: Device = "auto",
    as_json: Json = False,
) -> None:
    """Check this machine's device, disk, clock and reachability. The exit status is 1 if there is a problem."""
    address = PeerAddress.parse(bootstrap) if bootstrap else None
    for slow in ("pulse_swarm.model.devices", "pulse_swarm.swarm.client"):  # while Ctrl-C still exits at once
        import_module(slow)
    found = run_interruptibly(examine(address, state_dir or state_home(), device))
    if as_json:
        print(json.dumps([each._asdict() for each in found], indent=2))
    else:
        for each in found:
            Display().say(f"{each.verdict:<8} {each.subject:<10} {each.text}", _STYLES[each.verdict])
    raise typer.Exit(any(each.verdict == "problem" for each in found))


class Diagnosis(NamedTuple):
    """One line of the report."""

    verdict: Literal["ok", "note", "problem"]
    subject: str
    text: str


async def examine(address: PeerAddress | None, folder: Path, device_name: str) -> list[Diagnosis]:
    from pulse_swarm.model.devices import computes_in_bf16
    from pulse_swarm.net.network import open_network
    from pulse_swarm.swarm.client import fetch_shape

    device, found = _check_device(device_name)
    machine = Machine.probe(device, folder)
    found += [Diagnosis("ok", "memory", f"{size(machine.memory)} is free"), _check_disk(machine, folder)]
    network_config = NetworkConfig([address] if address else [], listen=None)
    async with open_network(Identity.generate(), "rollout", network_config, EventLog(None)) as network:
        if address is None:
            return [
                *found,
                Diagnosis("note", "network", "libp2p starts. Add --bootstrap ADDRESS to check that a run is reachable"),
                Diagnosis("note", "clock", "add --bootstrap ADDRESS to compare it with a run's"),
            ]
        try:
            manifest = await _fetch_manifest(network, address)
            with tempfile.TemporaryDirectory(prefix="pulse-") as scratch:
                blobs = Blobs(Path(scratch))
                shape = await fetch_shape(manifest, network, [address.peer_id], blobs) if manifest else None
            found += await _check_link(network, address)
        except UnavailableError as error:
            fix = "Check the address, that pulse-bootstrap is running, and that no firewall blocks its port"
            return [*found, Diagnosis("problem", "network", f"the bootstrap is not reachable: {error}. {fix}")]
    return [*found, *_check_roles(manifest, shape, machine, computes_in_bf16(device))]


def _check_device(name: str) -> tuple[str, list[Diagnosis]]:
    """Returns the device that a node would use, or the CPU if that fails, and what there is to say of it."""
    import torch

    from pulse_kernels.triton_check import fallback_notice
    from pulse_swarm.model.devices import choose_device

    try:
        device = choose_device(name)
        torch.ones(8, 8, device=device).square().sum().item()  # a driver may be too old, or a card
    except (UserError, RuntimeError) as error:
        return "cpu", [Diagnosis("problem", "device", str(error).splitlines()[0])]
    if device.type == "cuda":
        text = f"{torch.cuda.get_device_name(device)}, with {size(torch.cuda.mem_get_info(device)[0])} free"
        notice = fallback_notice(device)
        kernels = Diagnosis("note" if notice else "ok", "kernels", notice or "a Triton kernel compiles and runs")
        return str(device), [Diagnosis("ok", "device", text), kernels]
    if device.type == "mps":
        return "mps", [Diagnosis("note", "device", "Apple's GPU, which is untested. --device cpu avoids it")]
    found = [Diagnosis("ok", "device", f"the CPU, with {counted(torch.get_num_threads(), 'thread')}")]
    if name == "auto" and shutil.which("nvidia-smi"):
        text = f"there is an NVIDIA driver, but PyTorch {torch.__version__} sees no GPU. Is it a CUDA build?"
        found.append(Diagnosis("note", "device", text))
    return str(device), found


def _check_disk(machine: Machine, folder: Path) -> Diagnosis:
    try:
        tempfile.TemporaryFile(dir=existing_part(folder)).close()
    except OSError as error:
        return Diagnosis("problem", "disk", f"cannot write to {folder}: {error.strerror}. Pass another --state-dir")
    free = f"{size(machine.disk)} is free for {folder}"
    return Diagnosis("ok" if machine.disk > LEAST_DISK_BYTES else "note", "disk", free)


async def _fetch_manifest(network: "Network", address: PeerAddress) -> Manifest | None:
    """Returns the run's manifest, or None if the run is private."""
    try:
        found = await network.call(address.peer_id, DESCRIBE, Nothing())
        return OrderLog(found.run).merged(filter(None, [found.amendment])).manifest
    except UnavailableError as error:
        if str(error) != PRIVATE_RUN:
            raise
    return None


async def _check_link(network: "Network", address: PeerAddress) -> list[Diagnosis]:
    from pulse_swarm.net.network import CLOCK_WARNING_SECONDS

    began = now()
    offset = await network.clock_offset(address.peer_id)
    found = [Diagnosis("ok", "network", f"the bootstrap is reachable, and answers in {1000 * (now() - began):.0f} ms")]
    try:
        await network.reserve_at(address.peer_id)
        text = "others can reach this machine through the bootstrap, so no port need be open"
        found.append(Diagnosis("ok", "relay", text))
    except UnavailableError as error:
        found.append(Diagnosis("note", "relay", f"{error}, so others need a port that is open: see --announce"))
    gap = f"{abs(offset):.1f} s {'behind' if offset > 0 else 'ahead of'} the bootstrap's"
    if abs(offset) > CLOCK_WARNING_SECONDS:
        return [*found, Diagnosis("note", "clock", f"{gap}. A node makes up for it, but its logs will mislead")]
    return [*found, Diagnosis("ok", "clock", gap)]


def _check_sandbox(is_needed: bool) -> Diagnosis:
    try:
        require_sandbox()
    except SandboxError as error:
        who = "This run's trainers need it" if is_needed else "This run does not need it"
        return Diagnosis("note", "sandbox", f"this machine has none, since {error.reason}. {who}")
    return Diagnosis("ok", "sandbox", "it has passed its self-test")


def _check_roles(
    manifest: Manifest | None, shape: ModelShape | None, machine: Machine, bf16: bool
) -> Iterator[Diagnosis]:
    if manifest is None or shape is None:
        yield Diagnosis("note", "run", "it is private, so what it takes is known only once a node is admitted")
        return
    model = f"{manifest.model_name}, {parameters(manifest.parameters)}"
    yield Diagnosis("ok", "run", f"{manifest.settings.name!r}: {model}")
    for role in get_args(NodeRole):
        needs = MemoryEstimate(role, shape, manifest.settings, bf16)
        if shortage := machine.shortage(needs):
            yield Diagnosis("note" if role == "trainer" else "problem", role, f"{shortage} {machine.advice(needs)}")
        else:
            memory, disk = size(machine.wanted(needs)), size(needs.least_disk)
            if machine.gpu_memory is not None:
                memory += f" of GPU memory, {size(needs.host_memory(machine.plan(needs).placement))}"
            yield Diagnosis("ok", role, f"fits, in about {memory} of memory and {disk} of disk")
    yield _check_sandbox(manifest.settings.task.needs_sandbox)
    if manifest.code_hash:
        yield Diagnosis("note", "code", f"a trainer asks your consent to the run's reward code, {manifest.code_hash}")

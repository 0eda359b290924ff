"""What `pulse-swarm doctor` looks at. It contacts nobody but the bootstrap that it is given."""

import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Literal, NamedTuple, get_args

import torch

from pulse_swarm.condition import now
from pulse_swarm.config.machine import Machine, existing_part
from pulse_swarm.config.resources import MemoryEstimate, NodeRole
from pulse_swarm.errors import UnavailableError, UserError
from pulse_swarm.model.policy import choose_device
from pulse_swarm.monitor.events import EventLog
from pulse_swarm.monitor.format import counted, parameters, size
from pulse_swarm.net.address import NetworkConfig, PeerAddress
from pulse_swarm.net.network import CLOCK_WARNING_SECONDS, Network, open_network
from pulse_swarm.protocol.identity import Identity
from pulse_swarm.protocol.messages import Manifest
from pulse_swarm.protocol.methods import DESCRIBE, PRIVATE_RUN, Nothing

LEAST_DISK_BYTES = 10**9


class Finding(NamedTuple):
    verdict: Literal["ok", "note", "problem"]
    subject: str
    text: str


async def examine(address: PeerAddress | None, folder: Path, device_name: str) -> list[Finding]:
    device, findings = _device(device_name)
    machine = Machine.probe(str(device), folder)
    findings += [Finding("ok", "memory", f"{size(machine.memory)} is free"), _disk(machine, folder)]
    network_config = NetworkConfig([address] if address else [], listen=None)
    async with open_network(Identity.generate(), "rollout", network_config, EventLog(None)) as network:
        if address is None:
            return [
                *findings,
                Finding("note", "network", "libp2p starts. Add --bootstrap ADDRESS to check that a run is reachable"),
                Finding("note", "clock", "add --bootstrap ADDRESS to compare it with a run's"),
            ]
        try:
            manifest = await _describe(network, address)
            findings += await _link(network, address)
        except UnavailableError as error:
            fix = "Check the address, that pulse-bootstrap is running, and that no firewall blocks its port"
            return [*findings, Finding("problem", "network", f"the bootstrap is not reachable: {error}. {fix}")]
    return [*findings, *_run(manifest, machine)]


def _device(name: str) -> tuple[torch.device, list[Finding]]:
    try:
        device = choose_device(name)
        torch.ones(8, 8, device=device).square().sum().item()  # a driver may be too old, or a card
    except (UserError, RuntimeError) as error:
        return torch.device("cpu"), [Finding("problem", "device", str(error).splitlines()[0])]
    if device.type == "cuda":
        text = f"{torch.cuda.get_device_name(device)}, with {size(torch.cuda.mem_get_info(device)[0])} free"
        return device, [Finding("ok", "device", text)]
    findings = [Finding("ok", "device", f"the CPU, with {counted(torch.get_num_threads(), 'thread')}")]
    if name == "auto" and shutil.which("nvidia-smi"):
        text = f"there is an NVIDIA driver, but PyTorch {torch.__version__} sees no GPU. Is it a CUDA build?"
        findings.append(Finding("note", "device", text))
    return device, findings


def _disk(machine: Machine, folder: Path) -> Finding:
    try:
        tempfile.TemporaryFile(dir=existing_part(folder)).close()
    except OSError as error:
        return Finding("problem", "disk", f"cannot write to {folder}: {error.strerror}. Pass another --state-dir")
    return Finding(
        "ok" if machine.disk > LEAST_DISK_BYTES else "note", "disk", f"{size(machine.disk)} is free for {folder}"
    )


async def _describe(network: Network, address: PeerAddress) -> Manifest | None:
    """None for a private run."""
    try:
        return (await network.call(address.peer_id, DESCRIBE, Nothing())).run.body
    except UnavailableError as error:
        if str(error) != PRIVATE_RUN:
            raise
    return None


async def _link(network: Network, address: PeerAddress) -> list[Finding]:
    began = now()
    offset = await network.clock_offset(address.peer_id)
    findings = [Finding("ok", "network", f"the bootstrap is reachable, and answers in {1000 * (now() - began):.0f} ms")]
    try:
        await network.reserve_at(address.peer_id)
        findings.append(
            Finding("ok", "relay", "others can reach this machine through the bootstrap, so no port need be open")
        )
    except UnavailableError as error:
        findings.append(Finding("note", "relay", f"{error}, so others need a port that is open: see --announce"))
    gap = f"{abs(offset):.1f} s {'behind' if offset > 0 else 'ahead of'} the bootstrap's"
    if abs(offset) > CLOCK_WARNING_SECONDS:
        return [*findings, Finding("note", "clock", f"{gap}. A node makes up for it, but its logs will mislead")]
    return [*findings, Finding("ok", "clock", gap)]


def _run(manifest: Manifest | None, machine: Machine) -> Iterator[Finding]:
    if manifest is None:
        yield Finding("note", "run", "it is private, so what it takes is known only once a node is admitted")
        return
    yield Finding("ok", "run", f"{manifest.settings.name!r}: {manifest.model_name}, {parameters(manifest.parameters)}")
    for role in get_args(NodeRole):
        needs = MemoryEstimate(role, manifest.parameters, manifest.settings)
        if shortage := machine.shortage(needs):
            yield Finding("note" if role == "trainer" else "problem", role, f"{shortage} {machine.advice(needs)}")
        else:
            yield Finding(
                "ok",
                role,
                f"fits, in about {size(machine.wanted(needs))} of memory and {size(needs.least_disk)} of disk",
            )
    if manifest.code_hash:
        yield Finding("note", "code", f"a trainer asks your consent to the run's reward code, {manifest.code_hash}")

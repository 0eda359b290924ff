"""Telling a volunteer what they have joined and what it takes, before anything large is downloaded."""

from pulse_node.parts import Loader
from pulse_swarm.config.model_shape import ModelShape
from pulse_swarm.config.resources import NodeRole
from pulse_swarm.config.traffic import TrafficEstimate
from pulse_swarm.errors import UserError
from pulse_swarm.monitor.events import EventLog
from pulse_swarm.monitor.format import size
from pulse_swarm.protocol.manifest import Manifest
from pulse_swarm.store.folder import StateFolder
from pulse_swarm.swarm.membership import Profile


def preflight(
    manifest: Manifest,
    shape: ModelShape,
    profile: Profile,
    loader: Loader,
    folder: StateFolder,
    events: EventLog,
    *,
    is_strict: bool,
) -> None:
    """Reports what the role takes. If it does not fit here, raises `UserError` if `is_strict`, and else warns."""
    role: NodeRole = "trainer" if profile.role == "trainer" else "rollout"
    needs, traffic = loader.needs(manifest, shape, role), TrafficEstimate.of(manifest.parameters, manifest.settings)
    folder.limit_disk(profile.max_disk, needs.checkpoint_bytes)
    machine = loader.machine(folder, profile.max_disk)
    files = {*manifest.model_files.values(), *(manifest.trainer_files if role == "trainer" else ())}
    shortage = machine.shortage(needs)
    events.emit(
        "briefing",
        role=role,
        name=manifest.settings.name,
        model=manifest.model_name,
        parameters=manifest.parameters,
        rounds=manifest.settings.rounds,
        rewards=manifest.settings.task.reward_funcs,
        device=profile.device,
        download_bytes=sum(blob.size for blob in files if blob not in folder.blobs),
        round_bytes=traffic.trainer if role == "trainer" else traffic.patch,
        memory_bytes=machine.wanted(needs),
        free_memory_bytes=machine.device_memory,
        fits=shortage is None,
    )
    if profile.max_disk and profile.max_disk < needs.least_disk:
        raise UserError(f"--max-disk is too low: this role needs {size(needs.least_disk)}. {machine.advice(needs)}")
    if shortage and is_strict:
        raise UserError(f"{shortage} {machine.advice(needs)} To try all the same, add --skip-checks.")
    if shortage:
        events.warn(f"{shortage} {machine.advice(needs)}")

"""A node's main task: join the run, work in a role, and leave."""

import asyncio
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass, replace

import torch

from pulse_node.compute_thread import ComputeThread
from pulse_node.consent import Consent
from pulse_node.cores import rebalance_threads
from pulse_node.parts import Loader
from pulse_node.preflight import preflight
from pulse_node.rollout import serve_rollouts
from pulse_node.trainer import train
from pulse_swarm.heap import trim_heap
from pulse_swarm.monitor.events import EventLog
from pulse_swarm.monitor.service import start_monitoring
from pulse_swarm.net.address import Listener, NetworkConfig
from pulse_swarm.net.transport import Transport
from pulse_swarm.protocol.manifest import Manifest
from pulse_swarm.store.folder import StateFolder
from pulse_swarm.swarm.client import fetch_shape
from pulse_swarm.swarm.member import join
from pulse_swarm.swarm.membership import Profile


@dataclass(frozen=True)
class NodeOptions:
    """The volunteer's options that peers never learn of."""

    loader: Loader
    consent: Consent
    dashboard: Listener | None
    trackers: Sequence[str]
    shares_cores: bool
    skips_checks: bool


async def run_node(
    profile: Profile, network_config: NetworkConfig, folder: StateFolder, events: EventLog, options: NodeOptions
) -> None:
    loop = asyncio.get_running_loop()

    def warn(text: str) -> None:
        loop.call_soon_threadsafe(events.warn, text)

    async def on_run(manifest: Manifest, transport: Transport) -> None:
        shape = await fetch_shape(
            manifest, transport, [each.peer_id for each in network_config.entry_points], folder.blobs
        )
        preflight(manifest, shape, profile, options.loader, folder, events, is_strict=not options.skips_checks)

    with closing(ComputeThread(trim_heap)) as compute, closing(ComputeThread(name="exchange")) as exchange:
        loader = replace(options.loader, warn=warn, raise_if_cancelled=compute.raise_if_cancelled)
        async with join(profile, network_config, folder, events, on_run) as member:
            join_address = network_config.entry_points[0]
            dashboard = await start_monitoring(member, join_address, options.dashboard, options.trackers)
            if options.shares_cores:
                member.spawn(rebalance_threads(torch.get_num_threads(), (compute, exchange), torch.set_num_threads))
            if profile.role == "trainer":
                await train(member, compute, exchange, loader, options.consent)
            else:
                await serve_rollouts(member, compute, loader)
            head = member.chain_sync.head
            events.working("finished")
            events.emit(
                "finished", round=head.round, weights_hash=head.weights_hash, reason=member.chain_sync.end_reason
            )
            if dashboard:
                await dashboard.linger()

"""A node's life: join, work in its role, leave."""

import socket
from contextlib import closing

from pulse_node.rollout import serve_rollouts
from pulse_node.trainer import train
from pulse_swarm.dashboard.server import serve_dashboard
from pulse_swarm.events import EventLog
from pulse_swarm.net.address import Reach
from pulse_swarm.store.folder import StateFolder
from pulse_swarm.swarm.joining import join
from pulse_swarm.swarm.presence import Profile
from pulse_swarm.swarm.worker import Worker


async def work(
    profile: Profile, reach: Reach, folder: StateFolder, events: EventLog, dashboard: socket.socket | None
) -> None:
    with closing(Worker()) as worker:
        async with join(profile, reach, folder, events) as member:
            if dashboard:
                await serve_dashboard(member, dashboard)
            await (train if profile.role == "trainer" else serve_rollouts)(member, worker)
            head = member.follower.head
            events.working("finished")
            events.emit("finished", round=head.round, weights_hash=head.weights_hash)

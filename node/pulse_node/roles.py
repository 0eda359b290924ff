"""A node's life: join, work in its role, leave."""

import asyncio
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial

import torch

from pulse_node.briefing import brief
from pulse_node.consent import Consent
from pulse_node.cores import keep_sharing
from pulse_node.rollout import serve_rollouts
from pulse_node.trainer import train
from pulse_node.tuning import Tuning
from pulse_swarm.cli.memory import hand_back_freed_memory
from pulse_swarm.dashboard.lookout import Lookout
from pulse_swarm.dashboard.server import serve_dashboard
from pulse_swarm.events import EventLog
from pulse_swarm.net.address import Listener, Reach
from pulse_swarm.store.folder import StateFolder
from pulse_swarm.swarm.joining import join
from pulse_swarm.swarm.presence import Profile
from pulse_swarm.swarm.worker import Worker
from pulse_swarm.trackers.tracking import report_to


@dataclass(frozen=True)
class Wishes:
    """The volunteer's, besides those that the swarm gets to know."""

    tuning: Tuning
    consent: Consent
    dashboard: Listener | None
    trackers: Sequence[str]
    shares_cores: bool
    skips_checks: bool


async def work(profile: Profile, reach: Reach, folder: StateFolder, events: EventLog, wishes: Wishes) -> None:
    loop = asyncio.get_running_loop()

    def warn(text: str) -> None:
        loop.call_soon_threadsafe(events.warn, text)

    tuning = replace(wishes.tuning, warn=warn)
    on_run = partial(brief, profile=profile, folder=folder, events=events, is_strict=not wishes.skips_checks)
    with closing(Worker(hand_back_freed_memory)) as worker:
        async with join(profile, reach, folder, events, on_run) as member:
            dashboard = None
            if wishes.dashboard or wishes.trackers:
                lookout = Lookout(member, reach.entry_points[0])
                report_to(wishes.trackers, member, lookout)
                if wishes.dashboard:
                    dashboard = await serve_dashboard(member, lookout, wishes.dashboard)
            if wishes.shares_cores:
                member.spawn(keep_sharing(torch.get_num_threads(), worker, torch.set_num_threads))
            if profile.role == "trainer":
                await train(member, worker, tuning=tuning, consent=wishes.consent)
            else:
                await serve_rollouts(member, worker, tuning=tuning)
            head = member.follower.head
            events.working("finished")
            events.emit("finished", round=head.round, weights_hash=head.weights_hash, reason=member.follower.ending)
            if dashboard:
                await dashboard.linger()

"""Getting a trainer ready for a run's latest config: at its start, and again after each amendment."""

import asyncio
from dataclasses import dataclass
from pathlib import Path

from pulse_node.compute_thread import ComputeThread
from pulse_node.consent import Consent
from pulse_node.parts import Loader
from pulse_node.trainer_state import TrainerState
from pulse_swarm.protocol.amendments import changes_between
from pulse_swarm.protocol.manifest import ConfigRef, Manifest
from pulse_swarm.sandbox.client import require_sandbox
from pulse_swarm.swarm.member import Member


async def fetch_config(member: Member, consent: Consent) -> tuple[ConfigRef | None, Manifest]:
    """Returns the latest config once its reward code has the volunteer's consent, and its data is here."""
    while True:
        config, manifest = member.chain.orders.config, member.chain.orders.manifest

        def is_superseded(config: ConfigRef | None = config) -> bool:  # then peers may have pruned its files
            return member.chain.orders.config != config

        if manifest.settings.task.needs_sandbox:  # before anything large is downloaded
            await asyncio.to_thread(require_sandbox)
        await member.fetcher.files("the reward code", list(manifest.code_files.values()), is_superseded)
        if not is_superseded():
            await consent.obtain(manifest, member.folder, member.events, is_amended=config is not None)
            await member.fetcher.files("the prompts", [manifest.data], is_superseded)
        if not is_superseded():
            return config, manifest


@dataclass(frozen=True)
class Amender:
    """Moves a trainer's state to the latest config. The model stays loaded, and the optimizer keeps its state."""

    member: Member
    compute: ComputeThread
    loader: Loader
    consent: Consent
    model: Path

    async def apply(self, state: TrainerState) -> None:
        """No step, evaluation or reward call may be under way."""
        member, before = self.member, state.manifest
        state.parts.environment.close()
        config, manifest = await fetch_config(member, self.consent)
        member.events.working("loading the amendment")
        arguments = manifest, member.folder, self.model, state.parts.engine
        environment = await self.compute.run(self.loader.load_environment, *arguments)
        await self.compute.run(state.configure, config, manifest, environment)
        member.events.emit("amended", changes=[change.name for change in changes_between(before, manifest)])

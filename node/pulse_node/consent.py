"""Getting the volunteer's consent to a run's reward code, by its hash, before any of it runs."""

import asyncio
from collections.abc import Awaitable, Callable, Collection
from dataclasses import dataclass

from pulse_swarm.errors import UserError
from pulse_swarm.monitor.events import EventLog
from pulse_swarm.protocol.manifest import Manifest
from pulse_swarm.store.folder import StateFolder


@dataclass(frozen=True)
class Consent:
    """The volunteer's means of agreeing to reward code."""

    trusted: Collection[str] = ()
    """Hashes, from the command line."""
    ask: Callable[[str], Awaitable[str]] | None = None
    """None where nobody is there to answer."""

    async def obtain(self, manifest: Manifest, folder: StateFolder, events: EventLog, *, is_amended: bool) -> None:
        """Lays the code out to be read, and raises `UserError` without consent. A yes is remembered for that hash."""
        if (code := manifest.code_hash) is None:
            return
        place = await asyncio.to_thread(folder.code_folder, manifest)
        if code in (*self.trusted, folder.note("consent")):
            return
        functions, hosts = ", ".join(map(str, manifest.settings.task.custom_code)), manifest.settings.task.allowed_hosts
        network = f"connect to {', '.join(hosts)} from this machine, and to nothing else" if hosts else "use no network"
        lines = [
            f"This run{', as amended,' * is_amended} has reward code of its own: {functions}. "
            f"It would run here in a sandbox, where it can read its own files and installed packages, and {network}.",
            *(f"  read it first: {place / name}" for name in manifest.code_files),
            f"  its hash{', which is not the one that --trust-code names' * bool(self.trusted)}: {code}",
        ]
        events.emit("consent", code_hash=code, functions=functions, folder=str(place), allowed_hosts=hosts)
        if self.ask and (is_amended or not self.trusted):
            events.waiting("your consent to the reward code")
            if (await self.ask("\n".join([*lines, "Run it? [y/N] "]))).strip().lower() in ("y", "yes"):
                folder.set_note("consent", code)
                return
            lines = ["The reward code has not been run."]
        fix = f"To agree to it, add --trust-code {code}. A node with --role rollout runs no code of the run."
        raise UserError("\n".join([*lines, fix]))


NO_CONSENT = Consent()

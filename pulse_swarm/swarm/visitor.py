"""Asking a run for something without joining it."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from pulse_swarm.errors import PeerError, UnavailableError, UserError
from pulse_swarm.events import EventLog
from pulse_swarm.net.address import PeerAddress
from pulse_swarm.net.daemon import running_daemon
from pulse_swarm.net.rpc import Rpc
from pulse_swarm.net.transfer import Download
from pulse_swarm.protocol.chain import Chain
from pulse_swarm.protocol.identity import Identity
from pulse_swarm.protocol.methods import DESCRIBE, STATE, Nothing
from pulse_swarm.store.folder import StateFolder
from pulse_swarm.swarm.fetching import fetch_history


async def read_state(address: PeerAddress) -> bytes:
    """The JSON that the bootstrap's dashboard serves."""
    async with _visit(address) as rpc:
        return (await rpc.call(address.peer_id, STATE, Nothing())).data


async def copy_latest_weights(address: PeerAddress, folder: StateFolder, events: EventLog) -> None:
    """Fills a state folder with what an export needs: the base model, the commits and their patches."""
    async with _visit(address) as rpc:
        description = await rpc.call(address.peer_id, DESCRIBE, Nothing())
        folder.pin(description.run)
        chain = Chain(description.run)
        await fetch_history(rpc, address.peer_id, chain, description.head, description.run.body.settings.rounds)
        commits = chain.commits()
        blobs = {*description.run.body.model_files.values(), *(commit.body.outcome.patch for commit in commits)}
        on_bytes = events.counter("downloading the model", sum(blob.size for blob in blobs))
        for blob in blobs:
            await Download(rpc, blob, [address.peer_id], on_bytes).into(folder.blobs)
        for commit in commits:
            folder.save_commit(commit)
        folder.set_note("head", description.head)


@asynccontextmanager
async def _visit(address: PeerAddress) -> AsyncIterator[Rpc]:
    async with running_daemon(Identity.generate(), listen=None, routes=False) as p2p:
        rpc = Rpc(p2p, on_reject=lambda _peer, _reason: None)  # a refusal fails the call, and the error says why
        try:
            await rpc.dial(address)
            yield rpc
        except (UnavailableError, PeerError) as error:
            raise UserError(
                f"Cannot read the run: {error}. Check that pulse-bootstrap is running, and prints this address."
            ) from None

"""A client that reads a run's state or weights without joining it."""

import asyncio
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import replace
from functools import partial

from pulse_swarm.config.model_shape import CONFIG_FILE, MAX_CONFIG_BYTES, ModelShape
from pulse_swarm.errors import PeerError, RefusedError, UnavailableError, UserError
from pulse_swarm.monitor.events import EventLog
from pulse_swarm.net.address import NetworkConfig, PeerAddress
from pulse_swarm.net.network import open_network
from pulse_swarm.net.transfer import Download
from pulse_swarm.net.transport import Transport
from pulse_swarm.protocol.chain import Chain
from pulse_swarm.protocol.identity import Identity
from pulse_swarm.protocol.messages import Manifest
from pulse_swarm.protocol.methods import CATCHING_UP, DESCRIBE, PRIVATE_RUN, STATE, Nothing, StateRequest
from pulse_swarm.retry import retry
from pulse_swarm.store.blobs import Blobs
from pulse_swarm.store.export import Choice, Wanted, choose_round
from pulse_swarm.store.folder import StateFolder
from pulse_swarm.store.index import RECORDS, save_snapshots
from pulse_swarm.swarm.header_sync import fetch_history

MAX_COPY_TRIES = 5
WATCH_SECONDS = 2.0
WATCH_BYTES_PER_SECOND = 200_000

_QUICK_STATE = replace(STATE, stall_seconds=5)


async def read_state(address: PeerAddress) -> bytes:
    """Returns the JSON that the bootstrap's dashboard serves."""
    async with _connect(address) as transport:
        await transport.call(
            address.peer_id, DESCRIBE, Nothing()
        )  # a private run would report any other request as a violation
        return (await transport.call(address.peer_id, STATE, StateRequest())).data


async def watch_state(address: PeerAddress, last: int, show: Callable[[bytes | None], bool]) -> None:
    """Shows the state with its `last` rounds until `show` returns False. It gets None when there is no answer."""
    async with _connect(address) as transport:
        await transport.call(address.peer_id, DESCRIBE, Nothing())
        while True:
            state = None
            with suppress(UnavailableError):
                state = (await transport.call(address.peer_id, _QUICK_STATE, StateRequest(last=last))).data
            if not show(state):
                return
            await asyncio.sleep(max(WATCH_SECONDS, len(state or b"") / WATCH_BYTES_PER_SECOND))


async def fetch_shape(manifest: Manifest, transport: Transport, peers: Sequence[str], blobs: Blobs) -> ModelShape:
    """Returns the shape of a run's model, from its config file alone. If no peer serves that, it is a guess."""
    config = None
    if (blob := manifest.model_files.get(CONFIG_FILE)) and blob.size <= MAX_CONFIG_BYTES:
        with suppress(UnavailableError):
            if blob not in blobs:
                await Download(transport, blob, peers, lambda *_: None).into(blobs)
            config = blobs.read(blob)
    return ModelShape.of(manifest.parameters, config)


async def copy_weights(address: PeerAddress, folder: StateFolder, events: EventLog, wanted: Wanted) -> Choice:
    """Fills a state folder with the base model, the commits up to the wanted round, and the patches that lead there."""
    async with _connect(address) as transport:
        copy = partial(_copy, transport, address.peer_id, folder, events, wanted)
        return await retry(copy, on=RefusedError, pause_seconds=0, tries=MAX_COPY_TRIES)  # the run has pruned a blob


async def _copy(transport: Transport, peer: str, folder: StateFolder, events: EventLog, wanted: Wanted) -> Choice:
    description = await transport.call(peer, DESCRIBE, Nothing())
    if description.is_restored:
        raise UserError(f"Cannot read the run from that bootstrap yet: {CATCHING_UP}.")
    manifest, chain = description.run.body, Chain(description.run)
    folder.pin(description.run)
    await fetch_history(transport, peer, chain, description.head, manifest.settings.rounds)
    if final := description.finality and description.finality.body.position.commit:
        await fetch_history(transport, peer, chain, final, 1)
    head, snapshots = chain[description.head], description.snapshots
    choice = choose_round(chain, head, chain[final] if final else None, snapshots, description.best, wanted)
    blobs = [*choice.patches, *manifest.model_files.values()]  # the model last, as it alone is never pruned
    advance = events.counter("downloading the model", sum(blob.size for blob in blobs if blob not in folder.blobs))
    for blob in blobs:
        if blob not in folder.blobs:
            await Download(transport, blob, [peer], lambda _, size: advance(size)).into(folder.blobs)
    folder.save_commits(*chain.commits())
    save_snapshots(folder, snapshots)
    for record, best in zip(RECORDS, description.best, strict=False):
        folder.set_record(record, best)
    folder.set_note("head", choice.header.id)
    return choice


@asynccontextmanager
async def _connect(address: PeerAddress) -> AsyncIterator[Transport]:
    config = NetworkConfig([address], listen=None)
    async with open_network(Identity.generate(), "rollout", config, EventLog(None)) as network:
        try:
            yield network
        except (UnavailableError, PeerError) as error:
            if str(error) == PRIVATE_RUN:
                raise UserError(
                    "The run is private. Use the dashboard or the --state-dir of a node that is in it."
                ) from None
            raise UserError(
                f"Cannot read the run: {error}. Check that pulse-bootstrap is running, and prints this address."
            ) from None

"""A client that reads a run's state, samples or weights without joining it."""

import asyncio
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from pulse_swarm.config.model_shape import CONFIG_FILE, MAX_CONFIG_BYTES, ModelShape
from pulse_swarm.errors import PeerError, RefusedError, UnavailableError, UserError
from pulse_swarm.monitor.events import EventLog
from pulse_swarm.net.address import NetworkConfig, PeerAddress
from pulse_swarm.net.network import open_network
from pulse_swarm.net.transfer import Download
from pulse_swarm.net.transport import Transport
from pulse_swarm.protocol.chain import Chain
from pulse_swarm.protocol.group_records import GroupFilter, GroupRecord
from pulse_swarm.protocol.identity import Identity
from pulse_swarm.protocol.manifest import BlobRef, Manifest
from pulse_swarm.protocol.messages import Voucher
from pulse_swarm.protocol.methods import (
    CATCHING_UP,
    DESCRIBE,
    NOT_ADMITTED,
    PATCHES,
    PEER_LIST,
    PRIVATE_RUN,
    READ_AS,
    READ_GROUPS,
    STATE,
    Credentials,
    Description,
    Nothing,
    PatchesRequest,
    PeerListRequest,
    ReaderRequest,
    StateRequest,
)
from pulse_swarm.protocol.wire import sign
from pulse_swarm.retry import retry
from pulse_swarm.store.blobs import Blobs
from pulse_swarm.store.export import Choice, Wanted, choose_round, not_stored
from pulse_swarm.store.folder import StateFolder
from pulse_swarm.store.model_card import export_texts
from pulse_swarm.swarm.admin import proof_of
from pulse_swarm.swarm.control import fetch_orders
from pulse_swarm.swarm.header_sync import fetch_history

MAX_COPY_TRIES = 5
WATCH_SECONDS = 2.0
WATCH_BYTES_PER_SECOND = 200_000

_QUICK_STATE = replace(STATE, stall_seconds=5)


class _Reader(NamedTuple):
    transport: Transport
    peer: str
    request: ReaderRequest

    async def describe(self) -> Description:
        """Shows its credentials, and asks for the run. A private one would take any other request for a violation."""
        if self.request != ReaderRequest():
            with suppress(UnavailableError):
                await self.transport.call(self.peer, READ_AS, self.request)
        return await self.transport.call(self.peer, DESCRIBE, Nothing())


async def read_state(address: PeerAddress, credentials: Credentials) -> bytes:
    """Returns the JSON that the bootstrap's dashboard serves."""
    async with _connect(address, credentials) as reader:
        await reader.describe()
        return (await reader.transport.call(address.peer_id, STATE, StateRequest())).data


async def watch_state(
    address: PeerAddress, credentials: Credentials, last: int, show: Callable[[bytes | None], bool]
) -> None:
    """Shows the state with its `last` rounds until `show` returns False. It gets None when there is no answer."""
    async with _connect(address, credentials) as reader:
        await reader.describe()
        while True:
            state = None
            try:
                state = (await reader.transport.call(address.peer_id, _QUICK_STATE, StateRequest(last=last))).data
            except RefusedError:  # a bootstrap that has restarted knows no reader
                with suppress(UnavailableError):
                    await reader.describe()
            except UnavailableError:
                pass
            if not show(state):
                return
            await asyncio.sleep(max(WATCH_SECONDS, len(state or b"") / WATCH_BYTES_PER_SECOND))


async def fetch_groups(address: PeerAddress, credentials: Credentials, wanted: GroupFilter) -> tuple[GroupRecord, ...]:
    """Returns the latest training groups that match, the latest first."""
    async with _connect(address, credentials) as reader:
        await reader.describe()
        return (await reader.transport.call(address.peer_id, READ_GROUPS, wanted)).groups


async def fetch_shape(manifest: Manifest, transport: Transport, peers: Sequence[str], blobs: Blobs) -> ModelShape:
    """Returns the shape of a run's model, from its config file alone. If no peer serves that, it is a guess."""
    config = None
    if (blob := manifest.model_files.get(CONFIG_FILE)) and blob.size <= MAX_CONFIG_BYTES:
        with suppress(UnavailableError):
            if blob not in blobs:
                await Download(transport, blob, peers, lambda *_: None).into(blobs)
            config = blobs.read(blob)
    return ModelShape.of(manifest.parameters, config)


class Copy(NamedTuple):
    """A round that has been downloaded, the patches that lead there, and its `export_texts`."""

    choice: Choice
    patches: tuple[BlobRef, ...]
    texts: dict[str, str]


async def copy_weights(
    address: PeerAddress, credentials: Credentials, folder: StateFolder, events: EventLog, wanted: Wanted
) -> Copy:
    """Fills a state folder with the base model, and the patches that lead to the wanted round."""
    async with _connect(address, credentials) as reader:
        copy = partial(_copy, reader, folder, events, wanted)
        return await retry(copy, on=RefusedError, pause_seconds=0, tries=MAX_COPY_TRIES)  # the run has pruned a blob


async def _copy(reader: _Reader, folder: StateFolder, events: EventLog, wanted: Wanted) -> Copy:
    transport, peer, description = reader.transport, reader.peer, await reader.describe()
    if description.is_restored:
        raise UserError(f"Cannot read the run from that bootstrap yet: {CATCHING_UP}.")
    chain = Chain(description.run)
    folder.pin(description.run)
    chain.set_orders(await fetch_orders(transport, peer, chain.orders))
    await fetch_history(transport, peer, chain, description.head, chain.orders.manifest.settings.rounds)
    if final := description.finality and description.finality.body.position.commit:
        await fetch_history(transport, peer, chain, final, 1)
    choice = choose_round(chain, chain[description.head], chain[final] if final else None, description.best, wanted)
    found = await transport.call(peer, PATCHES, PatchesRequest(commit=choice.header.id))
    if found.patches is None:
        raise not_stored(choice.header, found.kept, wanted)
    blobs = [*found.patches, *description.run.body.model_files.values()]  # the model last, as it is never pruned
    advance = events.counter("downloading the model", sum(blob.size for blob in blobs if blob not in folder.blobs))
    for blob in blobs:
        if blob not in folder.blobs:
            await Download(transport, blob, [peer], lambda _, size: advance(size)).into(folder.blobs)
    listed = (await transport.call(peer, PEER_LIST, PeerListRequest())).peers
    names = {each.status.author: each.status.body.name for each in listed}
    return Copy(choice, found.patches, export_texts(chain, choice.header, description.scores, names))


@asynccontextmanager
async def _connect(address: PeerAddress, credentials: Credentials) -> AsyncIterator[_Reader]:
    """Connects under a new identity, since a node may be running under the user's own."""
    config, me = NetworkConfig([address], listen=None), Identity.generate()
    vouchers = tuple(sign(key, Voucher(reader=me.peer_id)) for key in credentials.keys)
    proof = proof_of(credentials.invite, me.peer_id) if credentials.invite else None
    async with open_network(me, "rollout", config, EventLog(None)) as network:
        try:
            yield _Reader(network, address.peer_id, ReaderRequest(vouchers=vouchers, proof=proof))
        except (UnavailableError, PeerError) as error:
            if str(error) not in (PRIVATE_RUN, NOT_ADMITTED):
                raise UserError(
                    f"Cannot read the run: {error}. Check that pulse-bootstrap is running, and prints this address."
                ) from None
            cause = "The run is private" if str(error) == PRIVATE_RUN else "Only admitted peers may read that"
            tried = ", and the bootstrap admits no key or invite that was given" * bool(vouchers or proof)
            raise UserError(f"{cause}{tried}. Add the --state-dir of an admitted node, or --invite.") from None

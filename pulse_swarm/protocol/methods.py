"""The requests that one peer can make of another, with their limits."""

from dataclasses import dataclass
from typing import Annotated, Generic, Self, TypeVar

from pydantic import Field

from pulse_swarm.protocol.identity import PeerId
from pulse_swarm.protocol.messages import (
    Addresses,
    BlobRef,
    Commit,
    Contribution,
    Manifest,
    Plan,
    Role,
    RoundMessage,
    ShardSum,
    Snapshots,
    Status,
)
from pulse_swarm.protocol.wire import Signed
from pulse_swarm.rl.samples import Completion, SamplingJob
from pulse_swarm.schema import Count, Frozen, Hash

MAX_COMMITS_PER_REPLY = 64
_KIB, _MIB = 1 << 10, 1 << 20

Request = TypeVar("Request", bound=Frozen)
Reply = TypeVar("Reply", bound=Frozen)


@dataclass(frozen=True)
class Method(Generic[Request, Reply]):
    name: str
    request: type[Request]
    reply: type[Reply]
    max_request_bytes: int = 16 * _KIB
    max_reply_bytes: int = 16 * _KIB
    timeout_seconds: float = 10.0
    stall_seconds: float | None = None
    """A reply that may take long to arrive is still given up when no byte of it has come for this long."""


class Nothing(Frozen):
    pass


class Description(Frozen):
    run: Signed[Manifest]
    head: Hash
    snapshots: Snapshots = ()


class Greeting(Frozen):
    status: Signed[Status]


class CensusRequest(Frozen):
    roles: Annotated[tuple[Role, ...], Field(max_length=3)] = ()
    """Only the peers of these roles that are there now. With none given, all that were ever heard."""


class Heard(Frozen):
    status: Signed[Status]
    seconds_ago: Annotated[float, Field(ge=0)]


class Census(Frozen):
    peers: tuple[Heard, ...]


class CommitsRequest(Frozen):
    newest: Hash
    count: Annotated[int, Field(ge=1, le=MAX_COMMITS_PER_REPLY)]


class Commits(Frozen):
    commits: Annotated[tuple[Signed[Commit], ...], Field(min_length=1, max_length=MAX_COMMITS_PER_REPLY)]
    """The commit asked for, then its parent, and so on."""


class IndexRequest(BlobRef):
    wait: bool = False
    """The blob may still be on its way to the peer that is asked."""


class ChunkRequest(Frozen):
    blob: BlobRef
    chunk: Count
    wait: bool = False
    start: Count = 0
    length: Count | None = None
    """With `start`, asks for a piece of the chunk, for a link that breaks before a whole one gets through."""


class Place(Frozen):
    """Asks for a place in the line along which a new patch is passed on."""

    patch: BlobRef
    addresses: Addresses


class Supplier(Frozen):
    peer: PeerId
    addresses: Addresses


class Suppliers(Frozen):
    suppliers: Annotated[tuple[Supplier, ...], Field(max_length=32)]
    """Whom to fetch from, then whom that one fetches from, and so on. The peer that was asked comes after them."""


class Bytes(Frozen):
    data: bytes


class RoundPost(Frozen):
    contribution: Signed[Contribution] | None = None
    plan: Signed[Plan] | None = None
    sum: Signed[ShardSum] | None = None

    @classmethod
    def of(cls, message: RoundMessage) -> Self:
        field = {Contribution: "contribution", Plan: "plan", ShardSum: "sum"}[type(message.body)]
        return cls.model_validate({field: message})

    def messages(self) -> list[RoundMessage]:
        return [message for message in (self.contribution, self.plan, self.sum) if message]


class SampleRequest(Frozen):
    run: Hash
    round: Count
    """The oldest weights that will do."""
    job: SamplingJob


class Samples(Frozen):
    commit: Hash
    """The weights that were used."""
    completions: tuple[Completion, ...]


DESCRIBE = Method("describe", Nothing, Description, max_reply_bytes=_MIB)
GREET = Method("greet", Greeting, Greeting)
CENSUS = Method("census", CensusRequest, Census, max_reply_bytes=16 * _MIB)
COMMITS = Method("commits", CommitsRequest, Commits, max_reply_bytes=64 * _MIB, timeout_seconds=120, stall_seconds=10)
BLOB_INDEX = Method("blob-index", IndexRequest, Bytes, max_reply_bytes=16 * _MIB, timeout_seconds=120)
BLOB_CHUNK = Method("blob-chunk", ChunkRequest, Bytes, max_reply_bytes=2 * _MIB, timeout_seconds=120, stall_seconds=15)
LINE_UP = Method("line-up", Place, Suppliers, max_reply_bytes=64 * _KIB, timeout_seconds=5)
ROUND = Method("round", RoundPost, Nothing, max_request_bytes=16 * _MIB)
SAMPLE = Method("sample", SampleRequest, Samples, 16 * _MIB, 64 * _MIB, timeout_seconds=3600)
STATE = Method("state", Nothing, Bytes, max_reply_bytes=64 * _MIB, timeout_seconds=30)

"""The requests that one peer can make of another, with their limits."""

from dataclasses import dataclass, replace
from typing import Annotated, Any, Generic, Literal, Self, TypeVar

from pydantic import Field

from pulse_swarm.protocol.identity import PeerId
from pulse_swarm.protocol.messages import (
    Addresses,
    Attestation,
    BestRound,
    BlobRef,
    Commit,
    Contribution,
    Finality,
    HeldOutExamples,
    Manifest,
    Order,
    Plan,
    Role,
    RoundMessage,
    ShardSum,
    Snapshots,
    Status,
)
from pulse_swarm.protocol.peer_table import MAX_PEERS
from pulse_swarm.protocol.sampling import Completion, SamplingJob
from pulse_swarm.protocol.vitals import Vitals
from pulse_swarm.protocol.wire import Signed
from pulse_swarm.schema import Count, Frozen, Hash, Label, Many

# Of the requests below, and of what nodes must compute alike, such as the built-in rewards. Signed messages are
# stored, and so have a version of their own.
PROTOCOL_VERSION = 2

MAX_COMMITS_PER_REPLY = 64
MAX_ORDERS_PER_REPLY = 256
MAX_APPLICANTS = 32
PRIVATE_RUN = "the run is private"  # why `describe` is refused
CATCHING_UP = "it has just started, and is catching up with the run's peers"
_KIB, _MIB = 1 << 10, 1 << 20

Request = TypeVar("Request", bound=Frozen)
Reply = TypeVar("Reply", bound=Frozen)
Callers = Literal["anyone", "members", "trainers"]
"""Members are those who may sample. A method that anyone may call does its own checks."""


@dataclass(frozen=True)
class Method(Generic[Request, Reply]):
    name: str
    request: type[Request]
    reply: type[Reply]
    per_second: float = 1000
    """From one peer."""
    callers: Callers = "members"
    max_request_bytes: int = 16 * _KIB
    max_reply_bytes: int = 16 * _KIB
    timeout_seconds: float = 10.0
    stall_seconds: float | None = None
    """A reply that may take long to arrive is still given up when it has not begun after this long."""


class Nothing(Frozen):
    pass


class Description(Frozen):
    run: Signed[Manifest]
    head: Hash
    snapshots: Snapshots = ()
    best: Annotated[Many[BestRound], Field(max_length=2)] = ()
    """Of the whole history, and of its final rounds."""
    finality: Signed[Finality] | None = None
    is_restored: bool = False
    """Whether this is a bootstrap that was restored from a backup, and has not caught up yet."""


class Heartbeat(Frozen):
    status: Signed[Status]
    vitals: Vitals | None = None
    """Only bootstraps get them."""
    examples: HeldOutExamples | None = None
    duplicate: Signed[Status] | None = None
    """In a reply: the status of another process that runs under the caller's identity."""


class PeerListRequest(Frozen):
    roles: Annotated[Many[Role], Field(max_length=3)] = ()
    """Only the peers of these roles that are there now. With none given, all that were ever heard."""


class ListedPeer(Frozen):
    status: Signed[Status]
    seconds_ago: Annotated[float, Field(ge=0)]
    vitals: Vitals | None = None


class Applicant(Frozen):
    peer: PeerId
    role: Role
    name: Label


class PeerList(Frozen):
    peers: Annotated[Many[ListedPeer], Field(max_length=MAX_PEERS)]
    applicants: Annotated[Many[Applicant], Field(max_length=MAX_APPLICANTS)] = ()


class StateRequest(Frozen):
    last: Count | None = None
    """Of the history, only so many rounds."""


class CommitsRequest(Frozen):
    newest: Hash
    count: Annotated[int, Field(ge=1, le=MAX_COMMITS_PER_REPLY)]


class Commits(Frozen):
    commits: Annotated[Many[Signed[Commit]], Field(min_length=1, max_length=MAX_COMMITS_PER_REPLY)]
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


class TreeRequest(Frozen):
    """Asks for a place in the line along which a new patch is passed on."""

    patch: BlobRef
    addresses: Addresses


class TreeParent(Frozen):
    peer: PeerId
    addresses: Addresses


class TreeParents(Frozen):
    suppliers: Annotated[Many[TreeParent], Field(max_length=32)]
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
    completions: Many[Completion]


class AttestationRequest(Frozen):
    contribution: Hash
    challenge: Hash


class AttestationReply(Frozen):
    attestation: Signed[Attestation]


class OrdersRequest(Frozen):
    after: Hash | None
    """The digest of those that the caller has. If it is unknown, the reply starts from the first."""


class OrdersPage(Frozen):
    orders: Annotated[Many[Signed[Order]], Field(max_length=MAX_ORDERS_PER_REPLY)]
    more_after: Hash | None = None


class Application(Frozen):
    peer: PeerId
    """The caller, unless a bootstrap passes it on to the organiser's."""
    role: Role
    name: Label
    proof: Hash | None = None
    """That this peer has the invite. It is of no use to any other."""


class Verdict(Frozen):
    standing: Literal["admitted", "banned", "waiting", "wrong invite"]


_BULK: dict[str, Any] = {"timeout_seconds": 120}

APPLY = Method("apply", Application, Verdict, 20, "anyone", timeout_seconds=20)
DESCRIBE = Method("describe", Nothing, Description, 5, "anyone", max_reply_bytes=_MIB)
HEARTBEAT = Method("greet", Heartbeat, Heartbeat, 200, "anyone")
ORDERS = Method("orders", OrdersRequest, OrdersPage, 20, "anyone", max_reply_bytes=256 * _KIB)
PEER_LIST = Method("census", PeerListRequest, PeerList, 4, max_reply_bytes=16 * _MIB)
COMMITS = Method("commits", CommitsRequest, Commits, 10, max_reply_bytes=16 * _MIB, stall_seconds=10, **_BULK)
BLOB_INDEX = Method("blob-index", IndexRequest, Bytes, 1000, max_reply_bytes=16 * _MIB, **_BULK)
BLOB_CHUNK = Method("blob-chunk", ChunkRequest, Bytes, 2000, max_reply_bytes=2 * _MIB, stall_seconds=15, **_BULK)
JOIN_TREE = Method("line-up", TreeRequest, TreeParents, 50, max_reply_bytes=64 * _KIB, timeout_seconds=5)
STATE = Method("state", StateRequest, Bytes, 1, max_reply_bytes=64 * _MIB, timeout_seconds=30)
ROUND = Method("round", RoundPost, Nothing, 1000, "trainers", max_request_bytes=8 * _MIB)
ATTEST = Method("witness", AttestationRequest, AttestationReply, 20, "trainers", timeout_seconds=600)
SAMPLE = Method("sample", SampleRequest, Samples, 500, "trainers", max_request_bytes=16 * _MIB, timeout_seconds=3600)


def sampling_of(job: SamplingJob) -> Method[SampleRequest, Samples]:
    """The reply may be as large as this job can make it: a token and its log-prob take up to 14 bytes."""
    return replace(SAMPLE, max_reply_bytes=SAMPLE.max_reply_bytes + job.samples * (32 + 16 * job.max_tokens))

"""The RPC methods that one peer can call on another: their requests, replies and limits."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Annotated, Any, Generic, Literal, Self, TypeVar

from pydantic import Field

from pulse_swarm.protocol.group_records import MAX_GROUPS_READ, GroupFilter, GroupRecord
from pulse_swarm.protocol.identity import Identity, PeerId
from pulse_swarm.protocol.manifest import BlobRef, ConfigRef, Manifest
from pulse_swarm.protocol.messages import (
    Addresses,
    Attestation,
    BestRound,
    Commit,
    Contribution,
    Evaluation,
    Finality,
    HeldOutExamples,
    Order,
    Plan,
    Role,
    RoundMessage,
    ShardSum,
    Snapshots,
    Status,
    Voucher,
)
from pulse_swarm.protocol.peer_table import MAX_PEERS
from pulse_swarm.protocol.rate_limits import MAX_STREAMS
from pulse_swarm.protocol.reports import Vitals
from pulse_swarm.protocol.sampling import PackedCompletion, SamplingJob
from pulse_swarm.protocol.wire import Signed
from pulse_swarm.schema import Count, Frozen, Hash, Label, Many, Seconds

# Of the requests below, and of what nodes must compute alike, such as the built-in rewards. Signed messages are
# stored, and so have a version of their own.
PROTOCOL_VERSION = 6

MAX_COMMITS_PER_REPLY = 64
MAX_ORDERS_PER_REPLY = 256
MAX_APPLICANTS = 32
MAX_VOUCHERS = 8
MAX_SCORES_DESCRIBED = 8
PRIVATE_RUN = "the run is private"  # why `describe` is refused
NOT_ADMITTED = "only the organiser and admitted peers may read that"
CATCHING_UP = "it has just started, and is catching up with the run's peers"
_KIB, _MIB = 1 << 10, 1 << 20

Request = TypeVar("Request", bound=Frozen)
Reply = TypeVar("Reply", bound=Frozen)
Callers = Literal["anyone", "members", "trainers"]
"""Members are those who may sample. A method that anyone may call does its own checks."""


@dataclass(frozen=True)
class Method(Generic[Request, Reply]):
    """An RPC method: its name on the wire, its message types, who may call it, and its limits for one peer."""

    name: str
    request: type[Request]
    reply: type[Reply]
    per_second: float = 1000
    callers: Callers = "members"
    max_request_bytes: int = 16 * _KIB
    max_reply_bytes: int = 16 * _KIB
    timeout_seconds: float = 10.0
    stall_seconds: float | None = None
    """A reply that may take long to arrive is still given up when it has not begun after this long."""
    is_open_ended: bool = False
    """Whether the handler may work, outside the timeout, for as long as the caller stays. A hang-up cancels it."""
    at_once: int = MAX_STREAMS // 4
    """The requests that a caller has open with one peer. Others wait their turn."""


class Nothing(Frozen):
    """An empty request or reply."""


class Description(Frozen):
    """A run, and the replying peer's state in it. `best` is of its whole history, and then of its final rounds."""

    run: Signed[Manifest]
    head: Hash
    snapshots: Snapshots = ()
    best: Annotated[Many[BestRound], Field(max_length=2)] = ()
    finality: Signed[Finality] | None = None
    is_restored: bool = False
    """Whether this is a bootstrap that was restored from a backup, and has not caught up yet."""
    amendment: Signed[Order] | None = None
    """The latest, so that a volunteer is told of the run as it now is."""
    scores: Annotated[Many[Evaluation], Field(max_length=MAX_SCORES_DESCRIBED)] = ()
    """The latest of those that may be in no commit."""


class PatchesRequest(Frozen):
    """A request for the names of the patches that lead from the base model to a commit."""

    commit: Hash


class Patches(Frozen):
    """Those patches. If the peer lacks one, it says instead which rounds it has kept."""

    patches: Annotated[tuple[BlobRef, ...], Field(fail_fast=True)] | None
    kept: Label = ""


class Heartbeat(Frozen):
    """The request and the reply with which two peers exchange statuses. Only bootstraps are sent vitals."""

    status: Signed[Status]
    vitals: Vitals | None = None
    ready_in: Seconds = 0.0
    """How long a trainer expects to need until it has a round's steps."""
    examples: HeldOutExamples | None = None
    duplicate: Signed[Status] | None = None
    """In a reply: the status of another process that runs under the caller's identity."""


class PeerListRequest(Frozen):
    """A request for the live peers of some roles or, with no role given, for the whole peer table."""

    roles: Annotated[Many[Role], Field(max_length=3)] = ()


class ListedPeer(Frozen):
    """One entry of a peer list."""

    status: Signed[Status]
    seconds_ago: Annotated[float, Field(ge=0)]
    vitals: Vitals | None = None


class Applicant(Frozen):
    """A peer that waits for admission."""

    peer: PeerId
    role: Role
    name: Label


class PeerList(Frozen):
    """The peers that a node knows, and those that wait for admission."""

    peers: Annotated[Many[ListedPeer], Field(max_length=MAX_PEERS)]
    applicants: Annotated[Many[Applicant], Field(max_length=MAX_APPLICANTS)] = ()


class StateRequest(Frozen):
    """A request for the dashboard's JSON, with its whole history or the `last` rounds."""

    last: Count | None = None


class CommitsRequest(Frozen):
    """A request for a commit and its ancestors, `count` in all."""

    newest: Hash
    count: Annotated[int, Field(ge=1, le=MAX_COMMITS_PER_REPLY)]


class Commits(Frozen):
    """The commit that was asked for, then its parent, and so on."""

    commits: Annotated[Many[Signed[Commit]], Field(min_length=1, max_length=MAX_COMMITS_PER_REPLY)]


class IndexRequest(BlobRef):
    """A request for the hashes of a blob's chunks. With `wait`, the blob may still be on its way to the server."""

    wait: bool = False


class ChunkRequest(Frozen):
    """A request for one chunk of a blob, or for a piece of it where the link breaks before a whole one arrives."""

    blob: BlobRef
    chunk: Count
    wait: bool = False
    start: Count = 0
    length: Count | None = None


class TreeRequest(Frozen):
    """A request to join the broadcast tree of a new patch."""

    patch: BlobRef
    addresses: Addresses


class TreeParent(Frozen):
    """A node of a broadcast tree."""

    peer: PeerId
    addresses: Addresses


class TreeParents(Frozen):
    """The caller's ancestors in a broadcast tree, its parent first. The root, which replies, is left out."""

    parents: Annotated[Many[TreeParent], Field(max_length=32)]


class Bytes(Frozen):
    """A reply of plain bytes."""

    data: bytes


class RoundPost(Frozen):
    """The envelope of one message of a round."""

    contribution: Signed[Contribution] | None = None
    plan: Signed[Plan] | None = None
    sum: Signed[ShardSum] | None = None

    @classmethod
    def of(cls, message: RoundMessage) -> Self:
        name = {Contribution: "contribution", Plan: "plan", ShardSum: "sum"}[type(message.body)]
        return cls.model_validate({name: message})

    def messages(self) -> list[RoundMessage]:
        return [message for message in (self.contribution, self.plan, self.sum) if message]


class SampleRequest(Frozen):
    """A trainer's request that a rollout node sample one turn of a group, with the weights of `round` or later."""

    run: Hash
    round: Count
    jobs: Annotated[Many[SamplingJob], Field(min_length=1, max_length=1024)]
    """One for a prompt's whole group, or one for each episode that goes on."""
    config: ConfigRef | None = None
    """The config whose limits the jobs keep to."""


class Samples(Frozen):
    """A rollout node's completions, and the commit whose weights it used."""

    commit: Hash
    completions: Many[PackedCompletion]


class AttestationRequest(Frozen):
    """A proposer's request for the linear sketches of a contribution under a challenge."""

    contribution: Hash
    challenge: Hash


class AttestationReply(Frozen):
    """A contributor's signed linear sketches."""

    attestation: Signed[Attestation]


class OrdersRequest(Frozen):
    """A request for the orders after the caller's digest, or for all if that digest is unknown."""

    after: Hash | None


class OrdersPage(Frozen):
    """Some orders, and the digest to ask after if there are more."""

    orders: Annotated[Many[Signed[Order]], Field(max_length=MAX_ORDERS_PER_REPLY)]
    more_after: Hash | None = None


class Application(Frozen):
    """A request for admission, with proof of the invite if `peer` has one. Another bootstrap may forward it."""

    peer: PeerId
    role: Role
    name: Label
    proof: Hash | None = None


class Verdict(Frozen):
    """The answer to an application."""

    standing: Literal["admitted", "banned", "waiting", "wrong invite"]


@dataclass(frozen=True)
class Credentials:
    """The keys, or the invite, with which a command shows that its user is admitted. Neither is ever sent."""

    keys: Sequence[Identity] = ()
    invite: str | None = field(default=None, repr=False)


class ReaderRequest(Frozen):
    """A request to read the run as an admitted peer may, on such a peer's voucher or with proof of the invite."""

    vouchers: Annotated[Many[Signed[Voucher]], Field(max_length=MAX_VOUCHERS)] = ()
    proof: Hash | None = None


class Groups(Frozen):
    """Training groups, the latest first."""

    groups: Annotated[Many[GroupRecord], Field(max_length=MAX_GROUPS_READ)]


_BULK: dict[str, Any] = {"timeout_seconds": 120}

APPLY = Method("apply", Application, Verdict, 20, "anyone", timeout_seconds=20)
DESCRIBE = Method("describe", Nothing, Description, 5, "anyone", max_reply_bytes=_MIB)
HEARTBEAT = Method("greet", Heartbeat, Heartbeat, 200, "anyone")  # older nodes call this, and are told to upgrade
ORDERS = Method("orders", OrdersRequest, OrdersPage, 20, "anyone", max_reply_bytes=_MIB)
PATCHES = Method("patches", PatchesRequest, Patches, 2, max_reply_bytes=_MIB)
PEER_LIST = Method("peer-list", PeerListRequest, PeerList, 4, max_reply_bytes=16 * _MIB)
COMMITS = Method("commits", CommitsRequest, Commits, 10, max_reply_bytes=16 * _MIB, stall_seconds=10, **_BULK)
BLOB_INDEX = Method("blob-index", IndexRequest, Bytes, 1000, max_reply_bytes=16 * _MIB, **_BULK)
BLOB_CHUNK = Method("blob-chunk", ChunkRequest, Bytes, 2000, max_reply_bytes=2 * _MIB, stall_seconds=15, **_BULK)
JOIN_TREE = Method("join-tree", TreeRequest, TreeParents, 50, max_reply_bytes=64 * _KIB, timeout_seconds=5)
STATE = Method("state", StateRequest, Bytes, 1, max_reply_bytes=64 * _MIB, timeout_seconds=30)
READ_AS = Method("read-as", ReaderRequest, Nothing, 2, "anyone")
POST_GROUP = Method("post-group", GroupRecord, Nothing, 20, "trainers", max_request_bytes=256 * _KIB, at_once=2)
READ_GROUPS = Method("read-groups", GroupFilter, Groups, 2, "anyone", max_reply_bytes=9 * _MIB, timeout_seconds=30)
ROUND = Method("round", RoundPost, Nothing, 1000, "trainers", max_request_bytes=8 * _MIB)
ATTEST = Method("attest", AttestationRequest, AttestationReply, 20, "trainers", timeout_seconds=600)
_LONG: dict[str, Any] = {"timeout_seconds": 600, "is_open_ended": True, "at_once": MAX_STREAMS // 2}
SAMPLE = Method("sample", SampleRequest, Samples, 1000, "trainers", max_request_bytes=4 * _MIB, **_LONG)


def sampling_of(*jobs: SamplingJob) -> Method[SampleRequest, Samples]:
    """Returns `SAMPLE` with room for these jobs' reply: a token and its log-prob take 8 bytes."""
    room = sum(job.samples * (32 + 8 * job.max_tokens) for job in jobs)
    return replace(SAMPLE, max_reply_bytes=SAMPLE.max_reply_bytes + room)

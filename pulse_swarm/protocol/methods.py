"""The requests that one peer can make of another, with their limits."""

from dataclasses import dataclass
from typing import Annotated, Generic, Self, TypeVar

from pydantic import Field

from pulse_swarm.protocol.messages import BlobRef, Commit, Contribution, Manifest, Plan, RoundMessage, ShardSum, Status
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


class Nothing(Frozen):
    pass


class Description(Frozen):
    run: Signed[Manifest]
    head: Hash


class Greeting(Frozen):
    status: Signed[Status]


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


class ChunkRequest(Frozen):
    blob: BlobRef
    chunk: Count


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
CENSUS = Method("census", Nothing, Census, max_reply_bytes=16 * _MIB)
COMMITS = Method("commits", CommitsRequest, Commits, max_reply_bytes=64 * _MIB, timeout_seconds=60)
BLOB_INDEX = Method("blob-index", BlobRef, Bytes, max_reply_bytes=16 * _MIB, timeout_seconds=120)
BLOB_CHUNK = Method("blob-chunk", ChunkRequest, Bytes, max_reply_bytes=2 * _MIB, timeout_seconds=120)
ROUND = Method("round", RoundPost, Nothing, max_request_bytes=16 * _MIB)
SAMPLE = Method("sample", SampleRequest, Samples, 16 * _MIB, 64 * _MIB, timeout_seconds=3600)
STATE = Method("state", Nothing, Bytes, max_reply_bytes=64 * _MIB, timeout_seconds=30)

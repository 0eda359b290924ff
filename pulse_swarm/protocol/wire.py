"""The encoding of messages as bytes, and the signed envelopes around them. See docs/protocol.md."""

from typing import Any, ClassVar, Final, Generic, TypeVar, get_args

import msgpack
from blake3 import blake3
from pydantic import GetCoreSchemaHandler, ValidationError
from pydantic_core import CoreSchema, core_schema

from pulse_swarm.errors import PeerError
from pulse_swarm.protocol.identity import Identity, PeerId, is_signed_by
from pulse_swarm.safe_msgpack import unpack
from pulse_swarm.schema import Frozen, first_problem

SIGNED_FORMAT = 1


class Signable(Frozen):
    """A message that can be signed."""

    TAG: ClassVar[str]
    """Names the kind in its signature, which then fits no other kind. Stored runs depend on it: never change it."""


Message = TypeVar("Message", bound=Frozen)
Kind = TypeVar("Kind", bound=Signable)
Body = TypeVar("Body", bound=Signable, covariant=True)


def encode(message: Frozen) -> bytes:
    return bytes(msgpack.packb(message.model_dump(by_alias=True)))


def decode(kind: type[Message], data: bytes) -> Message:
    try:
        return kind.model_validate(unpack(data))
    except ValidationError as error:
        raise PeerError(f"invalid {kind.__name__}: {first_problem(error)}") from None
    except ValueError as error:
        raise PeerError(f"invalid {kind.__name__}: {error}") from None


class Signed(Generic[Body]):
    """A message whose signature has been checked. It travels on as the very bytes that its author made.

    It must not become a dataclass: pydantic reads a generic one field by field, and would check no signature.
    """

    __slots__ = ("author", "body", "id", "raw")

    def __init__(self, id: str, author: str, body: Body, raw: bytes) -> None:
        self.id: Final = id
        self.author: Final = author
        self.body: Final = body
        self.raw: Final = raw

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Signed) and other.id == self.id

    def __hash__(self) -> int:
        return hash(self.id)

    def __repr__(self) -> str:
        return f"<{type(self.body).__name__} {self.id[:12]} by {self.author}>"

    @classmethod
    def __get_pydantic_core_schema__(cls, source: Any, _handler: GetCoreSchemaHandler) -> CoreSchema:
        """Makes a signed message inside another a byte string, which is verified when it is read."""
        (kind,) = get_args(source)

        def read(value: object) -> Signed[Signable]:
            if isinstance(value, Signed) and isinstance(value.body, kind):
                return value
            if not isinstance(value, bytes):
                raise ValueError("a signed message must be a byte string")
            return verify(kind, value)

        write = core_schema.plain_serializer_function_ser_schema(lambda signed: signed.raw)
        return core_schema.no_info_plain_validator_function(read, serialization=write)


class _Envelope(Frozen):
    version: int
    author: PeerId
    body: bytes
    signature: bytes


def sign(identity: Identity, body: Kind) -> Signed[Kind]:
    encoded = encode(body)
    digest = _digest(type(body), identity.peer_id, encoded)
    envelope = _Envelope(version=SIGNED_FORMAT, author=identity.peer_id, body=encoded, signature=identity.sign(digest))
    return Signed(digest.hex(), identity.peer_id, body, encode(envelope))


def verify(kind: type[Kind], raw: bytes) -> Signed[Kind]:
    envelope = decode(_Envelope, raw)
    if envelope.version != SIGNED_FORMAT:
        raise PeerError(f"a signed message of version {envelope.version}; this release reads {SIGNED_FORMAT}")
    digest = _digest(kind, envelope.author, envelope.body)
    if not is_signed_by(envelope.author, digest, envelope.signature):
        raise PeerError(f"a {kind.__name__} with a wrong signature")
    return Signed(digest.hex(), envelope.author, decode(kind, envelope.body), raw)


def _digest(kind: type[Signable], author: str, body: bytes) -> bytes:
    context = f"pulse-swarm {kind.TAG} v{SIGNED_FORMAT}"
    return blake3(author.encode() + body, derive_key_context=context).digest()

"""Ed25519 keys and the libp2p peer ids made from them. An id holds its public key, so it can check a signature."""

from typing import Annotated, Self

import base58
from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey
from pydantic import Field

PEER_ID_PATTERN = r"12D3KooW[1-9A-HJ-NP-Za-km-z]{44}"
PeerId = Annotated[str, Field(pattern=f"^{PEER_ID_PATTERN}$")]

# libp2p's protobuf framing of an Ed25519 private key, and of a public key inside an identity multihash.
_KEY_FILE_PREFIX = bytes.fromhex("08011240")
_PEER_ID_PREFIX = bytes.fromhex("002408011220")


class Identity:
    """An Ed25519 private key, and its peer id."""

    def __init__(self, seed: bytes) -> None:
        self._key = Ed25519PrivateKey.from_private_bytes(seed)
        self._public = self._key.public_key().public_bytes_raw()
        self.peer_id = base58.b58encode(_PEER_ID_PREFIX + self._public).decode()

    @classmethod
    def generate(cls) -> Self:
        return cls(Ed25519PrivateKey.generate().private_bytes_raw())

    @classmethod
    def from_key_file(cls, content: bytes) -> Self:
        identity = cls(content[len(_KEY_FILE_PREFIX) :][:32])
        if identity.key_file() != content:
            raise ValueError("not a libp2p Ed25519 key")
        return identity

    def key_file(self) -> bytes:
        return _KEY_FILE_PREFIX + self._key.private_bytes_raw() + self._public

    def sign(self, message: bytes) -> bytes:
        return self._key.sign(message)


def is_signed_by(peer_id: str, message: bytes, signature: bytes) -> bool:
    try:
        multihash = base58.b58decode(peer_id)
        Ed25519PublicKey.from_public_bytes(multihash[len(_PEER_ID_PREFIX) :]).verify(signature, message)
    except (ValueError, InvalidSignature):
        return False
    return multihash.startswith(_PEER_ID_PREFIX)

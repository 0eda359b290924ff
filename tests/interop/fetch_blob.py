"""A stranger's client, written from docs/protocol.md with PyPI's libp2p. It imports nothing of pulse-swarm's.

Usage: fetch_blob.py ADDRESS OUT. It fetches and checks the manifest and the base model, and prints the run's id.
"""

import re
import sys
from pathlib import Path

import base58
import msgpack
import multiaddr
import trio
from blake3 import blake3
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PublicKey
from libp2p import new_host
from libp2p.crypto.ed25519 import create_new_key_pair
from libp2p.peer.peerinfo import info_from_p2p_addr

VERSION = re.search(r"protocol version (\d+)", (Path(__file__).parents[2] / "docs/protocol.md").read_text())[1]
CHUNK_BYTES = 1 << 20
PATIENCE_SECONDS = 120


async def read_exactly(stream, length):
    data = b""
    while len(data) < length:
        data += await stream.read(length - len(data))
    return data


async def call(host, peer, method, request):
    stream, message = await host.new_stream(peer, [f"/pulse-swarm/{VERSION}/{method}"]), msgpack.packb(request)
    await stream.write(len(message).to_bytes(4, "big") + message)
    reply = await read_exactly(stream, int.from_bytes(await read_exactly(stream, 4), "big"))
    await stream.close()
    if reply[0]:
        sys.exit(f"{method} was refused: {reply[1:].decode()}")
    return msgpack.unpackb(reply[1:])


def opened(signed, kind):
    """The id and the body of a signed message. It raises if the signature is wrong."""
    envelope = msgpack.unpackb(signed)
    covered = envelope["author"].encode() + envelope["body"]
    digest = blake3(covered, derive_key_context=f"pulse-swarm {kind} v1").digest()
    Ed25519PublicKey.from_public_bytes(base58.b58decode(envelope["author"])[-32:]).verify(envelope["signature"], digest)
    return digest.hex(), msgpack.unpackb(envelope["body"])


async def fetch(host, peer, blob):
    index = (await call(host, peer, "blob-index", blob))["data"]
    covered = blob["size"].to_bytes(8, "little") + index
    assert blake3(covered, derive_key_context="pulse-swarm blob v1").hexdigest() == blob["hash"], "a wrong index"
    content = b""
    for number in range(-(-blob["size"] // CHUNK_BYTES)):
        chunk = (await call(host, peer, "blob-chunk", {"blob": blob, "chunk": number}))["data"]
        assert blake3(chunk).digest() == index[32 * number : 32 * (number + 1)], "a wrong chunk"
        content += chunk
    return content


async def main(address, out):
    host, node = new_host(key_pair=create_new_key_pair()), info_from_p2p_addr(multiaddr.Multiaddr(address))
    with trio.fail_after(PATIENCE_SECONDS):
        async with host.run(listen_addrs=[]):
            await host.connect(node)
            run, manifest = opened((await call(host, node.peer_id, "describe", {}))["run"], "Manifest")
            Path(out).write_bytes(await fetch(host, node.peer_id, manifest["model_files"]["model.safetensors"]))
    print(run)


if __name__ == "__main__":
    trio.run(main, *sys.argv[1:])

"""Each parser, with a way to make its next input. It may raise only what says that the peer is at fault."""

import asyncio
import io
import struct
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache, partial

import msgpack
import torch
from blake3 import blake3
from hivemind.dht.validation import DHTRecord

import pulse_kernels
from fuzzing.mutations import blindly, spoilt
from pulse_swarm import PatchError, Publisher, Replica
from pulse_swarm.errors import PeerError, UnavailableError
from pulse_swarm.loco.rules import gate_rule
from pulse_swarm.loco.shards import decode_shard, encode_shard
from pulse_swarm.loco.snapshot import read_state, write_state
from pulse_swarm.net import relay
from pulse_swarm.net.address import endpoints_in
from pulse_swarm.net.dht import OwnerSigned
from pulse_swarm.net.frames import read_frame
from pulse_swarm.net.hivemind_patches import dht_time
from pulse_swarm.protocol import messages, methods, wire
from pulse_swarm.protocol.identity import is_signed_by
from pulse_swarm.verify import sums as verify_sums
from support.messages import AUTHORS, EXCHANGES
from support.runs import digest, identity, settings_with

KINDS = [kind for kind in vars(messages).values() if hasattr(kind, "TAG")]


@dataclass(frozen=True)
class Parser:
    make: Callable
    """Gets a `Random`."""
    read: Callable
    refusals: tuple = (PeerError,)


@lru_cache(1024)
def kind_of(author, body, signature):
    return next(kind for kind in KINDS if is_signed_by(author, wire._digest(kind, author, body), signature))


def resign(raw, change, keys=AUTHORS):
    envelope = msgpack.unpackb(raw)
    if (author := envelope["author"]) not in keys:
        return raw
    kind, body = kind_of(author, envelope["body"], envelope["signature"]), change(envelope["body"])
    return msgpack.packb(envelope | {"body": body, "signature": keys[author].sign(wire._digest(kind, author, body))})


def message_parsers():
    examples = {}
    for method, request, reply in EXCHANGES:
        for message, kind in ((request, method.request), (reply, method.reply)):
            examples.setdefault(kind, []).append(wire.encode(message))
    assert {method.name for method, _, _ in EXCHANGES} == {
        method.name for method in vars(methods).values() if isinstance(method, methods.Method)
    }
    return {
        kind.__name__: Parser(
            lambda random, valid=valid: spoilt(random.choice(valid), random, resign), partial(wire.decode, kind)
        )
        for kind, valid in examples.items()
    }


def shard_parser(mode):
    theta, rule = torch.randn(700) / 50, gate_rule(settings_with(exchange=mode, learning_rate=1e-5))
    valid = encode_shard(pulse_kernels.gate(theta, theta + torch.randn(700) / 2e4, torch.zeros(700), rule), theta, mode)

    def make(random):
        if mode != "packed" or random.random() < 0.2:
            return blindly(valid, random)
        block = blindly(valid[24:], random)  # under a right header and length, so that the range decoder gets it
        return valid[:20] + struct.pack("<I", len(block)) + block

    def read(data):
        entries = decode_shard(data, theta, mode)
        verify_sums.sketch_of(entries, digest())
        verify_sums.check_part(entries, theta, rule)

    return Parser(make, read)


def spoilt_patch(valid, random):
    """Nearly always under a right checksum, and with lengths that add up."""
    length = int.from_bytes(valid[-36:-32], "little")
    blocks, directory = valid[10 : -36 - length], valid[-36 - length : -36]
    if random.random() < 0.05:
        return blindly(valid, random)
    if random.random() < 0.5:
        blocks = blindly(blocks, random)[: len(blocks)].ljust(len(blocks), b"\0")
    else:
        directory = spoilt(directory, random, resign)
    body = valid[:10] + blocks + directory + struct.pack("<I", len(directory))
    return body + blake3(body).digest()


def patch_parser(codec):
    old = {f"layer.{number}": torch.randn(300).bfloat16() for number in range(2)}
    new = {name: torch.where(torch.rand(300) < 0.1, tensor * 1.01, tensor) for name, tensor in old.items()}
    valid = Publisher(old, codec=codec).publish(new)
    return Parser(
        partial(spoilt_patch, valid),
        lambda data: Replica({name: tensor.clone() for name, tensor in old.items()}).apply(data),
        (PatchError,),
    )


def snapshot_parser():
    base, valid = torch.randn(500).bfloat16(), io.BytesIO()
    moved = torch.randn(500) * (torch.rand(500) < 0.1) / 1000
    write_state(base, base.float() + moved, moved, valid.write)
    read = lambda data: read_state(data, base.float(), torch.zeros(500))  # noqa: E731
    return Parser(partial(spoilt_patch, valid.getvalue()), read, (PatchError,))


def frame_parser():
    loop = asyncio.new_event_loop()

    def read(data):
        reader = asyncio.StreamReader(loop=loop)
        reader.feed_data(data)
        reader.feed_eof()
        assert len(loop.run_until_complete(read_frame(reader, 100, 1))) <= 100

    return Parser(partial(blindly, (20).to_bytes(4, "big") + bytes(20)), read, (PeerError, EOFError))


def record_parser():
    owner = identity("owner")
    validator, parts = OwnerSigned(owner), [msgpack.packb(owner.peer_id), msgpack.packb(["/ip4/127.0.0.1/tcp/1"])]

    def make(random):
        subkey, value = (spoilt(part, random, resign) if random.random() < 0.5 else part for part in parts)
        expiry = random.choice([*[dht_time() + 60] * 8, float("nan"), float("inf"), -1.0])
        return DHTRecord(b"key", subkey, validator.sign_value(DHTRecord(b"key", subkey, value, expiry)), expiry)

    def read(record):
        if not validator.validate(record):
            raise PeerError

    return Parser(make, read)


def address_parser():
    valid = [b"/ip4/192.168.1.5/tcp/1", b"/ip6/::ffff:10.0.0.1/tcp/31337", b"/dns4/swarm.example.org/tcp/443"]

    def read(text):
        if not [endpoint.is_special for endpoint in endpoints_in([text])]:
            raise PeerError

    return Parser(lambda random: blindly(random.choice(valid), random).decode(errors="replace"), read)


def all_parsers():
    torch.manual_seed(0)
    granted = bytes.fromhex("08021a0608aabbccdd0622060878108080082864")
    return {
        **message_parsers(),
        **{f"{mode} shard": shard_parser(mode) for mode in ("packed", "exact", "dense")},
        **{f"{codec} patch": patch_parser(codec) for codec in ("compact", "fast")},
        "snapshot": snapshot_parser(),
        "frame": frame_parser(),
        "DHT record": record_parser(),
        "address": address_parser(),
        "relay reply": Parser(partial(blindly, granted), relay.read_reservation, (UnavailableError,)),
    }

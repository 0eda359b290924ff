"""The shard codec: round trips, sizes and malformed shards."""

import struct
from contextlib import suppress

import numpy as np
import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st

import pulse_kernels
from pulse_kernels import Gate, Sparse, entropy_coder
from pulse_swarm.errors import DamageError, PeerError
from pulse_swarm.loco.local_copies import decode_local_copy, encode_local_copy
from pulse_swarm.loco.shards import BLOCK_ELEMENTS, BadShardError, decode_shard, encode_shard, header_of
from support.outer import outer_of
from support.runs import settings_with
from support.tensors import random_tensor

MODES = ["packed", "exact", "dense"]
HEADER_BYTES = 20


@given(st.integers(0, 3000), st.sampled_from([0, 0.01, 1]), st.integers(0, 31), st.integers(0, 2**32))
@example(2 * BLOCK_ELEMENTS + 7, 0.01, 28, 0)
def test_packed_entries_round_trip(size, density, shift, seed):
    torch.manual_seed(seed)
    theta, indices = random_tensor([size], torch.float32), (torch.rand(size) < density).nonzero().flatten()
    values = random_tensor(indices.shape, torch.int32) >> shift | 1
    shard = encode_shard(Sparse(indices, values), theta, "packed")
    local_copy = encode_local_copy(Sparse(indices, values), shard, size, "packed")
    for decoded in (decode_shard(shard, theta, "packed"), decode_local_copy(local_copy, size, "packed")):
        assert torch.equal(decoded.indices, indices)
        assert torch.equal(decoded.values, values)


@given(st.integers(0, 20), st.binary(max_size=40))
def test_any_local_copy_is_refused_or_in_range(count, body):
    with suppress(DamageError):
        indices, _ = decode_local_copy(header_of("varint", 70) + struct.pack("<Q", count) + body, 70, "packed")
        assert indices.tolist() == sorted(set(indices.tolist()) & set(range(70)))


def test_packed_is_far_smaller_than_exact():
    theta = (torch.randn(BLOCK_ELEMENTS) * 0.1).bfloat16().float()
    local = theta - torch.randn_like(theta) * 4e-6
    packed, exact = (
        encode_shard(pulse_kernels.gate(theta, local, torch.zeros_like(theta), Gate(1e-5, quantum)), theta, mode)
        for mode, quantum in (("packed", 2.0**-20), ("exact", None))
    )
    assert len(packed) < len(exact) / 4


@pytest.mark.parametrize("mode", MODES)
def test_a_bad_shard_is_refused_and_traced_to_its_sender(mode):
    theta = torch.randn(10)
    values = torch.tensor([-(2**30), 2**30], dtype=torch.int32 if mode == "packed" else torch.float32)
    good = encode_shard(Sparse(torch.tensor([1, 9]), values), theta, mode)
    assert torch.equal(decode_shard(good, theta, mode).values, values)
    other_mode = encode_shard(Sparse(torch.tensor([1]), torch.ones(1)), theta, "exact" if mode == "dense" else "dense")
    other_size = encode_shard(Sparse(torch.tensor([1, 10]), values), torch.randn(11), mode)
    outer = outer_of({"w": theta}, settings_with(exchange=mode, shards=1))
    honest = outer.compress(theta + 1, 1)[0].shard
    for bad in (good[:-1], good + b"x", good[:HEADER_BYTES], b"", other_mode, other_size):
        with pytest.raises(BadShardError) as refusal:
            outer.reduce(0, [honest, bad], [1, 1])
        assert refusal.value.position == 1


@given(st.sampled_from(MODES), st.binary(max_size=300))
def test_any_body_is_refused_or_in_range(mode, body):
    theta = torch.linspace(-1, 1, 70)
    nothing = Sparse(torch.zeros(0, dtype=torch.int64), torch.zeros(0))
    header = encode_shard(nothing, theta, mode)[:HEADER_BYTES]
    try:
        indices, values = decode_shard(header + struct.pack("<I", len(body)) + body, theta, mode)
    except PeerError:
        return
    assert indices.tolist() == sorted(set(indices.tolist()) & set(range(70)))
    assert values.isfinite().all()


def test_a_value_beyond_32_bits_is_refused():
    theta = torch.zeros(1)
    header = encode_shard(Sparse(torch.tensor([0]), torch.ones(1, dtype=torch.int32)), theta, "packed")[:HEADER_BYTES]
    classes = entropy_coder.exponents(np.zeros(1, np.int32), 23, 8)
    block = entropy_coder.encode(classes, np.array([0]), np.array([2**31]), 99)
    with pytest.raises(PeerError, match="32 bits"):
        decode_shard(header + struct.pack("<I", len(block)) + block, theta, "packed")


@pytest.mark.parametrize("mode", ["exact", "dense"])
def test_nan_is_refused(mode):
    theta = torch.ones(1)
    with pytest.raises(PeerError, match="NaN"):
        decode_shard(encode_shard(Sparse(torch.tensor([0]), torch.tensor([torch.nan])), theta, mode), theta, mode)

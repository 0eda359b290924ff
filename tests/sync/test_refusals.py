"""A patch that is wrong in any way raises `PatchError`, and leaves the weights as they were."""

import struct

import msgpack
import pytest
import torch
from blake3 import blake3
from hypothesis import given
from hypothesis import strategies as st

from pulse_swarm import PatchError, Publisher, Replica, weights_hash
from support.tensors import cloned, next_version, same_state


def example(codec="compact"):
    """Returns old weights, new weights and their patch, which has a coded, a raw, an empty and a shared block."""
    torch.manual_seed(0)
    old = {"a": torch.randn(20, 30).bfloat16(), "b.0": torch.randn(7), "b.1": torch.randn(7)}
    new = next_version(old) | {"b.0": torch.randn(7), "b.1": old["b.1"].clone()}
    old["tied"], new["tied"] = old["a"], new["a"]
    return cloned(old), new, Publisher(old, codec=codec).publish(new)


@pytest.fixture(params=["compact", "fast"])
def case(request):
    return example(request.param)


def assert_refused(state, patch, reason=None):
    before = cloned(state)
    replica = Replica(state)
    with pytest.raises(PatchError, match=reason):
        replica.apply(patch)
    assert same_state(state, before)
    assert replica.hash == weights_hash(before)


def assert_refused_or_right(old, new, patch):
    held = cloned(old)
    try:
        Replica(held).apply(patch)
    except PatchError:
        assert same_state(held, old)
    else:
        assert same_state(held, new)


def with_checksum(body):
    return bytes(body) + blake3(bytes(body)).digest()


def parts(patch):
    (length,) = struct.unpack("<I", patch[-36:-32])
    return patch[: -36 - length], msgpack.unpackb(patch[-36 - length : -36])


def edited(patch, front=None, **changes):
    start, directory = parts(patch)
    packed = msgpack.packb(directory | changes)
    return with_checksum((front or start) + packed + struct.pack("<I", len(packed)))


@pytest.mark.parametrize("other", [{"c": torch.zeros(1)}, {"b.1": torch.zeros(8)}, {"b.1": torch.zeros(7).half()}])
def test_another_layout_is_refused_by_name(other):
    old, new, patch = example()
    publisher, name = Publisher(old), repr(next(iter(other)))
    with pytest.raises(PatchError, match=name):
        publisher.publish(old | other)
    assert_refused(old | other, patch, name)
    assert_refused(old, Publisher(old | other).publish(old | other), name)
    Replica(old).apply(publisher.publish(new))


def test_a_patch_for_other_weights_is_refused(case):
    old, new, patch = case
    assert_refused(next_version(old), patch, "is for weights")
    assert_refused(new, patch, "applied already")


def test_every_cut_and_every_flipped_byte_is_refused(case):
    old, _, patch = case
    for place in range(len(patch)):
        assert_refused(old, patch[:place])
        assert_refused(old, patch[:place] + bytes([patch[place] ^ 1]) + patch[place + 1 :])
    assert_refused(old, patch + b"\0")


def test_a_later_format_asks_for_an_upgrade(case):
    old, _, patch = case
    assert_refused(old, with_checksum(patch[:8] + b"\x02" + patch[9:-32]), "version 2.*upgrade")
    assert_refused(old, edited(patch, codec="newer"), "later release")


def test_a_wrong_result_hash_rolls_the_patch_back(case):
    old, _, patch = case
    assert_refused(old, edited(patch, result=bytes(32)), "promises")


def test_an_outside_write_to_the_weights_is_detected(case):
    old, _, patch = case
    replica = Replica(old)
    old["b.1"][0] += 1
    with pytest.raises(PatchError):
        replica.apply(patch)


@pytest.mark.parametrize(
    "changes",
    [
        {"blocks": [2**62, 0, 0]},
        {"blocks": []},
        {"twins": [[3, 1]]},
        {"twins": [[3, 2**62]]},
        {"twins": []},
        {"tensors": [["a", [], "", "bfloat16", [2**62] * 64]]},
        {"tensors": [["x" * 10**6, list(range(10**5)), "", "bfloat16", [1]]]},
        {"tensors": [["a", [], "", "load", [20, 30]]]},
    ],
    ids=range(8),
)
def test_an_invalid_directory_is_refused(case, changes):
    old, _, patch = case
    assert_refused(old, edited(patch, **changes))
    assert_refused(old, with_checksum(patch[:-36] + b"\xff" * 4), "directory")


def test_a_block_longer_than_its_chunk_is_refused(case):
    old, _, patch = case
    assert_refused(old, edited(patch, patch[:10] + bytes(29), blocks=[0, 29, 0]), "past the end of tensor 'b.0'")


def test_every_corrupt_byte_under_a_valid_checksum_is_refused_or_harmless(case):
    old, new, patch = case
    for place in range(len(patch) - 32):
        body = bytearray(patch[:-32])
        body[place] ^= int(torch.randint(1, 256, ()))
        assert_refused_or_right(old, new, with_checksum(body))


anything = st.recursive(
    st.none() | st.integers(-1, 2**64 - 1) | st.integers(0, 30) | st.text(max_size=4) | st.binary(max_size=33), st.lists
)


@given(st.sampled_from(["compact", "fast"]), st.binary(max_size=1200), st.integers(0, 700), st.data())
def test_random_blocks_and_directories_are_refused_or_harmless(codec, noise, count, data):
    old, new, patch = example(codec)
    front, directory = parts(patch)
    first, *others = directory["blocks"]
    for block in (noise, (struct.pack("<I", count) + noise)[:1200]):
        forged = edited(patch, front[:10] + block + front[10 + first :], blocks=[len(block), *others])
        assert_refused_or_right(old, new, forged)
    key = data.draw(st.sampled_from(sorted(directory)))
    assert_refused_or_right(old, new, edited(patch, **{key: data.draw(anything)}))


def test_a_tensor_that_only_looks_tied_is_refused():
    old = {"embed": torch.randn(4), "head": torch.randn(4)}
    assert_refused({"embed": old["embed"]}, Publisher(old).publish(old), "'head' that they lack")
    tied = dict.fromkeys(old, old["embed"])
    untying = Publisher(tied).publish(next_version(tied, 1))
    assert_refused(tied, untying, "are tied here, but differ in the patch")
    assert_refused({"embed": old["embed"]}, untying, "'head' is in the patch, but not in these weights")


@pytest.mark.parametrize("prefix", ["x", "x" * 10**6], ids=["many", "long"])
def test_too_many_or_too_long_tied_names_are_refused(case, prefix):
    old, _, patch = case
    tensors = [*parts(patch)[1]["tensors"], [prefix, list(range(10**5)), "", "float32", [7]]]
    assert_refused(old, edited(patch, tensors=tensors), "not in these weights")

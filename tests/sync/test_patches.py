from dataclasses import replace

import pytest
import torch
from blake3 import blake3
from hypothesis import given
from hypothesis import strategies as st

from pulse_swarm import PatchError, Publisher, Replica, weights_hash
from pulse_swarm.sync.patch import Block, Patch
from pulse_swarm.sync.tensors import CHUNK_BYTES
from support.tensors import cloned, same_state

DTYPES = [torch.bfloat16, torch.float16, torch.float32, torch.float64, torch.float8_e4m3fn, torch.int64, torch.uint8]


def random_tensor(shape, dtype):
    """Random bits, so NaN payloads, infinities, denormals and -0.0 all turn up."""
    count = torch.Size(shape).numel()
    return torch.randint(0, 256, (count + 1, dtype.itemsize), dtype=torch.uint8).view(dtype)[:count].reshape(shape)


def mutated(tensor, density):
    raw = tensor.reshape(-1).clone(memory_format=torch.contiguous_format)
    if raw.numel():
        octets = raw.view(torch.uint8)
        octets ^= torch.randint_like(octets, 256) * (torch.rand(octets.shape) < density)
    return raw.view(tensor.shape)


def next_version(state, density=0.05):
    return {name: mutated(tensor, density) for name, tensor in state.items()}


@pytest.fixture
def old():
    return {"a": torch.randn(20, 30).bfloat16(), "b": torch.randn(7)}


@pytest.fixture
def patch(old):
    return Publisher(old).publish(next_version(old))


def assert_refused(state, patch, reason=None):
    before = cloned(state)
    replica = Replica(state)
    with pytest.raises(PatchError, match=reason):
        replica.apply(patch)
    assert same_state(state, before)
    assert replica.hash == weights_hash(before)


def resealed(body):
    return bytes(body) + blake3(bytes(body)).digest()


layouts = st.dictionaries(
    st.text(max_size=4), st.tuples(st.lists(st.integers(0, 12), max_size=3), st.sampled_from(DTYPES))
)


@given(layouts, st.sampled_from([0, 0.01, 0.3, 1]), st.integers(0, 2**32))
def test_a_replica_follows_its_publisher_bit_for_bit(layout, density, seed):
    torch.manual_seed(seed)
    state = {name: random_tensor(*kind) for name, kind in layout.items()}
    held = cloned(state)
    publisher, replica = Publisher(state), Replica(held)
    for _ in range(3):
        state = next_version(state, density)
        replica.apply(publisher.publish(state))
        assert same_state(held, state)
        assert replica.hash == publisher.hash == weights_hash(state)


def test_a_tensor_of_several_chunks_gives_a_small_patch():
    old = {"w": torch.randn(CHUNK_BYTES + 5).bfloat16()}
    new = next_version(old, density=0.003)
    patch = Publisher(old).publish(new)
    Replica(old).apply(patch)
    assert same_state(old, new)
    assert len(patch) < old["w"].nbytes / 50


def test_bits_are_compared_not_values():
    old = {"w": torch.tensor([0.0, torch.nan])}
    assert Patch.from_bytes(Publisher(old).publish(cloned(old))).blocks == []
    new = {"w": torch.tensor([-0.0, torch.nan])}
    Replica(old).apply(Publisher(cloned(old)).publish(new))
    assert same_state(old, new)


def test_a_training_loop_may_change_its_own_parameters_in_place():
    trained, served = torch.nn.Linear(8, 8), torch.nn.Linear(8, 8)
    served.load_state_dict(trained.state_dict())
    publisher, replica = Publisher(dict(trained.named_parameters())), Replica(dict(served.named_parameters()))
    for _ in range(2):
        with torch.no_grad():
            trained.weight[0] += 1
        replica.apply(publisher.publish(dict(trained.named_parameters())))
        assert same_state(served.state_dict(), trained.state_dict())


def test_strided_tensors_are_patched_in_place():
    matrix, vector = torch.randn(6, 4), torch.randn(10)
    held = {"transposed": matrix.T, "every other": vector[::2]}
    new, skipped = next_version(held, 0.5), vector[1::2].clone()
    Replica(held).apply(Publisher(held).publish(new))
    assert same_state({"transposed": matrix.T, "every other": vector[::2]}, new)
    assert torch.equal(vector[1::2], skipped)


@pytest.mark.parametrize("replica_is_tied", [True, False])
def test_tied_weights_are_sent_once(replica_is_tied):
    old = torch.randn(5000)
    new = mutated(old, 0.1)
    patch = Publisher({"embed": old, "head": old}).publish({"embed": new, "head": new})
    assert len(patch) < len(Publisher({"embed": old}).publish({"embed": new})) + 16
    held = {"embed": old, "head": old if replica_is_tied else old.clone()}
    Replica(held).apply(patch)
    assert same_state(held, {"embed": new, "head": new})


def test_weights_may_come_untied():
    tied = torch.randn(50)
    held = {"a": tied.clone(), "b": tied.clone()}
    publisher, replica = Publisher({"a": tied, "b": tied}), Replica(held)
    for new in (next_version(held), next_version(held), {"a": tied, "b": tied}, next_version(held)):
        replica.apply(publisher.publish(new))
        assert same_state(held, new)


def test_the_hash_covers_names_dtypes_shapes_and_bits_and_nothing_else():
    weight = torch.arange(6.0).view(2, 3)
    variants = [{"w": weight}, {"v": weight}, {"w": weight.view(3, 2)}, {"w": weight.view(torch.int32)}, {"w": -weight}]
    assert len({weights_hash(state) for state in [*variants, {"w": weight, "tied": weight}]}) == 6
    assert weights_hash({"a": weight, "b": weight}) == weights_hash({"b": weight.T.contiguous().T, "a": weight.clone()})


@pytest.mark.parametrize("other", [{"c": torch.zeros(1)}, {"b": torch.zeros(8)}, {"b": torch.zeros(7).half()}])
def test_another_layout_is_refused_by_name(old, other):
    publisher = Publisher(old)
    with pytest.raises(PatchError, match=repr(next(iter(other)))):
        publisher.publish(old | other)
    Replica(old).apply(publisher.publish(next_version(old)))


def test_a_patch_for_other_weights_is_refused(old, patch):
    assert_refused(next_version(old), patch, "is for weights")


def test_every_cut_and_every_flipped_byte_is_refused(old, patch):
    for place in range(len(patch)):
        assert_refused(old, patch[:place])
        assert_refused(old, patch[:place] + bytes([patch[place] ^ 1]) + patch[place + 1 :])


def test_a_later_format_asks_for_an_upgrade(old, patch):
    assert_refused(old, resealed(patch[:8] + b"\x02" + patch[9:-32]), "version 2.*upgrade")


def test_the_result_is_hashed_and_rolled_back(old, patch):
    assert_refused(old, replace(Patch.from_bytes(patch), result_hash="0" * 64).to_bytes(), "promises")


def test_weights_changed_behind_the_replicas_back_are_noticed(old):
    patch = Publisher(old).publish(old | {"a": -old["a"]})
    replica = Replica(old)
    old["b"][0] += 1
    with pytest.raises(PatchError):
        replica.apply(patch)


@pytest.mark.parametrize("block", [Block(2, 0, b""), Block(0, 1, b""), Block(0, 0, b"\xff" * 40)])
def test_blocks_outside_the_weights_are_refused(old, patch, block):
    assert_refused(old, replace(Patch.from_bytes(patch), blocks=[block]).to_bytes())


def test_corruption_under_a_valid_checksum_never_gives_wrong_weights(old):
    new = next_version(old)
    patch = Publisher(old).publish(new)
    for place in range(len(patch) - 32):
        body, held = bytearray(patch[:-32]), cloned(old)
        body[place] ^= int(torch.randint(1, 256, ()))
        try:
            Replica(held).apply(resealed(body))
        except PatchError:
            assert same_state(held, old)
        else:
            assert same_state(held, new)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_cuda_tensors_give_the_same_patch(old):
    new = next_version(old)
    held, target = ({name: tensor.cuda() for name, tensor in state.items()} for state in (old, new))
    patch = Publisher(held).publish(target)
    assert patch == Publisher(old).publish(new)
    Replica(held).apply(patch)
    assert same_state(held, new)

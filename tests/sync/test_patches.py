"""Publisher and Replica on weights of every kind."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from pulse_swarm import PatchError, Publisher, Replica, weights_hash
from pulse_swarm.sync.patch import Patch
from pulse_swarm.sync.tensors import CHUNK_BYTES
from support.tensors import DTYPES, cloned, mutated, next_version, random_tensor, same_state

CODECS = ["compact", "fast"]
HEADER_BYTES = 200

layouts = st.dictionaries(
    st.text(max_size=4) | st.text("a.019", max_size=12),
    st.tuples(st.lists(st.integers(0, 12), max_size=3), st.sampled_from(DTYPES)),
)


@given(layouts, st.sampled_from([0, 0.01, 0.3, 1]), st.sampled_from(CODECS), st.integers(0, 2**32))
def test_a_replica_follows_its_publisher_bit_for_bit(layout, density, codec, seed):
    torch.manual_seed(seed)
    state = {name: random_tensor(*kind) for name, kind in layout.items()}
    held = cloned(state)
    publisher, replica = Publisher(state, codec=codec), Replica(held)
    for _ in range(3):
        state = next_version(state, density)
        replica.apply(publisher.publish(state))
        assert same_state(held, state)
        assert replica.hash == publisher.hash == weights_hash(state)


def rl_step(size, steps=1):
    """Returns BF16 weights before and after updates of about 1e-6."""
    master = torch.randn(size) * 0.02
    return {"w": master.bfloat16()}, {"w": (master + torch.randn(size) * 1e-6 * steps).bfloat16()}


@pytest.mark.parametrize("steps", [1, 100], ids=["step", "snapshot"])
def test_compact_is_far_smaller_than_fast_and_the_same_on_any_number_of_threads(steps, monkeypatch):
    old, new = rl_step(7 * CHUNK_BYTES // 2 + 5, steps)
    patch = Publisher(old).publish(new)
    assert len(patch) < len(Publisher(old, codec="fast").publish(new)) / 3
    for threads in (1, 5):
        monkeypatch.setattr(torch, "get_num_threads", lambda threads=threads: threads)
        assert Publisher(old).publish(new) == patch
    Replica(old).apply(patch)
    assert same_state(old, new)


@pytest.mark.parametrize("codec", CODECS)
@pytest.mark.parametrize("dtype", DTYPES[:7])
@pytest.mark.parametrize("density", [0.5, 1])
def test_a_patch_is_never_larger_than_the_weights(codec, dtype, density):
    old = {"w": random_tensor([CHUNK_BYTES // dtype.itemsize + 99], dtype)}
    new = next_version(old, density)
    patch = Publisher(old, codec=codec).publish(new)
    assert len(patch) <= old["w"].nbytes + HEADER_BYTES
    Replica(old).apply(patch)
    assert same_state(old, new)


@pytest.mark.parametrize("codec", CODECS)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_every_special_value_can_become_every_other(codec, dtype):
    special = torch.tensor([0, 1, 0x7F, 0x80, 0x3FF, 0x3F80, 0x7BFF, 0x7C00, 0x7C01, 0x7F7F, 0x7F80, 0x7F81, 0x7FFF])
    pairs = torch.cartesian_prod(*[torch.cat([special, special - 0x8000]).short()] * 2)
    old, new = ({"w": torch.cat([bits, bits.new_zeros(9000)]).view(dtype)} for bits in pairs.T)
    patch = Publisher(old, codec=codec).publish(new)
    assert len(patch) < 9000, "the block must be coded, not raw"
    Replica(old).apply(patch)
    assert same_state(old, new)


def test_bits_are_compared_not_values():
    old = {"w": torch.tensor([0.0, torch.nan]), "flags": torch.tensor([True, False])}
    assert Patch.from_bytes(Publisher(old).publish(cloned(old))).directory.blocks == (0, 0)
    new = {"w": torch.tensor([-0.0, torch.nan]), "flags": torch.tensor([True, True])}
    Replica(old).apply(Publisher(cloned(old)).publish(new))
    assert same_state(old, new)


@pytest.mark.slow
def test_a_tensor_may_have_more_than_2_to_the_31_elements():
    weights = torch.zeros(2**31 + 1000, dtype=torch.bfloat16)
    publisher, places = Publisher({"w": weights}), [5, 2**31 - 1, 2**31, len(weights) - 1]
    weights[places] = 1
    patch = publisher.publish({"w": weights})
    weights[places] = 0
    Replica({"w": weights}).apply(patch)
    assert weights[places].tolist() == [1] * 4
    assert weights.view(torch.int16).count_nonzero() == 4


def test_an_inference_servers_tensors_can_be_patched():
    with torch.inference_mode():
        held = {"dense": torch.randn(50), "strided": torch.randn(4, 5).T}
    new = next_version(held, 1)
    Replica(held).apply(Publisher(held).publish(new))
    assert same_state(held, new)


def test_a_training_loop_may_change_its_own_parameters_in_place():
    trained, served = torch.nn.Linear(8, 8), torch.nn.Linear(8, 8)
    served.load_state_dict(trained.state_dict())
    publisher, replica = Publisher(dict(trained.named_parameters())), Replica(dict(served.named_parameters()))
    for _ in range(2):
        with torch.no_grad():
            trained.weight[0] += 1
        replica.apply(publisher.publish(dict(trained.named_parameters())))
        assert same_state(served.state_dict(), trained.state_dict())


def test_a_replica_follows_a_parameter_that_is_given_new_memory():
    old, new = rl_step(5000, steps=100)
    held = {"w": torch.nn.Parameter(old["w"].clone())}
    replica = Replica(held)
    held["w"].data = old["w"].clone()
    replica.apply(Publisher(old).publish(new))
    assert same_state(held, new)


def test_strided_tensors_are_patched_in_place():
    matrix, vector = torch.randn(6, 4), torch.randn(10)
    held = {"transposed": matrix.T, "every other": vector[::2]}
    new, skipped = next_version(held, 0.5), vector[1::2].clone()
    Replica(held).apply(Publisher(held).publish(new))
    assert same_state({"transposed": matrix.T, "every other": vector[::2]}, new)
    assert torch.equal(vector[1::2], skipped)


def views_of(flat):
    return {
        "all": flat,
        "head": flat[:30],
        "tail": flat[20:],
        "turned": flat.view(6, 10).T,
        "wide": flat[:3].expand(4, 3),
    }


def test_overlapping_tensors_are_patched_once_or_not_at_all():
    old = torch.randn(60).bfloat16()
    new, held = mutated(old, 0.1), old.clone()
    for name in views_of(old):
        contradiction = Publisher(views_of(old)).publish(views_of(new) | {name: -views_of(new)[name]})
        with pytest.raises(PatchError, match="shares memory"):
            Replica(views_of(held)).apply(contradiction)
        assert same_state(views_of(held), views_of(old))
    Replica(views_of(held)).apply(Publisher(views_of(old)).publish(views_of(new)))
    assert same_state(views_of(held), views_of(new))


@pytest.mark.parametrize("replica_is_tied", [True, False])
def test_tied_weights_are_sent_once(replica_is_tied):
    old = torch.randn(5000)
    new = mutated(old, 0.1)
    patch = Publisher({"embed": old, "head": old}).publish({"embed": new, "head": new})
    assert len(patch) < len(Publisher({"embed": old}).publish({"embed": new})) + 32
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


def test_an_interrupted_publisher_stays_at_its_last_version(monkeypatch):
    old, new = rl_step(5000)
    publisher, expected = Publisher(old), Publisher(old).publish(new)

    def interrupt(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patched, pytest.raises(KeyboardInterrupt):
        patched.setattr("pulse_swarm.sync.patch.PatchWriter.finish", interrupt)
        publisher.publish(new)
    assert publisher.publish(new) == expected


@pytest.mark.parametrize("kept", ["a", "c"])
def test_a_tied_tensor_may_have_fewer_names_on_either_side(kept):
    old, other = torch.randn(50), torch.randn(50)
    new = mutated(old, 0.1)
    for sent, held in (("ac", kept), (kept, "ac")):
        before, after = ({"b": other} | dict.fromkeys(sent, tensor) for tensor in (old, new))
        state = {"b": other} | dict.fromkeys(held, old.clone())
        replica = Replica(state)
        replica.apply(Publisher(before).publish(after))
        assert same_state(state, {"b": other} | dict.fromkeys(held, new))
        assert replica.hash == weights_hash(state)


def test_the_hash_tells_which_unchanged_tensor_an_extra_name_copies():
    held = {name: torch.randn(4) for name in "abcd"}
    old = cloned(held | {"copy": held["c"]})
    new = old | {"a": torch.randn(4)}
    Replica(held).apply(Publisher(old).publish(new))
    assert same_state(held | {"copy": held["c"]}, new)

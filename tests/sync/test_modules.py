"""Publisher, Replica and weights_hash on plain modules, and on their `state_dict`s."""

import copy
import gc
import subprocess
import sys
import weakref

import pytest
import torch
from safetensors.torch import load_file, save_model
from torch import distributed, nn

from pulse_swarm import PatchError, Publisher, Replica, weights_hash
from support.tensors import cloned, next_version, same_state


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(9, 8), nn.Linear(8, 9, bias=False)
        self.body = nn.Sequential(nn.Conv2d(2, 3, 2), nn.BatchNorm2d(3))
        self.tie_weights()

    def tie_weights(self):
        self.head.weight = self.embed.weight


@pytest.fixture
def trainer():
    return Tied().bfloat16()


@pytest.fixture
def sampler(trainer):
    return copy.deepcopy(trainer)


def step(model):
    for tensor in (*model.parameters(), *model.buffers()):
        tensor.data += 1
    return model


def assign(model):
    model.load_state_dict(cloned(model.state_dict()), assign=True)


def assign_and_tie(model):
    assign(model)
    model.tie_weights()


MOVES = {
    "cast and back": lambda model: model.float().bfloat16(),
    "channels last": lambda model: model.to(memory_format=torch.channels_last),
    "assigned": assign,
    "assigned and tied": assign_and_tie,
    "a part replaced": lambda model: setattr(model, "body", copy.deepcopy(model.body)),
}
moves = pytest.mark.parametrize("move", MOVES.values(), ids=MOVES)


@moves
def test_publisher_and_replica_follow_a_module_to_new_memory(trainer, sampler, move):
    publisher, replica = Publisher(trainer), Replica(sampler)
    for _ in range(2):
        move(sampler)
        move(step(trainer))
        replica.apply(publisher.publish(trainer))
        assert same_state(sampler.state_dict(), trainer.state_dict())
        assert replica.hash == publisher.hash == weights_hash(sampler)


def test_a_tied_weight_has_the_name_that_safetensors_keeps(trainer, tmp_path):
    save_model(trainer, tmp_path / "saved")
    assert weights_hash(trainer) == weights_hash(load_file(tmp_path / "saved")) != weights_hash(trainer.state_dict())


def test_weights_that_have_come_untied_and_differ_are_refused(trainer, sampler):
    publisher, replica = Publisher(trainer), Replica(sampler)
    patch = publisher.publish(step(trainer))
    for model, attempt in ((sampler, lambda: replica.apply(patch)), (trainer, lambda: publisher.publish(trainer))):
        model.head.weight = nn.Parameter(model.head.weight + 1)
        with pytest.raises(PatchError, match=r"'head.weight'.*tie_weights"):
            attempt()


def test_a_publisher_keeps_the_names_that_it_began_with(trainer):
    for first, then in ((trainer, trainer.state_dict()), (trainer.state_dict(), trainer)):
        publisher, expected = Publisher(first), Publisher(first)
        step(trainer)
        assert publisher.publish(then) == expected.publish(first)


def test_a_cast_module_is_refused_and_has_its_true_hash(trainer, sampler):
    publisher, replica = Publisher(trainer), Replica(sampler)
    patch = publisher.publish(step(trainer))
    sampler.float()
    assert replica.hash == weights_hash(sampler)
    with pytest.raises(PatchError, match=r"is float32 .* but bfloat16"):
        replica.apply(patch)
    with pytest.raises(PatchError, match=r"is bfloat16 .* but float32"):
        publisher.publish(trainer.float())
    sampler.bfloat16()
    replica.apply(patch)
    assert replica.hash == publisher.hash


@pytest.mark.parametrize("form", [lambda model: model, nn.Module.state_dict], ids=["module", "state_dict"])
def test_an_outside_write_is_reported_and_the_patch_applies_once_it_is_undone(trainer, sampler, form):
    trainer.frozen, sampler.frozen = nn.Parameter(torch.zeros(4)), nn.Parameter(torch.zeros(4))
    publisher, replica, reader = Publisher(form(trainer)), Replica(form(sampler)), Replica(form(sampler))
    step(trainer.body)
    patch = publisher.publish(form(trainer))
    sampler.frozen.data += 1
    before = cloned(sampler.state_dict())
    assert reader.hash == weights_hash(form(sampler))
    with pytest.raises(PatchError, match="behind the replica's back"):
        replica.apply(patch)
    assert same_state(sampler.state_dict(), before)
    sampler.frozen.data -= 1
    replica.apply(patch)
    assert replica.hash == reader.hash == publisher.hash


def test_a_replica_does_not_keep_a_cast_modules_old_memory_alive(trainer, sampler):
    replica, memory = Replica(sampler), weakref.ref(sampler.embed.weight.untyped_storage())
    replica.apply(Publisher(trainer).publish(step(trainer)))
    sampler.float()
    assert memory() is None


def test_wrappers_add_nothing_to_the_names(trainer, sampler):
    plain = weights_hash(trainer)
    distributed.init_process_group("gloo", rank=0, world_size=1, store=distributed.HashStore())
    try:
        wrapped = torch.compile(nn.parallel.DistributedDataParallel(trainer), backend="eager")
    finally:
        distributed.destroy_process_group()
    sampler.body = torch.compile(sampler.body, backend="eager")
    publisher, replica = Publisher(wrapped), Replica(nn.DataParallel(sampler))
    assert publisher.hash == replica.hash == plain
    step(trainer)
    replica.apply(publisher.publish(wrapped))
    assert weights_hash(sampler) == weights_hash(trainer) != plain


def test_an_entry_that_the_module_only_copies_is_refused_when_it_changes():
    class Counting(nn.Linear):
        count = 0

        def get_extra_state(self):
            return torch.tensor(self.count)

    trainer = Counting(4, 4)
    sampler = copy.deepcopy(trainer)
    publisher, replica = Publisher(trainer), Replica(sampler)
    replica.apply(publisher.publish(step(trainer)))
    before, trainer.count = replica.hash, 1
    with pytest.raises(PatchError, match="'_extra_state' cannot be patched in place"):
        replica.apply(publisher.publish(step(trainer)))
    assert replica.hash == before


@moves
@pytest.mark.parametrize(
    "form",
    [
        nn.Module.state_dict,
        lambda model: dict(model.state_dict()),
        lambda model: model.state_dict(keep_vars=True),
        lambda model: {name: parameter.data for name, parameter in model.named_parameters(remove_duplicate=False)},
        lambda model: dict(model.named_parameters(remove_duplicate=False)),
    ],
    ids=["state_dict", "dict", "keep_vars", "data", "parameters"],
)
def test_a_mapping_of_a_moved_model_is_followed_or_refused(trainer, sampler, move, form):
    publisher, replica = Publisher(form(trainer)), Replica(form(sampler))
    other_holder = form(sampler)
    before = cloned(other_holder)
    move(sampler)
    try:
        replica.apply(publisher.publish(form(step(trainer))))
    except PatchError as error:
        assert "Replica(model)" in str(error)
        assert same_state(form(sampler), before) and same_state(other_holder, before)
    else:
        assert same_state(form(sampler), form(trainer))


def test_the_hash_of_a_state_dict_is_that_of_its_model_after_a_cast(sampler):
    replica = Replica(sampler.state_dict())
    assert replica.hash == weights_hash(sampler.state_dict())
    assert weights_hash(sampler.state_dict()) != weights_hash(sampler.float().state_dict()) == replica.hash


def test_a_state_dict_outlives_its_model_and_other_holders(trainer):
    sampler = copy.deepcopy(trainer)
    held = sampler.state_dict()
    earlier, publisher = Replica(held), Publisher(trainer.state_dict())
    replica, model = Replica(held), weakref.ref(sampler)
    del sampler, earlier
    assert model() is None
    replica.apply(publisher.publish(step(trainer).state_dict()))
    assert same_state(held, trainer.state_dict())
    assert replica.hash == publisher.hash == weights_hash(held)


def test_a_cast_is_detected_after_gc_freeze(trainer, sampler):
    gc.freeze()
    try:
        publisher, replica = Publisher(trainer.state_dict()), Replica(sampler.state_dict())
    finally:
        gc.unfreeze()
    replica.apply(publisher.publish(step(trainer).state_dict()))
    assert replica.hash == publisher.hash
    sampler.float().bfloat16()
    with pytest.raises(PatchError, match=r"Replica\(model\)"):
        replica.apply(publisher.publish(step(trainer).state_dict()))


def test_changes_to_the_callers_own_dict_are_noticed():
    held = {"w": torch.randn(5)}
    replica = Replica(held)
    held["w"] += 1
    assert replica.hash == weights_hash(held)
    patch = Publisher(held).publish(next_version(held))
    held["w"] = held["w"].clone()
    with pytest.raises(PatchError, match="'w' has been moved"):
        replica.apply(patch)


@pytest.mark.slow
def test_a_plain_module_needs_no_transformers():
    script = """
import sys, torch, pulse_swarm
model = torch.nn.Linear(2, 2)
pulse_swarm.Replica(model).apply(pulse_swarm.Publisher(model).publish(model))
assert "transformers" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], check=True)

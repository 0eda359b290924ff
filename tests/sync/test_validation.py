"""An entry whose bits cannot be read is refused by name, and nothing changes."""

import pytest
import torch
from torch import distributed
from torch.distributed.tensor import DTensor, Shard, init_device_mesh
from torch.testing._internal.two_tensor import TwoTensor

from pulse_swarm import PatchError, Publisher, Replica, weights_hash


def freed():
    tensor = torch.ones(4)
    tensor.untyped_storage().resize_(0)
    return tensor


def sharded():
    distributed.init_process_group("gloo", rank=0, world_size=1, store=distributed.HashStore())
    try:
        return DTensor.from_local(torch.ones(4), init_device_mesh("cpu", (1,)), [Shard(0)])
    finally:
        distributed.destroy_process_group()


BAD_VALUES = {
    "NoneType, not a tensor": lambda: None,
    "ndarray, not a tensor": lambda: torch.ones(4).numpy(),
    "dict, not a tensor": lambda: {"w": torch.ones(4)},
    "gather it": sharded,
    "meta device": lambda: torch.ones(4, device="meta"),
    "sparse_coo": lambda: torch.ones(4).to_sparse(),
    "sparse_csr": lambda: torch.ones(4, 4).to_sparse_csr(),
    "nested": lambda: torch.nested.nested_tensor([torch.ones(2), torch.ones(3)]),
    "quantized": lambda: torch.quantize_per_tensor(torch.ones(4), 0.1, 0, torch.qint8),
    "conjugated": lambda: torch.ones(4, dtype=torch.complex64).conj(),
    "not initialized": torch.nn.UninitializedParameter,
    "no bits of its own": lambda: TwoTensor(torch.ones(4), torch.ones(4)),
    "no memory": freed,
    "dimensions": lambda: torch.ones([1] * 65),
}


def assert_refused(weights, reason):
    good = {"w": torch.ones(4)}
    publisher = Publisher(good)
    for call in (Publisher, Replica, weights_hash, publisher.publish):
        with pytest.raises(PatchError, match=reason):
            call(weights)
    assert publisher.publish(good) == Publisher(good).publish(good)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("reason", BAD_VALUES)
def test_the_error_for_a_bad_value_names_its_entry(reason):
    assert_refused({"w": torch.zeros(4), "bad": BAD_VALUES[reason]()}, f"'bad' .*{reason}")


@pytest.mark.parametrize(
    ("name", "shown"), [(7, "7"), (b"w", "b'w'"), (None, "None"), ("\udc80", "udc80")], ids=range(4)
)
def test_the_error_for_a_bad_name_shows_it(name, shown):
    assert_refused({"w": torch.zeros(4), name: torch.zeros(4)}, f"the name .*{shown}")


@pytest.mark.parametrize("weights", [None, "model.safetensors", torch.ones(2), [("w", torch.ones(2))]], ids=range(4))
def test_weights_must_be_a_module_or_a_mapping(weights):
    assert_refused(weights, "Module or a mapping")


def test_the_error_for_a_bad_parameter_names_it():
    assert_refused(torch.nn.Linear(2, 2, device="meta"), "'weight' is on the meta device")
    assert_refused(torch.nn.LazyLinear(2), "'weight' is not initialized")
    model = torch.nn.Linear(2, 2)
    replica, patch = Replica(model), Publisher(model).publish(model)
    model.to("meta")
    for attempt in (lambda: replica.apply(patch), lambda: replica.hash):
        with pytest.raises(PatchError, match="'weight' is on the meta device"):
            attempt()


@pytest.mark.parametrize("patch", [None, "step.patch"])
def test_a_patch_must_be_bytes(patch):
    with pytest.raises(PatchError, match="bytes"):
        Replica({}).apply(patch)


@pytest.mark.parametrize("dtype", [torch.float4_e2m1fn_x2, torch.float8_e8m0fnu, torch.uint4, torch.bits8])
def test_dtypes_that_torch_cannot_copy_may_be_strided(dtype):
    old, new = torch.randint(256, (2, 64, 64), dtype=torch.uint8)
    publisher, replica = Publisher({"w": old.T.view(dtype)}), Replica({"w": old.T.view(dtype)})
    replica.apply(publisher.publish({"w": new.T.view(dtype)}))
    assert torch.equal(old, new)
    assert replica.hash == publisher.hash == weights_hash({"w": new.T.contiguous().view(dtype)})

"""Patching an engine's own tensors with no copy of them, and reading a patch without applying it."""

import pytest
import torch
from safetensors.torch import save_file

from pulse_swarm import PatchError, Publisher, read_patch, weights_hash
from pulse_swarm.errors import CorruptStateError
from pulse_swarm.sync.live import LiveWeights
from pulse_swarm.sync.on_disk import OnDisk
from pulse_swarm.sync.patch import Patch
from pulse_swarm.sync.tensors import CHUNK_BYTES, InMemory
from support.architectures import CONFIGS, random_model
from support.tensors import same_state

STORAGES = {
    "as it is": torch.clone,
    "FP32": lambda tensor: tensor.float(),
    "transposed": lambda tensor: (
        tensor.permute(*reversed(range(tensor.ndim))).contiguous().permute(*reversed(range(tensor.ndim)))
    ),
    "interleaved FP32": lambda tensor: torch.stack([tensor, tensor], dim=-1).float()[..., 1],
}


@pytest.fixture
def old():
    shapes = {"chunks": (3, 500, 401), "same": (7, 5), "vector": (9,), "empty": (0, 4)}
    return {name: torch.randn(shape).bfloat16() for name, shape in shapes.items()}


def moved(state, share):
    new = {name: each.where(torch.rand(each.shape) > share, torch.randn_like(each)) for name, each in state.items()}
    return new | {"same": state["same"], "vector": state["vector"] + 1}


def live_copy(state, storage):
    with torch.inference_mode():
        tensors = {name: STORAGES[storage](tensor) for name, tensor in state.items()}
    return tensors, LiveWeights(tensors, InMemory(state).specs)


@pytest.mark.parametrize(("share", "codec"), [(0.01, "compact"), (0.01, "fast"), (1.0, "fast")])
@pytest.mark.parametrize("storage", STORAGES)
def test_a_patch_goes_into_the_tensors_themselves(old, storage, share, codec, tmp_path):
    (tensors, live), new = live_copy(old, storage), moved(old, share)
    assert live.hash() == weights_hash(old)
    live.apply(Patch.from_bytes(Publisher(old, codec=codec).publish(new)))
    assert all(torch.equal(tensors[name].float(), new[name].float()) for name in new)
    save_file(old, tmp_path / "old.safetensors")
    assert live.load(OnDisk(tmp_path / "old.safetensors")) == weights_hash(old)
    assert all(torch.equal(tensors[name].float(), old[name].float()) for name in old)


@pytest.mark.parametrize("storage", STORAGES)
def test_nothing_larger_than_a_chunk_is_copied(old, storage, monkeypatch):
    (_, live), patch, sizes = live_copy(old, storage), Publisher(old).publish(moved(old, 0.5)), []
    for name in ("to", "cpu", "clone", "contiguous"):
        copy = getattr(torch.Tensor, name)
        monkeypatch.setattr(torch.Tensor, name, lambda t, *a, copy=copy: (sizes.append(t.numel()), copy(t, *a))[1])
    live.apply(Patch.from_bytes(patch))
    assert max(sizes) == CHUNK_BYTES // 2 < old["chunks"].numel()


def test_a_patch_that_is_refused_writes_nothing(old, monkeypatch):
    (_, live), new = live_copy(old, "FP32"), moved(old, 0.01)
    monkeypatch.setattr(live, "_write", pytest.fail)
    with pytest.raises(PatchError, match="is for weights"):
        live.apply(Patch.from_bytes(Publisher(new).publish(old)))
    lying = Patch.from_bytes(Publisher(old).publish(new))
    lying.result_hash = weights_hash({})
    with pytest.raises(PatchError, match="hash that the patch promises"):
        live.apply(lying)


def test_memory_that_does_not_keep_a_write_is_noticed(old, monkeypatch):
    _, live = live_copy(old, "FP32")
    monkeypatch.setattr(live, "_write", lambda *_: None)
    with pytest.raises(CorruptStateError):
        live.apply(Patch.from_bytes(Publisher(old).publish(moved(old, 0.01))))


@pytest.mark.parametrize(("share", "codec"), [(0.01, "compact"), (0.01, "fast"), (1.0, "compact")])
def test_reading_a_patch_gives_exactly_the_elements_that_change(old, share, codec):
    before, new = weights_hash(old), moved(old, share)
    changes = read_patch(Publisher(old, codec=codec).publish(new), old)
    assert (changes.keys(), weights_hash(old)) == ({"chunks", "vector"}, before)
    for name, (indices, values) in changes.items():
        assert torch.equal(
            indices, (old[name].view(torch.int16) != new[name].view(torch.int16)).view(-1).nonzero()[:, 0]
        )
        old[name].view(-1)[indices] = values
    assert same_state(old, new)
    with pytest.raises(PatchError, match="applied already"):
        read_patch(Publisher(moved(new, 0.1)).publish(new), old)


@pytest.mark.parametrize("kind", ["llama", "mixtral"])
def test_a_modules_patch_is_read_under_its_checkpoints_names(kind, tmp_path):
    base, model = (random_model(kind, CONFIGS[kind]) for _ in range(2))
    publisher = Publisher(model)
    for parameter in model.parameters():
        parameter.data += 1
    model.save_pretrained(tmp_path)
    assert read_patch(publisher.publish(model), base).keys() == OnDisk(tmp_path).specs.keys()

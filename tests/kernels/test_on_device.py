"""Patches and the error buffer on the Triton backend give the bytes that they give on the CPU's."""

import pytest
import torch

import pulse_kernels
from support.tensors import cloned, same_state

for module in ("blake3", "lz4", "msgpack", "pydantic", "triton"):
    pytest.importorskip(module)

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def on_triton(monkeypatch):
    """Sends kernels to Triton, CPU tensors too without a GPU. Returns a set that collects the launched names."""
    from pulse_kernels import gpu

    launched, launch = set(), gpu._launch
    monkeypatch.setattr(
        gpu, "_launch", lambda kernel, *a, **k: (launched.add(kernel.__name__), launch(kernel, *a, **k))
    )
    if DEVICE == "cpu":
        monkeypatch.setattr(pulse_kernels, "_backend", lambda _: gpu)
        monkeypatch.setattr("pulse_swarm.sync.tensors.chunk_of", lambda bits: bits)
        monkeypatch.setattr(torch, "get_num_threads", lambda: 1)  # the interpreter is not thread-safe
    return launched


def moved(state):
    return {name: tensor.to(DEVICE, copy=True) for name, tensor in state.items()}


@pytest.mark.parametrize("codec", ["compact", "fast"])
def test_patches(codec, monkeypatch):
    from pulse_swarm import PatchError, Publisher, Replica

    old = {"a": torch.randn(50, 60).bfloat16(), "b": torch.randn(7), "c": torch.randn(5, 9).T, "d": torch.zeros(0)}
    new = {name: (tensor.float() + 1e-4).to(tensor.dtype) for name, tensor in old.items()}
    expected = Publisher(old, codec=codec).publish(new)

    launched, held = on_triton(monkeypatch), moved(old)
    assert Publisher(held, codec=codec).publish(moved(new)) == expected
    Replica(held).apply(expected)
    assert same_state(held, new)
    assert launched == {"diff", "apply"}

    held = moved(old)
    replica = Replica(held)
    held["a"][0, 0] += 1
    before = cloned(held)
    with pytest.raises(PatchError):
        replica.apply(expected)
    assert same_state(held, before)


@pytest.mark.parametrize(("mode", "local_momentum"), [("packed", None), ("exact", False), ("dense", False)])
def test_rounds(mode, local_momentum, monkeypatch):
    from pulse_swarm.config.settings import Settings
    from pulse_swarm.loco.error_feedback import ErrorFeedback
    from pulse_swarm.loco.shared_state import SharedState
    from pulse_swarm.sync.tensors import InMemory

    swarm = {"exchange": mode, "local_momentum": local_momentum, "shards": 2}
    settings = Settings.model_validate({"grpo": {"learning_rate": 1e-5}, "swarm": swarm})
    base, steps = {"w": (torch.randn(3001) * 0.05).bfloat16()}, torch.randn(3, 3001) * 2e-5

    def run_rounds(device):
        shared = SharedState(InMemory(base), settings)
        error_buffer = ErrorFeedback(shared.layout, settings, device)
        for step in steps:
            sent = list(error_buffer.compress(shared.theta, (shared.theta - step).to(device)))
            yield [part.numpy().tobytes() for entries in sent for part in entries]
            shared.apply(sent, [8])
        error_buffer.add_back(sent, 1)
        yield shared.state_hash(), error_buffer.values.tolist()

    expected = list(run_rounds("cpu"))
    launched = on_triton(monkeypatch)
    assert list(run_rounds(DEVICE)) == expected
    assert "gate" in launched

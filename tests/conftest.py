import pytest
import torch
from hypothesis import settings
from safetensors.torch import load_file

from pulse_swarm.run.tiny import write_tiny_model

settings.register_profile("quick", max_examples=60, derandomize=True, deadline=None, database=None)
settings.load_profile("quick")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tiny-model")
    write_tiny_model(folder)
    return folder


@pytest.fixture
def tiny_weights(tiny_model):
    return load_file(tiny_model / "model.safetensors")

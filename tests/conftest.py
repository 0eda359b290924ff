import atexit
import gc
import os

import pytest
import torch
from hypothesis import settings

SWARM_TESTS = {"test_dashboard", "test_demo", "test_swarm", "test_fsdp", "test_resume"}
OTHER_SWARM_TESTS = {"test_hostile_peers", "test_admin", "test_own_run", "test_steering", "test_processes"}

if not torch.cuda.is_available():
    os.environ.setdefault("TRITON_INTERPRET", "1")  # before anything imports Triton

settings.register_profile("quick", max_examples=60, derandomize=True, deadline=None, database=None)
settings.register_profile("long", max_examples=5000, deadline=None, database=None, print_blob=True)
settings.load_profile(os.environ.get("HYPOTHESIS_PROFILE", "quick"))


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Keeps the garbage collector off the millions of objects that the imports make, now and in every test."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()
        atexit.register(gc.unfreeze)  # or Triton would report its objects as leaked


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    """At most two swarms of real processes run at a time. The other tests fill the time that those spend waiting."""
    for item in items if config.pluginmanager.hasplugin("xdist") else ():
        for group, stems in (("swarms", SWARM_TESTS), ("other swarms", OTHER_SWARM_TESTS)):
            if item.path.stem in stems:
                item.add_marker(pytest.mark.xdist_group(group))


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    from pulse_swarm.model.tiny import write_tiny_model  # here, so that `make gpu-check` needs no transformers

    folder = tmp_path_factory.mktemp("tiny-model")
    write_tiny_model(folder)
    return folder


@pytest.fixture(scope="session")
def tool_model(tmp_path_factory):
    from support.tool_model import write_tool_model

    return write_tool_model(tmp_path_factory.mktemp("tool-model"))


@pytest.fixture
def tiny_weights(tiny_model):
    from safetensors.torch import load_file

    return load_file(tiny_model / "model.safetensors")


@pytest.fixture
def policy(tiny_model, tiny_weights):
    """Sharper than the tiny model starts out, so that context and position matter to it."""
    from pulse_swarm.model.policy import Policy
    from support.policies import load

    policy = Policy(tiny_model, torch.device("cpu"), trainable=True)
    load(policy, {name: weight * (4 if weight.dim() == 2 else 1) for name, weight in tiny_weights.items()})
    return policy


@pytest.fixture
def swarm(tmp_path, tiny_model):
    from support.processes import Swarm

    with Swarm(tmp_path, tiny_model, forks=True) as swarm:
        yield swarm

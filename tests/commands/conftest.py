import pytest

from support.processes import Swarm


@pytest.fixture
def swarm(tmp_path, tiny_model):
    with Swarm(tmp_path, tiny_model) as swarm:
        yield swarm

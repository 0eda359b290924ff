import socket

import pytest

from support.runs import identity


@pytest.fixture
def dead_address():
    """Of a port that is ours, and that nothing listens on."""
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        yield f"/ip4/127.0.0.1/tcp/{held.getsockname()[1]}/p2p/{identity('absent').peer_id}"

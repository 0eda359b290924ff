import json
import tarfile
from pathlib import Path

import pytest


@pytest.fixture
def unpack(tmp_path):
    """Unpacks an archive of `v1` into `tmp_path`, and returns what the release reported of its contents."""

    def unpack(name):
        with tarfile.open(Path(__file__).with_name("v1") / f"{name}.tar.xz") as archive:
            archive.extractall(tmp_path, filter="data")
        return json.loads((tmp_path / "reported.json").read_text())

    return unpack

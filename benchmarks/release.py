"""The first release, to measure beside."""

import io
import os
import subprocess
import tarfile
from pathlib import Path

from records import ROOT

RELEASE = "3008c3a"


def release_path(folder: Path) -> str:
    """Unpacks the first release from this repository's history, and returns its PYTHONPATH."""
    archive = subprocess.run(["git", "archive", RELEASE], cwd=ROOT, capture_output=True, check=True).stdout
    with tarfile.open(fileobj=io.BytesIO(archive)) as files:
        files.extractall(folder, filter="data")
    return os.pathsep.join(map(str, [folder, folder / "kernels", folder / "node", folder / "bootstrap"]))

"""The package as users get it: in a fresh environment, outside the checkout. `make package` runs these."""

import json
import re
import shutil
import subprocess
import sys
import tomllib
from importlib.metadata import version
from pathlib import Path

import pytest

from support.processes import events_in, fetch, wait_until

ROOT = Path(__file__).parents[2]

pytestmark = [pytest.mark.package, pytest.mark.timeout(1800)]


def from_the_wheel(scratch):
    """By way of the source distribution, so that is checked too."""
    subprocess.run([sys.executable, "-m", "build", "--outdir", scratch / "dist", ROOT], check=True)
    (wheel,) = (scratch / "dist").glob("*.whl")
    return wheel


def from_a_git_url(_scratch):
    """Of the last commit."""
    return f"git+{ROOT.as_uri()}"


@pytest.fixture
def scratch(tmp_path):
    yield tmp_path
    shutil.rmtree(tmp_path / "venv", ignore_errors=True)  # gigabytes


@pytest.mark.parametrize("source", [from_the_wheel, from_a_git_url])
def test_the_tiny_demo_runs_and_serves_its_dashboard(scratch, source):
    programs, out = scratch / "venv" / "bin", scratch / "out"
    subprocess.run([sys.executable, "-m", "venv", scratch / "venv"], check=True)
    torch = f"torch=={version('torch').partition('+')[0]}"  # the build that this machine has already
    subprocess.run([programs / "pip", "install", "--quiet", torch, source(scratch)], check=True)
    where = [programs / "python", "-c", "import pulse_swarm; print(pulse_swarm.__file__)"]
    assert subprocess.check_output(where, cwd=scratch, text=True).startswith(str(scratch / "venv"))

    with subprocess.Popen([programs / "pulse-swarm", "demo", "--tiny", "--out", out], cwd=scratch) as demo:
        try:
            (dashboard,) = wait_until(lambda: events_in(out / "bootstrap", "dashboard"), "the dashboard")
            url, static = dashboard["url"], ROOT / "pulse_swarm/monitor/dashboard/static"
            assert fetch(url) == (static / "index.html").read_text()
            for asset in filter(Path.is_file, static.rglob("*")):
                assert fetch(f"{url}/static/{asset.relative_to(static)}") == asset.read_text()
            assert re.search("^pulse_round ", fetch(f"{url}/metrics"), re.MULTILINE)
            wait_until(lambda: json.loads(fetch(f"{url}/api/v1/state"))["round"], "a round")
            assert demo.wait() == 0
        finally:
            demo.terminate()
    for command in tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["scripts"]:
        subprocess.run([programs / command, "--help"], check=True, stdout=subprocess.DEVNULL)

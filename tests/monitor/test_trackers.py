"""A tracker's own process, fed from a made-up run."""

import asyncio
from contextlib import asynccontextmanager
from types import SimpleNamespace

import pytest
from tensorboard.backend.event_processing.event_file_loader import EventFileLoader

from pulse_swarm.monitor.events import EventLog
from pulse_swarm.monitor.trackers import tracking
from pulse_swarm.store.folder import StateFolder
from support.peers import eventually
from support.scenes import MadeUp


@pytest.fixture
def node(tmp_path, monkeypatch):
    monkeypatch.setattr(tracking, "LOOK_SECONDS", 0.01)
    run, events, warnings = MadeUp(), EventLog(None), []
    events.subscribe(lambda event: warnings.append(event["text"]))
    with StateFolder.claim(tmp_path / "node") as folder:
        manifest, membership = run.chain.run, SimpleNamespace(me=run.me)
        member = SimpleNamespace(
            run=manifest, settings=manifest.body.settings, folder=folder, events=events, membership=membership
        )
        yield SimpleNamespace(run=run, member=member, warnings=warnings)


@asynccontextmanager
async def tracked(node, tracker="tensorboard"):
    lookout = SimpleNamespace(chronicle=lambda: node.run.scene().chronicle)
    task = asyncio.create_task(tracking.Tracking(tracker, node.member, lookout).keep_logging())
    yield
    task.cancel()
    await asyncio.gather(task, return_exceptions=True)


async def caught_up(node):
    def logged():
        return node.member.folder.record("logged-tensorboard", tracking.Logged)

    await eventually(lambda: logged() and logged().commit == node.run.head.id)


def rounds_logged(node, tag):
    files = sorted((node.member.folder.path / "tensorboard").iterdir(), key=lambda file: file.stat().st_mtime_ns)
    events = (event for file in files for event in EventFileLoader(str(file)).Load())
    steps = node.member.settings.swarm.inner_steps
    return [event.step // steps for event in events for value in event.summary.value if value.tag == tag]


async def test_it_resumes_where_it_left_off_and_logs_a_forks_rounds_again(node):
    fork = node.run.commit(9)
    node.run.commit(3)
    async with tracked(node):
        await caught_up(node)
    node.run.commit(4, parent=fork)
    async with tracked(node):
        await caught_up(node)
        node.run.commit()  # as the node stops
    assert rounds_logged(node, "train/reward") == [*range(1, 13), *range(10, 15)]
    assert rounds_logged(node, "eval/reward") == [0, 10, 10]
    assert node.warnings == []


async def test_one_that_hangs_is_ended_and_gets_everything_once_it_works(node, tmp_path, monkeypatch):
    (tmp_path / "tensorboard.py").write_text("import time; time.sleep(600)")
    monkeypatch.setattr(tracking, "RETRY_SECONDS", 0.1)
    node.run.commit(2)
    async with tracked(node):
        with monkeypatch.context() as hanging:
            hanging.setenv("PYTHONPATH", str(tmp_path))
            hanging.setattr(tracking, "ANSWER_SECONDS", 0.2)
            hanging.setattr(tracking, "CLOSING_SECONDS", 0.1)
            await eventually(lambda: node.warnings)
        await caught_up(node)
    assert node.warnings == ["logging to tensorboard failed, and is tried again every minute: it does not answer"]
    assert rounds_logged(node, "train/reward") == [1, 2]


async def test_one_that_is_not_installed_is_named(node):
    async with tracked(node, "absent"):
        await eventually(lambda: node.warnings)
    assert "pip install absent" in node.warnings[0]

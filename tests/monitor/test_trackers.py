"""Logging a generated run to a tracker's real child process."""

import asyncio
from contextlib import asynccontextmanager
from types import SimpleNamespace

import pytest
from tensorboard.backend.event_processing.event_file_loader import EventFileLoader

from pulse_swarm.monitor.events import EventLog
from pulse_swarm.monitor.trackers import tracking
from pulse_swarm.store.folder import StateFolder
from support.fake_run import FakeRun
from support.peers import eventually


@pytest.fixture
def node(tmp_path, monkeypatch):
    monkeypatch.setattr(tracking, "POLL_SECONDS", 0.01)
    run, events, warnings = FakeRun(), EventLog(None), []
    events.subscribe(lambda event: warnings.append(event["text"]))
    with StateFolder.claim(tmp_path / "node") as folder:
        yield SimpleNamespace(run=run, folder=folder, events=events, warnings=warnings)


@asynccontextmanager
async def tracked(node, tracker="tensorboard"):
    logger = tracking.TrackerLogger(tracker, node.run.series, node.run.view, node.run.me, node.folder, node.events)
    task = asyncio.create_task(logger.keep_logging())
    yield
    task.cancel()
    await asyncio.gather(task, return_exceptions=True)


async def caught_up(node):
    def logged():
        return node.folder.record("logged-tensorboard", tracking.Logged)

    await eventually(lambda: logged() and logged().commit == node.run.head.id)


def rounds_logged(node, tag):
    files = sorted((node.folder.path / "tensorboard").iterdir(), key=lambda file: file.stat().st_mtime_ns)
    events = (event for file in files for event in EventFileLoader(str(file)).Load())
    steps = node.run.series.settings.swarm.inner_steps
    return [event.step // steps for event in events for value in event.summary.value if value.tag == tag]


async def test_a_tracker_resumes_where_it_left_off_and_logs_a_forks_rounds_again(node):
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


async def test_a_tracker_gets_the_metrics_and_those_of_reward_code_but_no_others(node):
    node.run.commit(metrics={"grad_norm": 1.0, "own/name": 2.0})
    node.run.view()
    node.run.amend(reward_funcs=["some.module:function"])
    node.run.commit(metrics={"grad_norm": 1.0, "later/name": 2.0, "global_step": 9.0, "../\n": 1.0})
    async with tracked(node):
        await caught_up(node)
    tags = "grad_norm", "later/name", "own/name", "../\n"
    assert [rounds_logged(node, f"train/{tag}") for tag in tags] == [[1, 2], [2], [], []]


async def test_a_tracker_that_hangs_is_ended_and_gets_everything_once_it_works(node, tmp_path, monkeypatch):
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


async def test_a_tracker_that_is_not_installed_is_named(node):
    async with tracked(node, "absent"):
        await eventually(lambda: node.warnings)
    assert "pip install absent" in node.warnings[0]

"""Episodes with real tools in the sandbox: what the model reads, what rewards get, and what audits find."""

import gc
from contextlib import closing, contextmanager
from dataclasses import replace
from math import isnan

import pytest
import torch

from pulse_swarm.envs.datasets.rows import Row
from pulse_swarm.envs.environment import play, play_and_reward
from pulse_swarm.envs.groups import metrics_of, part_number
from pulse_swarm.envs.multi_turn import MultiTurnEnvironment
from pulse_swarm.envs.open_groups import Source
from pulse_swarm.envs.reward_workers.process import RewardError, RewardProcess
from pulse_swarm.inference.builtin import BuiltinEngine
from pulse_swarm.inference.engine import generate
from pulse_swarm.model.policy import Policy
from pulse_swarm.protocol.sampling import Completion
from pulse_swarm.train.backend import train_step
from pulse_swarm.verify.rollouts import AuditPlan, RemoteGroup
from support.policies import backend_of
from support.runs import settings_with
from support.tool_model import CALL_TOKENS, CODE, END, WORDS

DOUBLE, BAD_DOUBLE, PUSH, LEAP = (WORDS.index(token) for token in CALL_TOKENS)
ROW = Row("1 2", {"start": 1}, "line 1", seeds_environment=True)
TRACK = {"tools": ["t.py:double"], "environment_factory": "t.py:Track", "reward_funcs": ["t.py:talkative"]}
MORE = """
import asyncio, itertools, os, sys, time

made, met = itertools.count(), asyncio.Barrier(4)


class Counted(Track):
    def __init__(self):
        self.number = next(made)

    def reset(self, start, **kwargs):
        self.place = 1 // start
        return f" {self.number}"

    async def get_reward(self):
        return self.number


def tool_that(action):
    exec(f"{action[0]} double(number: int):\\n {action[1]}", globals(), scope := {})
    scope["double"].__doc__ = double.__doc__
    return scope["double"]


exits, sleeps, crashes = (tool_that(("def", a)) for a in ("sys.exit(3)", "time.sleep(99)", "os._exit(1)"))
dozes, meets = (tool_that(("async def", a)) for a in ("await asyncio.sleep(99)", "await met.wait(); return 4"))
BOTH = {"track": Track, "counted": Counted}


def undescribed(number):
    pass


def last_result(completions, **kwargs):
    print(completions[0])
    return [len(messages) for messages in completions]
"""


pytestmark = pytest.mark.xdist_group("episodes")  # so that only one worker starts `track_process`


def small_settings(**changes):
    return settings_with(**{"held_out": 0, "num_generations": 2, "max_completion_length": 24} | changes)


@pytest.fixture(scope="module")
def track_process(tmp_path_factory):
    """One sandboxed process with the tools of TRACK, shared by the tests that leave it running."""
    folder = tmp_path_factory.mktemp("track")
    (folder / "t.py").write_text(CODE)
    with closing(RewardProcess(small_settings(**TRACK).task, folder, folder / "log")) as process:
        yield process


@pytest.fixture
def track(tool_model, track_process):
    def track(**changes):
        settings = small_settings(**TRACK | changes)
        return MultiTurnEnvironment(tool_model, [ROW], settings, frozenset([END]), track_process)

    return track


@pytest.fixture
def environment(tool_model, tmp_path):
    (tmp_path / "t.py").write_text(CODE + MORE)

    @contextmanager
    def environment(**changes):
        settings = small_settings(**changes)
        with closing(RewardProcess(settings.task, tmp_path, tmp_path / "log")) as process:
            yield MultiTurnEnvironment(tool_model, [ROW], settings, frozenset([END]), process)

    return environment


def scripted(task, *turns, rows=(ROW,)):
    """Has every episode write these turns, and returns the rewarded groups."""
    remaining = iter(turns)

    def write(jobs):
        tokens = [*next(remaining), END]
        return [Completion(tokens=(own := tokens[: job.max_tokens]), logprobs=[-1] * len(own)) for job in jobs]

    return play_and_reward(task, rows, task.training_job(rows, 0), write)


def test_an_episode_appends_results_and_errors_and_rewards_get_the_conversation_and_the_instance(environment):
    with environment(**TRACK, reward_weights=[2.0]) as task:
        (group,) = scripted(task, [DOUBLE, LEAP], [3, BAD_DOUBLE], [4])
        episode, decode = group.completions[0], task.prompter.tokenizer.decode
        assert decode(episode.prompt) == "<system>double<end><system>push<end><user>121<end><assistant>"
        assert decode(episode.tokens) == (
            f"{WORDS[DOUBLE]}{WORDS[LEAP]}<end><tool>4<end><tool>4<end><assistant>"
            f"3{WORDS[BAD_DOUBLE]}<end><tool><unknown><unknown><end><assistant>4<end>"
        )
        assert task.turns(ROW, episode) == [
            ("user", " 1"),
            ("assistant", WORDS[DOUBLE] + WORDS[LEAP]),
            *[("tool double", "4"), ("tool push", "4")],
            *[("assistant", f"3{WORDS[BAD_DOUBLE]}"), ("tool double", "{'error': '0'}")],
            ("assistant", "4"),
        ]
    assert group.parts == {"talkative": (4 + 16 / 9,) * 2, "Track": (1, 1)}
    assert group.rewards == (2 * (4 + 16 / 9) + 1,) * 2
    metrics = metrics_of([group])
    names = "completions/mean_length", "entropy", "tools/call_frequency", "tools/failure_frequency"
    assert [metrics[name] for name in names] == pytest.approx([8, 1, 3, 1 / 3])


@pytest.mark.parametrize(
    ("changes", "turns", "length"),
    [
        ({"max_tool_calling_iterations": 0}, 1, 2),
        ({"max_tool_calling_iterations": 2}, 3, 14),
        ({"max_completion_length": 11}, 2, 8),  # the second result does not fit
        ({"max_completion_length": 13}, 3, 13),  # the third turn is cut off
    ],
)
def test_an_episode_ends_at_its_limits(track, changes, turns, length):
    episode = scripted(track(**changes), *[[PUSH]] * 9)[0].completions[0]
    assert (len(episode.turns), len(episode.tokens), episode.turns[-1].stop) == (turns, length, length)


@pytest.mark.parametrize(
    ("tool", "call", "result"),
    [
        ("exits", DOUBLE, "{'error': '3'}"),
        ("sleeps", DOUBLE, "{'error': 'It took over 0.2 s.'}"),
        ("dozes", DOUBLE, "{'error': 'It took over 0.2 s.'}"),
        ("double", PUSH, "{'error': 'Tool push not found.'}"),
        ("meets", DOUBLE, "4"),  # only if the calls of both groups are under way at once
    ],
)
def test_what_a_tool_does_goes_back_to_the_model(environment, tool, call, result):
    with environment(tools=[f"t.py:{tool}"], reward_funcs=["t.py:last_result"], tool_timeout_seconds=0.2) as task:
        group, _ = scripted(task, [call], [1], rows=[ROW, ROW])
        assert (task.turns(ROW, group.completions[0])[1][1], group.rewards) == (result, (3, 3))


def test_a_crash_costs_its_episodes_and_not_the_next(environment):
    with environment(**TRACK | {"tools": ["t.py:crashes"]}) as task:
        (lost,), (later,) = scripted(task, [DOUBLE]), scripted(task, [PUSH], [1])
    assert (all(map(isnan, lost.rewards)), "line 1" in lost.failures[0], "crashed" in lost.failures[0]) == (True,) * 3
    assert (later.failures, later.parts["Track"]) == ((), (2, 2))


def test_rows_pick_their_environment_and_instances_are_used_again(environment):
    def row(name, start=1):
        return replace(ROW, columns={"environment": name, "start": start})

    with environment(environment_factory="t.py:BOTH", reward_funcs=[]) as task:
        task.advance([task.begin(row("counted"), task.training_job([ROW], 0))])  # and dropped
        gc.collect()
        for _ in range(2):
            track, counted, unknown = scripted(task, [1], rows=[row("track"), row("counted"), row("other")])
            assert (track.rewards, sorted(counted.rewards), isnan(track.parts["Counted"][0])) == ((1, 1), [0, 1], True)
        (failed,) = scripted(task, [1], rows=[row("counted", 0)])
    assert counted.completions[0].prompt != counted.completions[1].prompt
    assert "'other', and not one of: track, counted" in unknown.failures[0]
    assert "reset failed: ZeroDivisionError" in failed.failures[0]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"tools": ["t.py:undescribed"]}, "undescribed.*no docstring"),
        ({"environment_factory": "t.py:made"}, "The environment t.py:made failed.*not a function"),
        ({"environment_factory": "builtins:object"}, "must have a `reset`"),
    ],
)
def test_code_that_will_not_do_is_explained(environment, changes, message):
    with pytest.raises(RewardError, match=message), environment(**changes):
        pass


@pytest.mark.parametrize("tier", ["probation", "screened"])
@pytest.mark.parametrize("false_turn", [None, 0, 1, 2])
def test_every_turn_is_audited_and_only_its_sampler_is_blamed(track, tool_model, tier, false_turn):
    policy = Policy(tool_model, torch.device("cpu"), trainable=True)
    engine = BuiltinEngine(policy)
    task = track(num_generations=24, max_completion_length=64)
    job = task.training_job([ROW], 5)
    group = task.begin(ROW, job)
    for turn in range(3):
        task.advance([group])
        jobs = [each.for_turn(7) if turn == false_turn else each for each in group.jobs]
        group.add(generate(engine, *jobs), Source(f"node {turn}"))
    play(task, [group], lambda jobs: generate(engine, *jobs), Source("node 3"))
    groups = task.reward([ROW], job, group.completions)
    plan = AuditPlan({part_number(0, n): RemoteGroup(s.sampler, job, 0, tier) for n, s in enumerate(group.sources)})
    backend = backend_of(policy, settings_with().grpo)
    weights = backend.master[:].clone()
    result = train_step(backend, groups, plan, lambda _: weights)
    blamed = result.verdict.fault and plan.groups[result.verdict.fault.group].sampler
    assert blamed == (None if false_turn is None else f"node {false_turn}")
    if false_turn is None:
        assert (result.loss.screened.keys(), max(result.loss.screened.values()) < 0.01) == (plan.groups.keys(), True)

import pytest

from pulse_swarm.data.rows import Row
from pulse_swarm.rewards import exact_match, last_number
from pulse_swarm.rl.samples import Completion
from pulse_swarm.rl.task import Share, Task
from pulse_swarm.run import presets
from support.runs import settings_with

END = 10


def task_with(model, **changes):
    preset = presets.successor()
    return Task(model, preset.rows, settings_with(preset.settings, **changes), frozenset([END]))


def test_trainers_walk_disjoint_shares_that_cover_all_but_the_held_out(tiny_model):
    task = task_with(tiny_model, prompts_per_step=12)
    shares = [[row for batch in range(26) for row in task.draw(Share(slot, 3), batch)] for slot in range(3)]
    drawn = [row for share in shares for row in share]
    assert len(drawn) == len(set(drawn)) == 1000 - 64
    assert set(drawn).isdisjoint(task.held_out)
    assert task.draw(Share(0, 3), 26) != task.draw(Share(0, 3), 0), "the second pass has another order"


@pytest.mark.parametrize(("require_stop", "rewards"), [(True, (1, 0, 0)), (False, (1, 1, 0))])
def test_a_truncated_answer_can_be_made_worthless(tiny_model, require_stop, rewards):
    task, rows = task_with(tiny_model, require_stop=require_stop, num_generations=3), [Row("1 2 3", "4")]
    completions = [Completion(tokens=tokens, log_probs=(0, 0)) for tokens in ((4, END), (1, 4), (5, END))]
    (group,) = task.score(rows, task.training_job(rows, seed=0), completions)
    assert (group.prompt, group.rewards) == ((1, 2, 3), rewards)


@pytest.mark.parametrize(
    ("completion", "answer", "reward"),
    [
        ("2 + 3 = 5.", "5", 1),
        ("5 + 1", "5", 0),
        ("7-5", "5", 1),
        ("it is -5", "5", 0),
        ("$1,234.50", "#### 1234.5", 1),
        ("3,4", 4, 1),
        ("five", "five", 0),
    ],
)
def test_last_number(completion, answer, reward):
    assert last_number(completions=[completion], answer=[answer], prompts=[""]) == [reward]


def test_exact_match():
    assert exact_match(completions=[" Paris\n", "paris", "4"], answer=["Paris", "Paris", 4]) == [1, 0, 1]

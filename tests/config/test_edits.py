"""What an edit of a run's files comes to, and a held-out set of one's own."""

import json

import pytest

from pulse_bootstrap.create_run import create_or_resume_run
from pulse_swarm.config.draft import Draft
from pulse_swarm.config.edits import Edits
from pulse_swarm.errors import UserError
from pulse_swarm.monitor.events import EventLog
from pulse_swarm.store.folder import StateFolder
from support.trainers import trainer_in


def rows(*numbers):
    return "".join(json.dumps({"prompt": " ".join(str(number)), "answer": "1"}) + "\n" for number in numbers)


@pytest.fixture
def folder(tmp_path, tiny_model):
    (tmp_path / "train.jsonl").write_text(rows(*range(20)))
    (tmp_path / "test.jsonl").write_text(rows(19, 20, 21))
    (tmp_path / "r.py").write_text("def f(completions, **_):\n    return [0] * len(completions)\n")
    task = '[task]\nreward_funcs = ["r.py:f"]\neval_every = 5\n[grpo]\ntemperature = 1.0\nbeta = 0.0\n'
    (tmp_path / "run.toml").write_text(
        f'model = "{tiny_model}"\ndata = "train.jsonl"\neval_data = "test.jsonl"\n{task}'
    )
    with StateFolder.claim(tmp_path / "bootstrap") as folder:
        create_or_resume_run(tmp_path / "run.toml", folder, EventLog(None))
        yield folder


def edited(folder, name, old, new):
    path = folder.path.with_name(name)
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))
    return Edits(Draft.read(folder.run_file), folder.run().body, folder.blobs)


def test_a_trainer_scores_all_of_the_own_set_and_trains_on_none_of_it(folder):
    folder.code_folder(folder.run().body)
    environment = trainer_in(folder).parts.environment
    environment.close()
    assert [row.prompt for row in environment.held_out] == ["1 9", "2 0", "2 1"]
    assert [row.prompt.replace(" ", "") for row in environment.training] == list(map(str, range(19)))
    assert any("held out: 1 of" in note for note in Draft.read(folder.run_file).notes)
    with pytest.raises(UserError, match="one file, with no dataset_test_split"):
        edited(folder, "run.toml", "eval_data", "dataset_test_split")


@pytest.mark.parametrize(
    ("name", "old", "new", "line", "restarts_scores"),
    [
        ("run.toml", "beta = 0.0", "beta = 0.1", "grpo.beta: 0.0 -> 0.1", False),
        ("run.toml", "eval_every = 5", "eval_every = 6", "task.eval_every: 5 -> 6", False),
        ("run.toml", "temperature = 1.0", "temperature = 0.5", "grpo.temperature: 1.0 -> 0.5", True),
        ("train.jsonl", rows(3), rows(30, 31), "data: 2 rows added and 1 removed, of 23", False),
        ("test.jsonl", rows(21), rows(22), "data: 1 row added and 1 removed, of 22", True),
        ("r.py", "[0]", "[1]", "    +    return [1] * len(completions)", True),
    ],
)
def test_only_what_changes_a_scores_meaning_restarts_the_scores(folder, name, old, new, line, restarts_scores):
    edits = edited(folder, name, old, new)
    assert (list(edits.lines())[-1], edits.manifest.scoring, edits.formerly_trained_on) == (line, restarts_scores, 0)
    assert not any(change.why_fixed for change in edits.changes)


def test_a_training_prompt_that_becomes_held_out_is_counted_and_lost_data_can_be_replaced(folder):
    assert edited(folder, "test.jsonl", rows(21), rows(4, 5)).formerly_trained_on == 2
    folder.blobs.delete(folder.run().body.data.hash)
    edits = edited(folder, "test.jsonl", rows(4), "")
    assert edits.changes_scores and list(edits.lines())


def test_a_model_folder_that_is_gone_is_no_change_but_another_model_is(folder, tiny_model):
    assert edited(folder, "run.toml", str(tiny_model.parent), "/gone").changes == []
    (change,) = edited(folder, "run.toml", tiny_model.name, "another").changes
    assert change.name == "model" and change.why_fixed


def test_a_data_sets_own_split_is_held_out(tmp_path, monkeypatch):
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "cache")
    (tmp_path / "set").mkdir()
    (tmp_path / "set" / "train.jsonl").write_text(rows(1, 2, 3))
    (tmp_path / "set" / "test.jsonl").write_text(rows(4, 5, 6))
    (tmp_path / "run.toml").write_text('model = "m"\ndata = "set"\ndataset_test_split = "test[:2]"')
    draft = Draft.read(tmp_path / "run.toml")
    assert ([row.prompt for row in draft.rows], draft.file.task.held_out) == (list("12345"), 2)

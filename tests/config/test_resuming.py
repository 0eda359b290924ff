"""A run that has begun keeps its settings and its rows, whatever a later release makes of its files."""

import pytest

from pulse_bootstrap.create_run import create_or_resume_run
from pulse_swarm.errors import UserError
from pulse_swarm.monitor.events import EventLog
from pulse_swarm.store.folder import StateFolder

OLD_DEFAULTS = '[task]\nheld_out = 0\nreward_funcs = ["last_number"]\n[swarm]\nlocal_momentum = false\n'


@pytest.fixture
def start(tmp_path, tiny_model):
    def start(settings=OLD_DEFAULTS, rows="1;3141\n"):
        (tmp_path / "a.csv").write_text(f"prompt;answer\n{rows}")
        (tmp_path / "run.toml").write_text(f'model = "{tiny_model}"\ndata = "a.csv"\n{settings}')
        events, logged = EventLog(None), []
        events.subscribe(logged.append)
        with StateFolder.claim(tmp_path / "bootstrap") as folder:
            create_or_resume_run(tmp_path / "run.toml", folder, events)
            return folder.run(), [event["text"] for event in logged if event["event"] == "warning"]

    return start


def test_a_file_that_names_no_rule_or_reward_keeps_those_of_its_run(start):
    assert start() == start("[task]\nheld_out = 0\n")
    _, (warning,) = start(OLD_DEFAULTS.replace("false", "true"))
    assert "a run cannot change: swarm.local_momentum: false -> true" in warning


def test_a_run_does_not_go_on_in_public_once_its_file_says_private(start):
    start()
    with pytest.raises(UserError, match="lets fewer people in"):
        start(f"private = true\n{OLD_DEFAULTS}")


def test_a_run_resumes_once_a_removed_alias_is_renamed(start):
    settings = '[task]\nheld_out = 0\nreward_funcs = "last_number"\nnum_generations_eval = 2\n'
    begun = start(settings)
    with pytest.raises(UserError, match="eval_samples is now called num_generations_eval"):
        start(settings.replace("num_generations_eval", "eval_samples"))
    assert start(settings) == begun


@pytest.mark.parametrize(
    ("edit", "said"),
    [
        ({"rows": "1;3142\n"}, "differ in data. To apply that: pulse-swarm amend --state-dir"),
        ({"rows": "1;3.141\n"}, "line 2 has 3.141"),
        ({"settings": f"rounds = 7\n{OLD_DEFAULTS}"}, "differ in rounds: 100 -> 7. To apply"),
    ],
)
def test_with_edited_files_a_run_goes_on_as_it_was_and_says_what_differs(start, edit, said):
    run, _ = start()
    resumed, (warning,) = start(**edit)
    assert resumed == run and "the run goes on" in warning and said in warning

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
    with pytest.raises(UserError, match="cannot change"):
        start(OLD_DEFAULTS.replace("false", "true"))


def test_a_run_resumes_once_a_removed_alias_is_renamed(start):
    settings = '[task]\nheld_out = 0\nreward_funcs = "last_number"\nnum_generations_eval = 2\n'
    begun = start(settings)
    with pytest.raises(UserError, match="eval_samples is now called num_generations_eval"):
        start(settings.replace("num_generations_eval", "eval_samples"))
    assert start(settings) == begun


@pytest.mark.parametrize(("rows", "cause"), [("1;3142\n", "other rows"), ("1;3.141\n", "line 2 has 3.141")])
def test_other_rows_stop_a_run_unless_another_release_read_its_data(start, tmp_path, rows, cause):
    run, _ = start()
    with pytest.raises(UserError, match=r"cannot change|line 2"):
        start(rows=rows)
    (tmp_path / "bootstrap" / "data-reader").unlink()
    resumed, (warning,) = start(rows=rows)
    assert (resumed, "goes on with the rows that it began with" in warning, cause in warning) == (run, True, True)

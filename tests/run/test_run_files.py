import shutil
from pathlib import Path

import pytest

from pulse_swarm.errors import UserError
from pulse_swarm.run import presets
from pulse_swarm.run.creation import create_run
from pulse_swarm.run.data import Row, parse_rows, read_rows, split_rows
from pulse_swarm.run.runfile import RunFile
from pulse_swarm.run.settings import GrpoSettings

ROWS = '{"prompt": "caf\u00e9\u2028?", "answer": 4}\n\n{"prompt": "b", "answer": "x", "extra": 1}'


def test_init_writes_a_run_that_loads_and_never_overwrites_one(tmp_path):
    path = create_run(tmp_path, rounds=7, is_open=True)
    loaded = RunFile.load(path)
    assert loaded.settings() == presets.sums().settings.model_copy(update={"rounds": 7, "open": True})
    assert read_rows(tmp_path / loaded.data) == presets.sums().rows
    with pytest.raises(UserError, match="already exists"):
        create_run(tmp_path)


def test_own_data_gets_the_papers_settings_and_paths_relative_to_the_run_file(tmp_path, tiny_model, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(tiny_model, "my model")
    Path('a "b".jsonl').write_text(ROWS)
    loaded = RunFile.load(create_run(Path("run"), model="my model", data=Path('a "b".jsonl')))
    assert (loaded.model, loaded.data, loaded.grpo) == ("../my model", '../a "b".jsonl', GrpoSettings())


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (
            "learning_rate = 2e-05",
            "lerning_rate = 2e-05",
            r"'lerning_rate' under \[grpo\]. Did you mean 'learning_rate'",
        ),
        ("rounds =", "inner_steps =", r"Did you mean 'inner_steps' under \[swarm\]"),
        ("[swarm]", "[swram]", "Did you mean 'swarm'"),
        ("model =", "modle =", "Did you mean 'model'"),
        ("rounds =", "zzz =", "Remove it"),
        ('"packed"', '"packd"', "swarm.exchange: .*'packed', 'exact' or 'dense'"),
        ('"last_number"', '"last"', "task.reward: .*exact_match or last_number"),
        ("inner_steps = 2", "inner_steps = 0", "swarm.inner_steps: .*greater than or equal to 1"),
        ("inner_steps = 2", "inner_steps = true", "swarm.inner_steps: .*integer"),
        ("temperature = 1.0", "temperature = nan", "grpo.temperature"),
        ("format = 1", "format = 2", "format 2.*Upgrade"),
        ('name = "sums"', "name = sums", "not valid TOML.*line 5"),
    ],
)
def test_a_mistake_in_the_run_file_is_named(tmp_path, old, new, message):
    path = create_run(tmp_path)
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new, 1))
    with pytest.raises(UserError, match=message):
        RunFile.load(path)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_data_reads_the_same_however_it_was_saved(encoding, newline):
    content = ROWS.replace("\n", newline).encode(encoding)
    assert parse_rows(content, "data") == [Row("caf\u00e9\u2028?", "4"), Row("b", "x")]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (b"prompt,answer", "line 2 is not JSON"),
        (b"[1]", "line 2 is not a JSON object"),
        (b'{"question": "a", "answer": "b"}', "line 2 needs some text under \"prompt\".*'question'"),
        (b'{"prompt": "a"}', 'line 2 needs .* "answer"'),
        (b'{"prompt": "caf\xe9"}', "line 2 is not UTF-8"),
        (b"", "no rows"),
    ],
)
def test_a_bad_row_is_named(line, message):
    with pytest.raises(UserError, match=message):
        parse_rows(b"\n" + line, "data")


def test_a_repeated_prompt_is_never_on_both_sides_of_the_split():
    rows = [Row(str(number % 10), str(number)) for number in range(40)]
    training, held_out = split_rows(rows, held_out=3, seed=1)
    assert (len(training), len(held_out)) == (28, 12)
    assert {row.prompt for row in training}.isdisjoint(row.prompt for row in held_out)
    with pytest.raises(UserError, match="none to train on"):
        split_rows(rows, held_out=10, seed=1)

"""Data files as people save them: each reads as the clean one does, or is refused with its row and the cause."""

import csv
import io
import json
import sys

import pyarrow
import pyarrow.parquet
import pytest

from pulse_swarm.envs.datasets.columns import Columns
from pulse_swarm.envs.datasets.load import load_table
from pulse_swarm.envs.datasets.rows import Row, format_rows, parse_rows, split_rows
from pulse_swarm.errors import UserError

CLEAN = [
    {"question": 'Caf\u00e9; "tea", or\u2028both?', "answer": "1234", "level": 1},
    {"question": "Two\nlines", "answer": "0.5", "level": 2},
    {"question": "a\tb", "answer": "-7", "level": 30},
]
NUMBERS = [row | {"answer": json.loads(row["answer"])} for row in CLEAN]
CHAT = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "2+3?"}]


def jsonl(rows, **options):
    return "".join(json.dumps(row, ensure_ascii=False, **options) + "\n" for row in rows)


def csv_text(rows=CLEAN, header=("question", "answer", "level"), **dialect):
    text = io.StringIO()
    csv.writer(text, lineterminator="\n", **dialect).writerows([header, *(row.values() for row in rows)])
    return text.getvalue()


def parquet(rows):
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), file := io.BytesIO())
    return file.getvalue()


@pytest.fixture
def read(tmp_path):
    def read(name, content, need_answers=True, **mapping):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        columns = Columns(**mapping)
        table = load_table(name, tmp_path, columns.names, None, "train")
        read.notes = table.notes
        return list(parse_rows(format_rows(columns.resolve(table).rows(need_answers=need_answers)).encode()))

    return read


ENCODINGS = [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n"), ("utf-16-le", "\n"), ("utf-8", "\r")]
TEXTS = {
    "lines.jsonl": jsonl(CLEAN),
    "numbers.jsonl": jsonl(NUMBERS),
    "floats.jsonl": jsonl(row | {"answer": float(row["answer"])} for row in CLEAN),
    "blank lines.jsonl": "\n" + jsonl(CLEAN).replace("}\n", "}\n \n"),
    "indented.jsonl": jsonl(CLEAN, indent=2),
    "lines.json": jsonl(CLEAN),
    "list.json": json.dumps(CLEAN, indent=1),
    "wrapped.json": json.dumps({"version": 1, "data": CLEAN}),
    "columns.json": json.dumps({name: [row[name] for row in CLEAN] for name in CLEAN[0]}),
    "pandas.json": json.dumps({name: {n: row[name] for n, row in enumerate(NUMBERS)} for name in CLEAN[0]}),
    "no suffix": jsonl(CLEAN),
    "plain.csv": csv_text(),
    "QUOTED.CSV": csv_text(quoting=csv.QUOTE_ALL),
    "semicolons.csv": csv_text(delimiter=";").replace("0.5", "0,5"),
    "grouped.csv": csv_text(delimiter=";").replace("0.5", "0,5").replace("1234", "1.234,0"),
    "exponents.csv": csv_text().replace("1234", "1.234E+03").replace(",30", ",30.0"),
    "padded.csv": csv_text(header=("question", " answer", " level")).replace(",1234,", ",   1234 , "),
    "total.csv": csv_text() + "Total,1227.5,33\n",
    "apart.jsonl": jsonl(CLEAN).replace("\u00e9", "e\u0301", 1),
    "tabs.tsv": csv_text(delimiter="\t"),
    "tabs.txt": csv_text(delimiter="\t"),
    "titled.csv": "Questions, for the run,,\n,,\n" + csv_text(),
    "hinted.csv": "sep=;\n" + csv_text(delimiter=";"),
    "blank rows.csv": "\n" + csv_text().replace(",1\n", ",1\n\n,,\n") + ",,\n",
    "spare columns.csv": csv_text([row | {"": ""} for row in CLEAN], (" question", "answer ", "level", "")),
    "joined.csv": csv_text(CLEAN[:1]) + csv_text(CLEAN[1:]),
}


@pytest.mark.parametrize("name", TEXTS)
def test_every_way_of_saving_reads_the_same(read, name):
    for encoding, newline in ENCODINGS:
        rows = read(name, TEXTS[name].replace("\n", newline).encode(encoding))
        assert [(row.prompt, row.columns["answer"], row.columns["level"]) for row in rows] == [
            tuple(row.values()) for row in CLEAN
        ]
    assert len(read.notes) == (name in ("titled.csv", "hinted.csv", "joined.csv", "total.csv"))


def test_parquet_reads_as_json_lines_do(read):
    assert read("a.parquet", parquet(NUMBERS)) == read("a.jsonl", jsonl(CLEAN))


@pytest.mark.parametrize("header", ["prompt,answer", "Question,ANSWER", "PROBLEM,Solution"])
def test_the_usual_names_are_guessed_in_any_case(read, header):
    (row,) = read("a.csv", f"{header}\n2+3?,007\n")
    assert (row.prompt, row.columns["answer"]) == ("2+3?", "007")


def test_a_mapping_and_a_template(read):
    text = "My sums\nx;y;Total;answer\n2;3;5;no\n"
    (row,) = read("a.csv", text, template=r"{X}+{y}? Use \boxed{} {z}", answer="total")
    assert row == Row(r"2+3? Use \boxed{} {z}", {"x": 2, "y": 3, "Total": 5, "answer": "5"})
    assert read("a.csv", text, prompt="y", answer="x", answers_as_text=False)[0].columns["answer"] == 2


def test_conversations_and_nested_columns_survive_each_format(read):
    rows = [{"prompt": CHAT, "tests": [[1, 2], [3]]}]
    expected = [Row(CHAT, {"tests": [[1, 2], [3]]})]
    assert read("a.jsonl", jsonl(rows), False) == read("a.parquet", parquet(rows), False) == expected
    assert read("a.csv", csv_text([{"prompt": json.dumps(CHAT)}], ["prompt"]), False) == [Row(CHAT, {})]


@pytest.mark.parametrize(
    ("cells", "answers"),
    [
        ("3.141 0.5 7", ["3.141", "0.5", "7"]),
        ("3,141 0,5 7", ["3.141", "0.5", "7"]),
        ("1.250 1.000.000 2,5", ["1250", "1000000", "2.5"]),
        ("1.10 1.2", ["1.10", "1.2"]),
        ("12345678901234567890 1", ["12345678901234567890", "1"]),
    ],
)
def test_each_column_of_a_semicolon_file_shows_its_own_notation(read, cells, answers):
    text = "prompt;price;answer;size\n" + "".join(f"a;1,2;{cell};1.500\n" for cell in cells.split())
    rows = read("a.csv", text)
    assert [row.columns["answer"] for row in rows] == answers
    assert (rows[0].columns["price"], rows[0].columns["size"]) == (1.2, "1.500")


@pytest.mark.parametrize("delimiter", ",;\t")
@pytest.mark.parametrize("quoting", [csv.QUOTE_ALL, csv.QUOTE_MINIMAL])
def test_indentation_is_kept(read, delimiter, quoting):
    rows = [{"question": '    def f():\n        return "1"\n', "answer": "    return x"}]
    (row,) = read("a.csv", csv_text(rows, ("question", "answer"), delimiter=delimiter, quoting=quoting))
    assert row == Row(rows[0]["question"], rows[0])


VERL = {"prompt": CHAT, "reward_model": {"style": "rule", "ground_truth": "5"}, "extra": {"hints": ["Add.", "Count."]}}


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.jsonl", jsonl([VERL])),
        ("a.parquet", parquet([VERL])),
        ("a.csv", csv_text([{name: json.dumps(cell) for name, cell in VERL.items()}], list(VERL))),
        ("pandas.csv", csv_text([VERL], list(VERL))),
    ],
    ids=lambda value: str(value)[:12],
)
def test_verls_layout_and_dotted_names(read, name, content):
    assert [(row.prompt, row.columns["answer"]) for row in read(name, content)] == [(CHAT, "5")]
    (row,) = read(name, content, prompt="Extra.hints.1", answer="reward_model.style")
    assert (row.prompt, row.columns["answer"]) == ("Count.", "rule")
    (row,) = read(name, content, template="{prompt} {extra.hints.0}")
    assert row.prompt == [CHAT[0], {"role": "user", "content": "2+3? Add."}]


@pytest.mark.parametrize(
    ("cell", "answer", "text"),
    [
        ([3, 1.0, 2.5], "6", "3, 1, 2.5"),
        (["red", "it's blue"], "red", "red\nit's blue"),
        (["red", "blue"], "B", "A) red\nB) blue"),
        ([8, 9], "B", "A) 8\nB) 9"),
        (["A)8", "B)9"], "B", "A)8\nB)9"),
        ({"text": ["red", "blue"], "label": ["A", "B"]}, "B", "A) red\nB) blue"),
        ([{"label": "A", "text": "red"}], "A", "A) red"),
        ({"A": "red", "B": "blue"}, "B", "A: red\nB: blue"),
        ([[1, 2], [3, 4]], "1", "1, 2\n3, 4"),
    ],
)
def test_a_list_in_a_template_is_written_as_a_person_would(read, cell, answer, text):
    (row,) = read("a.jsonl", jsonl([{"x": cell, "answer": answer, "n": 1}]), template=r"{x} \boxed{answer}")
    assert row.prompt == text + r" \boxed{answer}"


def test_a_long_file_shows_progress(tmp_path, monkeypatch):
    monkeypatch.setattr("pulse_swarm.envs.datasets.table.PROGRESS_ROWS", 2)
    (tmp_path / "a.jsonl").write_text(GOOD * 5)
    shown, table = [], load_table("a.jsonl", tmp_path, (), None, "train")
    rows = Columns().resolve(table).rows(need_answers=True, progress=lambda *report: shown.append(report))
    assert (shown, rows[-1].place[-15:]) == (
        [("reading the rows", 2, 5), ("reading the rows", 4, 5)],
        "a.jsonl, line 5",
    )


def test_quotes_in_a_tsv_file_need_no_escape(read):
    assert read("a.tsv", 'prompt\tanswer\n"Ten" less 1?\t9\n')[0].prompt == '"Ten" less 1?'


GOOD = '{"prompt": "a", "answer": "b"}\n'


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", GOOD + "prompt,answer\n", "line 2 is not JSON"),
        ("a.jsonl", GOOD + '{"prompt": "a", "answer": "b"\n' + GOOD, "line 2 is not JSON"),
        ("a.jsonl", GOOD + "\n[1]\n", "line 3 is not a JSON object"),
        ("a.jsonl", GOOD + '{"question": "a", "answer": "b"}', "line 2 needs some text under \"prompt\".*'question'"),
        ("a.jsonl", GOOD + '{"prompt": "a", "answer": NaN}', 'line 2 needs .* "answer"'),
        ("a.jsonl", GOOD + '{"prompt": "a", "prompt": "b"}', "line 2: an object has 'prompt' twice"),
        ("a.jsonl", GOOD + '{"prompt": ["a"], "answer": 1}', "line 2 needs a prompt that is text, or messages"),
        ("a.jsonl", GOOD + '{"prompt": "\\ud83d", "answer": 1}', "line 2 has half of a Unicode character"),
        ("a.jsonl", GOOD.encode() + b'{"prompt": "caf\xe9"}', "line 2 is not UTF-8"),
        ("a.jsonl", GOOD.encode("utf-16")[:-1], "line 1 is not UTF-8"),
        ("a.jsonl", GOOD + "\0", "line 2 has a NUL character. Remove it, or save the file as UTF-8"),
        ("a.jsonl", '{"text": "a", "label": 1}', "no column named prompt.*'text', 'label'.*prompt_column"),
        ("a.jsonl", '{"prompt": "a", "label": 1}', "needs answers.*'label'.*answer_column"),
        ("a.jsonl", '{"prompt": "a", "completions": 1}', "'completions', which reward functions get anyway"),
        ("a.json", '[{"prompt": "a", "answer": 1}, {"prompt": " ", "answer": 1}]', "row 2 needs some text"),
        ("a.jsonl", "\n", "no rows"),
        ("a.csv", "prompt,answer\n", "no rows"),
        ("a.csv", 'prompt,answer\n"a\nb",1\nsay 1, 2,3\n', "line 4 has 3 cells, and the header has 2"),
        ("a.csv", "prompt,answer\na,1\nTotal: 1\n", "line 3 has 1 cell"),
        ("a.csv", "prompt,answer\na,1\n,2\n", "line 3 needs some text"),
        ("a.csv", 'prompt,answer\na,1\n"b,2\nc,3\n', "line 3 has a stray quote"),
        ("a.csv", "prompt;answer\na;1,234\n", "line 2 has 1,234, which may be 1234 or 1.234"),
        ("a.csv", "prompt,answer,answer\na,1,2\n", "line 1 names the column 'answer' twice"),
        ("a.csv", "2+3?,5\n1+1?,2\n", "has no header: line 1"),
        ("a.tsv", "Name the capital of France in one word\tParis\n", "has no header.*a tab between"),
        ("a.csv", "cat,chat\ndog,chien\n", "no column named prompt.*add a header"),
        ("a.csv", "prompt;answer\na;1,2\nb;3.141\n", "line 3 has 3.141, which may be 3141 or the decimal"),
        ("a.csv", "prompt;answer\na;1.250\nb;7\n", "line 2 has 1.250, which may be 1250"),
        ("a.csv", "prompt;answer\na;0.5\nb;1,2\n", "line 3 has 1,2, which may be 1.2 or the list 1, 2"),
        ("a.csv", "prompt;answer\na;1,2\nb;1,2,3\n", "line 2 has 1,2, which may be"),
        ("a.csv", "prompt,answer\na,5\nb,(7)\n", r"line 3 has \(7\), which may be -7"),
        ("a.csv", "prompt,answer\na,5\nb,#DIV/0!\n", "line 3 needs text or a number"),
        ("a.csv", "prompt,answer\n\"[{'role': 'user', 'content': 'a'\",1\n", "line 2 needs a prompt that is text"),
        ("a.jsonl", '{"prompt": "a", "answer": ["1"]}', 'name the column "answer.0"'),
        ("a.jsonl", GOOD + GOOD.replace('"a"', f'"{"a" * 1_000_001}"'), "line 2 has a prompt of 1,000,001.*1,000,000"),
        ("a.json", f"[{GOOD}\n{GOOD}]", "line 1 is not JSON"),
        ("a.json", f"[{GOOD}]\n[{GOOD}]", "line 3 follows the end of a list"),
        ("a.xlsx", b"PK\x03\x04...", "workbook or an archive"),
        ("a.parquet", parquet(CLEAN)[:-9], "not a whole Parquet file"),
        ("a.parquet", parquet([CLEAN[0], CLEAN[1] | {"answer": None}]), "row 2 needs text or a number"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_bad_row_is_named(read, name, content, message):
    with pytest.raises(UserError, match=message):
        read(name, content)


def test_a_slice_of_rows_outlives_them():
    rows = [Row(str(number), {}) for number in range(5)]
    every_other = parse_rows(format_rows(rows).encode())[::2]
    assert (list(every_other), every_other[-1].place) == (rows[::2], "row 5 of the data")


def test_a_repeated_prompt_is_never_on_both_sides_of_the_split():
    rows = [Row([{"role": "user", "content": str(number % 10)}], {"answer": number}) for number in range(40)]
    training, held_out = split_rows(rows, held_out=3, seed=1)
    assert (len(training), len(held_out)) == (28, 12)
    assert {row.question for row in training}.isdisjoint(row.question for row in held_out)
    with pytest.raises(UserError, match="none to train on"):
        split_rows(rows, held_out=10, seed=1)


def test_a_data_set_laid_out_as_on_the_hub(tmp_path, monkeypatch):
    import datasets

    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    (folder := tmp_path / "org" / "sums" / "data").mkdir(parents=True)
    (folder / "train-00000-of-00001.parquet").write_bytes(parquet(CLEAN[:2]))
    (folder / "test-00000-of-00001.parquet").write_bytes(parquet(CLEAN[2:]))
    assert [each.fields for each in load_table("org/sums", tmp_path, (), None, "train").records()] == CLEAN[:2]
    with pytest.raises(UserError, match="dataset_train_split"):
        load_table("org/sums", tmp_path, (), None, "dev")

    monkeypatch.setitem(sys.modules, "datasets", None)
    with pytest.raises(UserError, match=r"pip install '.\[hub\]'"):
        load_table("org/other", tmp_path, (), None, "train")

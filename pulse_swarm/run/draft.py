"""A run file with its data and reward code, read and checked. That takes no time, unlike loading the model."""

import ast
import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from pulse_swarm.data.columns import Columns
from pulse_swarm.data.rows import Row, format_rows, split_rows
from pulse_swarm.data.sources import is_hub_id, read_data_set, read_table
from pulse_swarm.data.table import Table
from pulse_swarm.data.text import read_file
from pulse_swarm.errors import UserError
from pulse_swarm.protocol.messages import CODE_FILE_PATTERN, MAX_CODE_BYTES
from pulse_swarm.rewards import NEED_ANSWERS
from pulse_swarm.rewards.answers import is_numeric
from pulse_swarm.run.runfile import RunFile


@dataclass(frozen=True)
class Draft:
    path: Path
    file: RunFile
    table: Table
    rows: list[Row]
    code: dict[str, bytes]
    """By file name."""

    @classmethod
    def read(cls, path: Path) -> Self:
        file = RunFile.load(path)
        table = load_table(file.data, path.parent, file.columns, file.dataset_config, file.dataset_train_split)
        need_answers = not NEED_ANSWERS.isdisjoint(file.task.reward_funcs)
        rows = file.columns.found_in(table).rows(table, need_answers=need_answers)
        split_rows(rows, file.task.held_out, file.seed)
        return cls(path, file, table, rows, read_code(file, path.parent))

    @property
    def notes(self) -> list[str]:
        """What the organiser should know of the data, though it is no error."""
        is_maths = "math_answer" in self.file.task.reward_funcs
        odd = [row for row in self.rows if is_maths and not is_numeric(str(row.columns["answer"]))]
        if not odd:
            return self.table.notes
        first = f"{odd[0].place} has {str(odd[0].columns['answer'])[:40]!r}"
        return [*self.table.notes, f"{len(odd):,} of the answers are neither a number nor marked as final: {first}."]

    @property
    def data(self) -> bytes:
        return format_rows(self.rows).encode()

    @property
    def data_without_columns(self) -> bytes:
        """What a run has pinned if it began before rows kept their other columns."""
        pairs = ((record.fields.get("prompt"), record.fields.get("answer")) for record in self.table.records)
        return "".join(json.dumps({"prompt": p, "answer": str(a)}, default=str) + "\n" for p, a in pairs).encode()

    @property
    def model_folder(self) -> Path | None:
        folder = locate(self.file.model, self.path.parent)
        return folder if folder.is_dir() else None

    @property
    def model_name(self) -> str:
        """For all to see, so a folder goes by its last part only."""
        name = self.model_folder.resolve().name if self.model_folder else self.file.model
        return f"{name}@{self.file.revision}"[:200] if self.file.revision else name[:200]


def locate(path: str, folder: Path) -> Path:
    return folder / Path(path).expanduser()


def load_table(data: str, folder: Path, columns: Columns, config: str | None, split: str) -> Table:
    if is_hub_id(data, folder):
        return read_data_set(data, config, split)
    path = locate(data, folder)
    return read_data_set(str(path.resolve()), config, split) if path.is_dir() else read_table(path, columns.names)


def read_code(file: RunFile, folder: Path) -> dict[str, bytes]:
    """Trainers get all the files in one folder."""
    code: dict[str, bytes] = {}
    for path in (locate(name, folder) for name in file.task.code_files):
        content = read_file(path, "Paths of reward files are relative to the run file.")
        if code.setdefault(path.name, content) != content:
            raise UserError(f"Two reward files are named {path.name}. Rename one.")
        if not re.fullmatch(CODE_FILE_PATTERN, path.name):
            raise UserError(f"Rename {path}: a reward file's name has only letters, digits, and any of _ . -")
        if len(content) > MAX_CODE_BYTES:
            raise UserError(f"{path} is over {MAX_CODE_BYTES >> 20} MiB. What is that large belongs in the data.")
    for name in file.task.custom_rewards:
        if name.is_file:
            _check_source(code[name.without_folder().source], locate(name.source, folder), name.function)
    return code


def _check_source(source: bytes, path: Path, function: str) -> None:
    """As far as that can be done without running it, which only trainers and `check` do."""
    try:
        tree = ast.parse(source)
    except (SyntaxError, ValueError) as error:
        raise UserError(f"{path} is not valid Python: {error}.") from None
    names = {getattr(node, kind, None) for node in ast.walk(tree) for kind in ("name", "asname", "id")}
    if names.isdisjoint([function.partition(".")[0], "*", "__getattr__"]):
        defined = [node.name for node in tree.body if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef)]
        raise UserError(f"{path} does not define {function!r}. Its functions are: {', '.join(defined) or 'none'}.")

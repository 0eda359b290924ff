"""A run file with its data and reward code, read and checked without loading the model."""

import ast
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from pulse_swarm.config.run_file import RunFile
from pulse_swarm.envs.datasets.code_tasks import check_tests
from pulse_swarm.envs.datasets.load import is_hub_id, load_table, locate
from pulse_swarm.envs.datasets.review import LOST_BACKSLASH, review
from pulse_swarm.envs.datasets.rows import Row, Rows, check_held_out, store_rows, with_held_out_last
from pulse_swarm.envs.datasets.table import OnProgress, no_progress, read_bytes, tracked
from pulse_swarm.errors import UserError
from pulse_swarm.protocol.manifest import CODE_FILE_PATTERN, MAX_CODE_BYTES
from pulse_swarm.rewards.names import NEED_ANSWERS

SEEDS = 10_000  # to train on, where there is no data


@dataclass(frozen=True)
class Draft:
    """A run that has not been signed yet: its run file, rows and reward code."""

    path: Path
    file: RunFile
    rows: Rows
    code: dict[str, bytes]
    """The reward files, by name."""
    notes: list[str]
    """What the organiser should know of the data, though it is no error."""

    @classmethod
    def read(cls, path: Path, progress: OnProgress = no_progress) -> Self:
        return cls.of(RunFile.load(path), path, progress)

    @classmethod
    def of(cls, file: RunFile, path: Path, progress: OnProgress = no_progress) -> Self:
        """Reads the data and the code that a run file names."""
        _check_backslashes(file, path)
        code = read_code(file, path.parent)
        if file.data is None:
            return cls(path, file, _numbered_rows(file, path), code, [])
        rows, notes = _read_rows(file, path, file.data, file.dataset_train_split, progress)
        if not file.has_own_held_out:
            check_held_out(rows, file.task.held_out)
            return cls(path, file, rows, code, notes)
        if not (file.eval_data or is_hub_id(file.data, path.parent) or locate(file.data, path.parent).is_dir()):
            raise UserError(f"{path}: {file.data} is one file, with no dataset_test_split. Name another as eval_data.")
        source, split = file.eval_data or file.data, file.dataset_test_split or "test"
        held_out, more = _read_rows(file, path, source, split, progress)
        joined = with_held_out_last(rows, held_out)
        if shared := len(rows) + len(held_out) - len(joined):
            more.append(f"Left out of training, since their prompts are held out: {shared:,} of the data's rows.")
        file = file.model_copy(update={"task": file.task.model_copy(update={"held_out": len(held_out)})})
        return cls(path, file, joined, code, list(dict.fromkeys(notes + more)))

    @property
    def model_name(self) -> str:
        return model_name(self.file, self.path)


def _numbered_rows(file: RunFile, path: Path) -> Rows:
    """Returns the rows of an environment that makes its own tasks. Each has a `seed`, and an empty prompt."""
    if file.has_own_held_out or not NEED_ANSWERS.isdisjoint(file.task.reward_funcs):
        raise UserError(f"{path} names no data, which its held-out set or its reward_funcs need.")
    rows = (Row("", {"seed": seed}, seeds_environment=True) for seed in range(SEEDS + file.task.held_out))
    return store_rows(rows, lambda seed: f"seed {seed}")


def _read_rows(file: RunFile, path: Path, source: str, split: str, progress: OnProgress) -> tuple[Rows, list[str]]:
    """Returns the rows of a file or a data set's split, and what the organiser should know of them."""
    builder = file.columns.resolve(
        load_table(source, path.parent, file.columns.names, file.dataset_config, split, progress)
    )
    rows = builder.rows(need_answers=not NEED_ANSWERS.isdisjoint(file.task.reward_funcs), progress=progress)
    if "code_tests" in file.task.reward_funcs:
        check_tests(tracked(rows, "checking the tests", len(rows), progress))
    return rows, [issue.text for issue in review(builder, rows, file.task.reward_funcs, progress)]


def model_source(file: RunFile, path: Path) -> str:
    """Returns the folder or the Hugging Face id of the model that the run file at `path` names."""
    folder = locate(file.model, path.parent)
    return str(folder) if folder.is_dir() else file.model


def model_name(file: RunFile, path: Path) -> str:
    """Returns the model's public name. Of a folder, that is only the last part of its path."""
    folder = locate(file.model, path.parent)
    name = folder.resolve().name if folder.is_dir() else file.model
    return f"{name}@{file.revision}"[:200] if file.revision else name[:200]


def read_code(file: RunFile, folder: Path) -> dict[str, bytes]:
    """Reads and checks the reward files. Returns them by bare name, since trainers get them in one folder."""
    code: dict[str, bytes] = {}
    for path in (locate(name, folder) for name in file.task.code_files):
        content = read_bytes(path, "Paths of reward files are relative to the run file.")
        if code.setdefault(path.name, content) != content:
            raise UserError(f"Two reward files are named {path.name}. Rename one.")
        if not re.fullmatch(CODE_FILE_PATTERN, path.name):
            raise UserError(f"Rename {path}: a reward file's name has only letters, digits, and any of _ . -")
        if len(content) > MAX_CODE_BYTES:
            raise UserError(f"{path} is over {MAX_CODE_BYTES >> 20} MiB. What is that large belongs in the data.")
    for name in file.task.custom_code:
        if name.is_file:
            _check_source(code[Path(name.source).name], locate(name.source, folder), name.function)
    return code


def _check_source(source: bytes, path: Path, function: str) -> None:
    """Checks that a file defines the function, without running it. Only trainers and `check` run it."""
    try:
        tree = ast.parse(source)
    except (SyntaxError, ValueError) as error:
        raise UserError(f"{path} is not valid Python: {error}.") from None
    names = {getattr(node, kind, None) for node in ast.walk(tree) for kind in ("name", "asname", "id")}
    if names.isdisjoint([function.partition(".")[0], "*", "__getattr__"]):
        kinds = ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef
        defined = [node.name for node in tree.body if isinstance(node, kinds)]
        raise UserError(f"{path} does not define {function!r}. Its functions are: {', '.join(defined) or 'none'}.")


def _check_backslashes(file: RunFile, path: Path) -> None:
    r"""Refuses LaTeX between double quotes, where TOML reads `\boxed` as a backspace and `oxed`."""
    task = file.task
    texts = {"prompt_template": file.prompt_template, "system_prompt": task.system_prompt}
    for name, text in (texts | {"format_pattern": task.format_pattern}).items():
        if text and ("\b" in text or LOST_BACKSLASH.search(text)):
            raise UserError(
                f"{path}: TOML has read a backslash in {name} as part of a control character. "
                "Put text with backslashes between single quotes."
            )

"""Writes a new run's folder."""

import ast
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from pulse_swarm.config import presets
from pulse_swarm.config.draft import Draft, read_code
from pulse_swarm.config.run_file import RunFile
from pulse_swarm.config.settings import Settings, TaskSettings
from pulse_swarm.config.trl_recipe import TrlRecipe
from pulse_swarm.envs.datasets.cells import describe_columns
from pulse_swarm.envs.datasets.code_tasks import check_tests, first_cases, with_code_prompt
from pulse_swarm.envs.datasets.columns import Columns
from pulse_swarm.envs.datasets.load import is_hub_id, load_table, locate
from pulse_swarm.envs.datasets.review import review
from pulse_swarm.envs.datasets.rows import Row, count_prompts, format_rows
from pulse_swarm.envs.datasets.table import OnProgress, no_progress
from pulse_swarm.errors import UserError
from pulse_swarm.rewards.answers import is_math
from pulse_swarm.rewards.names import NEED_ANSWERS

RUN_FILE = "run.toml"
ROWS_FOR_EACH_HELD_OUT = 5
ANSWERS_SAMPLED = 1000

_DATA_FILE = "prompts.jsonl"
_TINY_MODEL_FOLDER = "tiny-model"


@dataclass(frozen=True)
class OwnData:
    """A user's data, and how to read it."""

    source: str
    columns: Columns = field(default_factory=Columns)
    config: str | None = None
    split: str = "train"
    skips_checks: bool = False
    """Whether to go on though the rows seem not to be the task that was meant."""


class NewRun(NamedTuple):
    """The run file that was written, and the first row of its data."""

    path: Path
    first_row: Row


def create_run(
    folder: Path,
    *,
    tiny: bool = False,
    model: str | None = None,
    data: OwnData | None = None,
    rewards: Sequence[str] = (),
    is_open: bool = False,
    private: bool = False,
    rounds: int | None = None,
    min_trainers: int = 1,
    recipe: TrlRecipe | None = None,
    say: Callable[[str], None] = lambda _: None,
    progress: OnProgress = no_progress,
) -> NewRun:
    """Writes a run file. Without `data` it is a preset's task and recipe, and with it TRL's or the defaults."""
    if tiny and model:
        raise UserError("--tiny brings its own model. Leave out --tiny or --model.")
    if is_open and private:
        raise UserError("A run cannot be both open and private. Leave out --open or --private.")
    for name in [RUN_FILE, *[_DATA_FILE] * (data is None), *[_TINY_MODEL_FOLDER] * tiny]:
        if (folder / name).exists():
            raise UserError(f"{folder / name} already exists. Choose another folder, or remove it first.")

    preset = presets.successor() if tiny else presets.sums()
    settings = Settings(name=Path(data.source).stem[:80] or "pulse") if data and not tiny else preset.settings
    table = settings.model_dump()
    table |= {"model": _TINY_MODEL_FOLDER if tiny else _rebased(model or presets.DEMO_MODEL, Path(), folder)}
    table |= {"data": _DATA_FILE, "open": is_open, "private": private, "rounds": rounds or table["rounds"]}
    table["swarm"]["min_trainers"] = min_trainers
    if rewards:
        with_rewards = RunFile.checked(table | {"task": {"reward_funcs": rewards}}, "--reward")
        table["task"]["reward_funcs"] = with_rewards.task.with_paths(lambda p: _rebased(p, Path(), folder)).reward_funcs
        table["task"]["prompt_form"] = "conversational" if _rewards_read_messages(with_rewards) else "auto"
    rows = _fit_to_data(table, data, folder, rewards, say, progress) if data else preset.rows
    if recipe:
        _follow_recipe(table, recipe, len(rows))
        table["rounds"] = rounds or table["rounds"]
    run_file = RunFile.checked(table, str(recipe.path) if recipe else RUN_FILE)

    folder.mkdir(parents=True, exist_ok=True)
    if tiny:
        from pulse_swarm.model.tiny import write_tiny_model

        write_tiny_model(folder / _TINY_MODEL_FOLDER)
    if data is None:
        (folder / _DATA_FILE).write_text(format_rows(preset.rows), encoding="utf-8")
    (folder / RUN_FILE).write_text(run_file.to_toml(), encoding="utf-8")
    return NewRun(folder / RUN_FILE, rows[0])


def copy_run(draft: Draft, folder: Path, *, rounds: int | None, min_trainers: int) -> Path:
    """Writes a copy of a run file for a rehearsal. The copy names the same model, data and reward code."""
    file, home = draft.file, draft.path.parent
    table: dict[str, Any] = file.model_dump() | {
        "model": _rebased(file.model, home, folder),
        "data": file.data and _rebased(file.data, home, folder),
        "eval_data": file.eval_data and _rebased(file.eval_data, home, folder),
    }
    table["rounds"], table["swarm"]["min_trainers"] = rounds or file.rounds, min_trainers
    table["task"] = file.task.with_paths(lambda path: _rebased(path, home, folder)).model_dump()
    folder.mkdir(parents=True, exist_ok=True)
    (folder / RUN_FILE).write_text(RunFile.model_validate(table).to_toml(), encoding="utf-8")
    return folder / RUN_FILE


def _rewards_read_messages(file: RunFile) -> bool:
    """Returns whether a reward function is one of TRL's, or has an expression like `completion[0]["content"]`."""
    for source in read_code(file, Path()).values():
        for node in ast.walk(ast.parse(source)):
            match node:
                case ast.Subscript(value=ast.Subscript(), slice=ast.Constant("content")):
                    return True
    return any(name.startswith("trl.") for name in file.task.reward_funcs)


def _fit_to_data(
    table: dict[str, Any],
    data: OwnData,
    folder: Path,
    rewards: Sequence[str],
    say: Callable[[str], None],
    progress: OnProgress,
) -> Sequence[Row]:
    """Reads the data, puts the settings that follow from it into `table`, and returns its rows."""
    found = load_table(data.source, Path(), data.columns.names, data.config, data.split, progress)
    cases = first_cases(found) if "code_tests" in rewards or not (rewards or data.columns.answer) else None
    builder = (with_code_prompt(data.columns, found, cases) if cases else data.columns).resolve(found)
    is_chosen, rewards = not rewards, rewards or ["code_tests"] * bool(cases)
    if not (rewards or builder.answer):
        raise UserError(
            f"Which column of {found.source} has the answers? None is named answer or solution. "
            f"{describe_columns(found)}\nName it with --answer-column, or bring a reward of your own with --reward."
        )
    rows = builder.rows(need_answers=not rewards or not NEED_ANSWERS.isdisjoint(rewards), progress=progress)
    if is_chosen:
        table["task"]["reward_funcs"] = rewards or [_fitting_reward(rows)]
    if "code_tests" in rewards:
        check_tests(rows)
    issues = review(builder, rows, table["task"]["reward_funcs"], progress)
    if (serious := [issue.text for issue in issues if issue.is_serious]) and not data.skips_checks:
        raise UserError("\n".join([*serious, "Nothing was written. If the prompts are right, add --skip-checks."]))

    table["data"] = data.source if is_hub_id(data.source, Path()) else _rebased(data.source, Path(), folder)
    table |= {"dataset_config": data.config, "dataset_train_split": data.split, "prompt_template": builder.template}
    table |= {"prompt_column": builder.prompt and builder.prompt.name}
    table["answer_column"] = builder.answer and builder.answer.name
    held_out = count_prompts(rows, ROWS_FOR_EACH_HELD_OUT * TaskSettings().held_out) // ROWS_FOR_EACH_HELD_OUT
    table["task"] |= {"held_out": held_out, "require_stop": False}
    for issue in issues:
        say(issue.text)
    say(f"Read {len(rows):,} rows from {data.source}, of which {held_out} are held out.")
    if is_chosen:
        say(f"The reward is {table['task']['reward_funcs'][0]}. For your own, see task.reward_funcs.")
    return rows


def _follow_recipe(table: dict[str, Any], recipe: TrlRecipe, rows: int) -> None:
    recipe.fit_length(rows)
    table |= {name: recipe.sources.get(name) for name in ("revision", "dataset_test_split")}
    for name, value in recipe.settings.items():
        section, _, key = name.rpartition(".")
        (table[section] if section else table)[key] = value


def _fitting_reward(rows: Sequence[Row]) -> str:
    sample = rows[:: max(1, len(rows) // ANSWERS_SAMPLED)]
    mathematical = sum(is_math(str(row.columns["answer"])) for row in sample)
    return "math_answer" if mathematical >= len(sample) / 2 else "exact_match"


def _rebased(name: str, home: Path, folder: Path) -> str:
    """Rewrites a path that is relative to `home` as relative to `folder`. A Hugging Face id stays as it is."""
    path = locate(name, home)
    # The last part stays, though it may be a link: the Hub's cache has links to files that are named by hash.
    return os.path.relpath(path.parent.resolve() / path.name, folder.resolve()) if path.exists() else name

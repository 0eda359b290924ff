"""Writing a new run's folder."""

import os
from pathlib import Path

from pulse_swarm.errors import UserError
from pulse_swarm.run import presets
from pulse_swarm.run.data import format_rows, read_rows
from pulse_swarm.run.runfile import RunFile
from pulse_swarm.run.settings import Settings, TaskSettings

RUN_FILE = "run.toml"
_DATA_FILE = "prompts.jsonl"
_TINY_MODEL_FOLDER = "tiny-model"


def create_run(
    folder: Path,
    *,
    tiny: bool = False,
    model: str | None = None,
    data: Path | None = None,
    is_open: bool = False,
    private: bool = False,
    rounds: int | None = None,
    min_trainers: int = 1,
) -> Path:
    """Without `data`, the run is a preset with its own task and recipe. With it, the run has the paper's settings."""
    if tiny and model:
        raise UserError("--tiny brings its own model. Leave out --tiny or --model.")
    if is_open and private:
        raise UserError("A run cannot be both open and private. Leave out --open or --private.")
    for name in [RUN_FILE, *[_DATA_FILE] * (data is None), *[_TINY_MODEL_FOLDER] * tiny]:
        if (folder / name).exists():
            raise UserError(f"{folder / name} already exists. Choose another folder, or remove it first.")

    preset = presets.successor() if tiny else presets.sums()
    settings = preset.settings
    if data is not None:
        held_out = min(TaskSettings().held_out, len({row.prompt for row in read_rows(data)}) // 5)
        settings = settings if tiny else Settings(name=data.stem[:80])
        settings = settings.model_copy(update={"task": settings.task.model_copy(update={"held_out": held_out})})
    if model and Path(model).exists():
        model = _relative(Path(model), folder)
    changes = {
        "model": _TINY_MODEL_FOLDER if tiny else model or presets.DEMO_MODEL,
        "data": _DATA_FILE if data is None else _relative(data, folder),
        "open": is_open,
        "private": private,
        "rounds": rounds or settings.rounds,
        "swarm": settings.swarm.model_dump() | {"min_trainers": min_trainers},
    }
    run_file = RunFile.model_validate(settings.model_dump() | changes)

    folder.mkdir(parents=True, exist_ok=True)
    if tiny:
        from pulse_swarm.run.tiny import write_tiny_model

        write_tiny_model(folder / _TINY_MODEL_FOLDER)
    if data is None:
        (folder / _DATA_FILE).write_text(format_rows(preset.rows), encoding="utf-8")
    (folder / RUN_FILE).write_text(run_file.to_toml(), encoding="utf-8")
    return folder / RUN_FILE


def _relative(path: Path, folder: Path) -> str:
    return os.path.relpath(path.resolve(), folder.resolve())

"""`pulse-swarm init`: write a run file, and show what the model will read."""

import shlex
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

from pulse_swarm.cli.console import showing
from pulse_swarm.cli.options import Rounds, Tiny, new_app
from pulse_swarm.cli.process import printable
from pulse_swarm.config.draft import model_source
from pulse_swarm.config.new_run import OwnData, create_run
from pulse_swarm.config.run_file import RunFile
from pulse_swarm.config.trl_recipe import TrlRecipe
from pulse_swarm.envs.datasets.cells import as_text
from pulse_swarm.envs.datasets.columns import Columns
from pulse_swarm.envs.datasets.load import FORMATS
from pulse_swarm.envs.datasets.rows import Row
from pulse_swarm.errors import UserError
from pulse_swarm.monitor.events import EventLog
from pulse_swarm.monitor.format import OPEN_RISK, WHO_SEES_THE_DATA, counted

SHOWN_CHARACTERS = 4000

app = new_app()


@app.command()
def init(
    folder: Annotated[
        Path | None, typer.Argument(metavar="DIR", help="With --from-trl, the default is its name.")
    ] = None,
    from_trl: Annotated[
        Path | None,
        typer.Option(metavar="config.yaml", help="Convert a GRPO recipe of TRL's. Other flags overrule it."),
    ] = None,
    tiny: Tiny = False,
    model: Annotated[str | None, typer.Option(metavar="ID_OR_DIR", help="A Hugging Face id or a folder.")] = None,
    data: Annotated[
        str | None, typer.Option(metavar="FILE", help=f"{FORMATS}, or a Hugging Face id. Default: small sums.")
    ] = None,
    reward: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help="A built-in one, FILE.py:FUNCTION or MODULE:FUNCTION. May be repeated."),
    ] = None,
    prompt_column: Annotated[
        str | None, typer.Option(metavar="NAME", help="Default: prompt, question or problem.")
    ] = None,
    answer_column: Annotated[
        str | None, typer.Option(metavar="NAME", help="Default: answer or solution. May be dotted.")
    ] = None,
    prompt_template: Annotated[
        str | None, typer.Option(metavar="TEXT", help="Or make the prompt of columns, as in 'Solve: {equation}'.")
    ] = None,
    dataset_config: Annotated[str | None, typer.Option(metavar="NAME", help="Of a Hugging Face data set.")] = None,
    dataset_train_split: Annotated[str, typer.Option(metavar="NAME", help="Of a Hugging Face data set.")] = "train",
    is_open: Annotated[bool, typer.Option("--open", help="Let anyone train, without your approval.")] = False,
    private: Annotated[bool, typer.Option("--private", help="Let nobody in without your approval.")] = False,
    rounds: Rounds = None,
    skip_checks: Annotated[
        bool, typer.Option("--skip-checks", help="Go on though the prompts seem incomplete.")
    ] = False,
) -> None:
    """Write DIR/run.toml, the description of a new run."""
    columns = Columns(prompt_column, answer_column, prompt_template)
    own = OwnData(data, columns, dataset_config, dataset_train_split, skip_checks) if data else None
    if (folder := folder or (from_trl and Path(from_trl.stem))) is None:
        raise UserError("Name the folder to write, as in: pulse-swarm init my-run")
    flags = {"model_": model or tiny, "dataset": data, "reward_": reward}
    if recipe := TrlRecipe(from_trl, [keys for keys, is_given in flags.items() if is_given]) if from_trl else None:
        model, reward = model or recipe.sources.get("model"), reward or recipe.rewards
        own = own or _data_of(recipe, OwnData("", columns, dataset_config, dataset_train_split, skip_checks))
    if not own and (columns != Columns() or dataset_config):
        raise UserError("Those flags describe your own data. Add --data FILE.")
    notes: list[str] = []
    with _reporting_on(recipe), showing(events := EventLog(None)):
        if recipe and not (own and (model or tiny)):
            raise UserError(f"{from_trl} names no {'model. Add --model' if own else 'data. Add --data'}.")
        path, row = create_run(
            folder,
            tiny=tiny,
            model=model,
            data=own,
            rewards=reward or (),
            is_open=is_open,
            private=private,
            rounds=rounds,
            recipe=recipe,
            say=notes.append,
            progress=events.working,
        )
    _say(*notes)
    _say(*_preview(path, row))
    _say(WHO_SEES_THE_DATA["open" if is_open else "private" if private else "approval"])
    if is_open:
        _say(f"Warning: {OPEN_RISK}")
    quoted = shlex.quote(str(path))
    _say(f"Wrote {path}. Look it over, try it, and start the run:")
    _say(f"  pulse-swarm check {quoted}", f"  pulse-bootstrap --run {quoted}")


def _data_of(recipe: TrlRecipe, flags: OwnData) -> OwnData | None:
    """Returns the recipe's data, read as the flags say, or else as it does."""
    sources, columns = recipe.sources, flags.columns
    if not (columns.prompt or columns.template):
        columns = replace(columns, prompt=sources.get("prompt_column"))
    config = flags.config or sources.get("dataset_config")
    split = sources.get("dataset_train_split", "train") if flags.split == "train" else flags.split
    return OwnData(sources["data"], columns, config, split, flags.skips_checks) if "data" in sources else None


@contextmanager
def _reporting_on(recipe: TrlRecipe | None) -> Iterator[None]:
    """Says what has become of a recipe's keys, also if it is refused or the block fails."""
    try:
        if recipe and (refusal := recipe.lora_refusal):
            raise UserError(refusal)
        yield
    finally:
        _say(*recipe.report() if recipe else ())


def _preview(path: Path, row: Row) -> list[str]:
    """Returns lines that show a prompt exactly as the model will read it, and its answer. It loads no weights."""
    from pulse_swarm.envs.prompts import Prompter
    from pulse_swarm.model.base_model import quiet_transformers

    quiet_transformers()
    file, warnings = RunFile.load(path), []
    try:
        prompter = Prompter(model_source(file, path), file.task, revision=file.revision)
        prompter.check([row], lambda _: None)
    except (OSError, ValueError, UserError) as error:
        heading, text = "The first prompt, before the model's chat template:", row.question
        cause = str(error).strip().partition("\n")[0]
        warnings.append(
            f"Warning: {cause}" if isinstance(error, UserError) else f"Warning: cannot load the tokenizer: {cause}"
        )
    else:
        tokenizer, tokens, (start, text) = prompter.tokenizer, prompter.tokens(row), prompter.model_input(row)
        heading = f"The model reads the first prompt like this ({counted(len(tokens), 'token')}):"
        text = tokenizer.decode(list(start)) + text
        if tokenizer.unk_token_id in tokens and tokenizer.unk_token not in text:
            warnings.append(
                f"Warning: the tokenizer lacks some of that, and makes it: {_cut(tokenizer.decode(tokens))}"
            )
    answer = row.columns.get("answer")
    shown = [] if answer is None else [f"Its answer: {_cut(as_text(answer))}"]
    return ["", heading, "-----", _cut(text), "-----", *shown, *warnings, ""]


def _cut(text: str) -> str:
    half, left_out = SHOWN_CHARACTERS // 2, len(text) - SHOWN_CHARACTERS
    return f"{text[:half]}[... {left_out:,} more characters ...]{text[-half:]}" if left_out > 0 else text


def _say(*lines: str) -> None:
    for line in lines:
        print(printable(line, keep="\n\t"), flush=True)

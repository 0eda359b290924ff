"""Loads a draft's model and reward code as trainers will, to find what is wrong with them."""

from collections.abc import Collection, Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from transformers import AutoConfig

from pulse_swarm.config.draft import Draft, model_source
from pulse_swarm.envs.datasets.table import OnProgress, tracked
from pulse_swarm.envs.prompts import Prompter
from pulse_swarm.envs.reward_workers.process import RewardProcess
from pulse_swarm.model.base_model import problem_with_tokens, write_base_model
from pulse_swarm.protocol.manifest import WEIGHTS_FILE


def stage_model(draft: Draft, folder: Path, progress: OnProgress) -> None:
    """Writes the base model, unless the folder has it already, and checks that it can read every prompt."""
    progress(f"loading {draft.model_name}")
    if not (folder / WEIGHTS_FILE).exists():
        write_base_model(model_source(draft.file, draft.path), draft.file.revision, folder)
    config, new_tokens = AutoConfig.from_pretrained(folder).get_text_config(), draft.file.grpo.max_completion_length
    Prompter(folder, draft.file.task).check(
        tracked(draft.rows, "tokenizing the prompts", len(draft.rows), progress),
        lambda tokens: problem_with_tokens(config, [tokens], new_tokens),
    )


@contextmanager
def staged_reward_process(draft: Draft, folder: Path, variables: Collection[str]) -> Iterator[RewardProcess]:
    """Loads the reward functions from a folder with just the files that trainers will have."""
    folder.mkdir()
    for name, content in draft.code.items():
        (folder / name).write_bytes(content)
    with closing(RewardProcess(draft.file.settings().task, folder, variables=variables)) as reward_process:
        reward_process.start()
        yield reward_process

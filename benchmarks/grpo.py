"""Real data for the benchmarks: GRPO on the demo's model and task, at the paper's settings."""

from pathlib import Path

import torch
from rich.progress import track
from safetensors.torch import save_file

from pulse_swarm.atomic import staged_folder
from pulse_swarm.config import presets
from pulse_swarm.config.settings import Settings
from pulse_swarm.envs.environment import Share, SingleTurnEnvironment
from pulse_swarm.envs.groups import Group
from pulse_swarm.inference.builtin import sample
from pulse_swarm.loco.layout import Layout
from pulse_swarm.model.base_model import write_base_model
from pulse_swarm.model.policy import Policy
from pulse_swarm.sync.spans import spans_of
from pulse_swarm.train.backend import train_step
from pulse_swarm.train.device_backend import DeviceBackend
from records import CACHE

STEPS = 11


def changed(settings: Settings, **values: object) -> Settings:
    """Finds each setting's section by its name."""
    table = settings.model_dump()
    for name, value in values.items():
        next(part for part in (table, table["task"], table["grpo"], table["swarm"]) if name in part)[name] = value
    return Settings.model_validate(table)


_DEMO = presets.sums()
SETTINGS = changed(_DEMO.settings, learning_rate=1e-6, inner_steps=8)


class Trainer:
    """Samples for itself."""

    def __init__(self, share: Share, settings: Settings = SETTINGS) -> None:
        policy = Policy(base_model(), torch.device("cpu"), trainable=True)
        self.backend = DeviceBackend(policy, Layout(policy.loaded.specs, 1), settings.grpo)
        self._task = SingleTurnEnvironment(base_model(), _DEMO.rows, settings, policy.stop_tokens)
        self._share = share
        self._batches = 0

    def step(self) -> None:
        train_step(self.backend, self.batch())

    def batch(self) -> list[Group]:
        """A batch whose rewards teach nothing moves no weight, so it does not count."""
        while True:
            self._batches += 1
            rows = self._task.draw(self._share, self._batches)
            job = self._task.training_job(rows, seed=self._batches * self._share.trainers + self._share.slot)
            groups = self._task.reward(rows, job, sample(self.backend.policy, job))
            if any(group.has_signal for group in groups):
                return groups

    def weights(self) -> dict[str, torch.Tensor]:
        """A copy of the BF16 weights."""
        weights = self.backend.policy.weights
        return {name: spans_of(weights, name)[:].view(spec.shape) for name, spec in weights.specs.items()}


def base_model() -> Path:
    if not (CACHE / "base").exists():
        with staged_folder(CACHE / "base") as staged:
            write_base_model(presets.DEMO_MODEL, None, staged)
    return CACHE / "base"


def checkpoints() -> tuple[Path, Path]:
    """The BF16 weights before and after the last of `STEPS` AdamW steps. They are made once, and kept."""
    folder = CACHE / "steps"
    if not folder.exists():
        trainer = Trainer(Share(0, 1))
        with staged_folder(folder) as staged:
            for step in track(range(1, STEPS + 1), "GRPO steps"):
                trainer.step()
                if step >= STEPS - 1:
                    save_file(trainer.weights(), staged / f"{step}.safetensors")
    return folder / f"{STEPS - 1}.safetensors", folder / f"{STEPS}.safetensors"

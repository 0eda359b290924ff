"""What differs between two configs of a run, and which of that an amendment may change."""

from typing import Any, NamedTuple

from pulse_swarm.config.settings import Settings
from pulse_swarm.protocol.manifest import Manifest

MODEL, DATA = "model", "data"

_FIXED = {
    MODEL: "every round builds on it",
    "open": "peers have been let in by it",
    "private": "peers have been let in by it",
    "seed": "it picks the held-out prompts",
    "grpo.adam_beta1": "trainers store Adam's state in units that depend on it",
    "grpo.adam_beta2": "trainers store Adam's state in units that depend on it",
}
_RULE_OF_ROUNDS = "every node checks the run's whole history by it"
_BESIDE_REWARDS = frozenset(
    f"task.{name}"
    for name in ("reward_timeout_seconds", "allowed_hosts", "eval_every", "target_score", "early_stopping_patience")
)
_SAMPLING = "grpo.temperature", "grpo.max_completion_length"


class Change(NamedTuple):
    """A setting by its dotted name, the model, the data or a reward file, with its old and its new value."""

    name: str
    old: Any
    new: Any
    is_file: bool = False

    @property
    def why_fixed(self) -> str | None:
        """The reason why no amendment can make this change, or None."""
        if self.is_file:
            return None
        is_rule = self.name.startswith("swarm.") and self.name != "swarm.save_every"
        return _RULE_OF_ROUNDS if is_rule else _FIXED.get(self.name)

    @property
    def affects_rewards(self) -> bool:
        """Whether the same model may earn other rewards for the same row after it."""
        is_of_task = self.name.startswith("task.") and self.name not in _BESIDE_REWARDS
        return is_of_task or self.name in _SAMPLING or (self.is_file and self.name != DATA)


def changes_between(old: Manifest, new: Manifest) -> list[Change]:
    before, after = flattened(old.settings), flattened(new.settings)
    found = [Change(name, before[name], value) for name, value in after.items() if value != before[name]]
    if _model_of(old) != _model_of(new):
        found.insert(0, Change(MODEL, old.model_name, new.model_name))
    if (old.data, old.has_own_held_out) != (new.data, new.has_own_held_out):
        found.append(Change(DATA, old.data, new.data, is_file=True))
    files = ((name, old.code_files.get(name), new.code_files.get(name)) for name in old.code_files | new.code_files)
    return found + [Change(name, was, now, is_file=True) for name, was, now in files if was != now]


def flattened(settings: Settings) -> dict[str, Any]:
    """Returns the settings by their dotted names."""
    found: dict[str, Any] = {}
    for name, value in settings.model_dump().items():
        found |= {f"{name}.{key}": each for key, each in value.items()} if isinstance(value, dict) else {name: value}
    return found


def _model_of(manifest: Manifest) -> object:
    return manifest.model_name, manifest.model_files, manifest.parameters, manifest.weights_hash

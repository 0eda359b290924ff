"""A run's config: its settings, and the names of its model, data and reward code."""

import json
from typing import Annotated, Any, Self

from blake3 import blake3
from pydantic import Field, field_validator, model_validator

from pulse_swarm.config.settings import Settings
from pulse_swarm.protocol.wire import Signable
from pulse_swarm.schema import Count, Frozen, Hash, Label

WEIGHTS_FILE = "model.safetensors"
CODE_FILE_PATTERN = r"^[A-Za-z0-9_][A-Za-z0-9_.-]{0,99}$"
MAX_CODE_BYTES = 16 << 20
# A manifest names every setting that its release has. These stand for how runs went before they were settings.
_FORMAT_1_SETTINGS: dict[str, dict[str, float]] = {
    "grpo": {"anneal_below": 0.0},
    "swarm": {"max_steps_factor": 1, "overlap_above": 1.0, "critical_trainers": 1.0},
}

# A plain name with a data format's suffix: it can neither leave its folder nor be code.
ModelFileName = Annotated[str, Field(pattern=r"^[A-Za-z0-9][\w.-]{0,99}\.(json|safetensors|txt|jinja|model)$")]


class BlobRef(Frozen):
    """The name of a blob: its hash and its size in bytes."""

    hash: Hash
    size: Count


class Manifest(Signable):
    """A run's config. The organiser signs the first, whose id is the run's id. An amendment carries a later one."""

    TAG = "Manifest"
    settings: Settings
    model_name: Label
    model_files: dict[ModelFileName, BlobRef]
    parameters: Count
    weights_hash: Hash
    data: BlobRef
    code_files: dict[Annotated[str, Field(pattern=CODE_FILE_PATTERN)], BlobRef] = Field(default_factory=dict)
    has_own_held_out: bool = False
    """Whether the held-out prompts are the data's last rows. Otherwise the seed picks them."""
    scoring: Count = 0
    """How many amendments have changed what a held-out score means. Only scores with the same count are compared."""

    @property
    def trainer_files(self) -> list[BlobRef]:
        """The blobs that only peers that may train can fetch."""
        return [self.data, *self.code_files.values()]

    @property
    def code_hash(self) -> str | None:
        """The hash that a volunteer consents to. It covers the code's names, its files and its allowed hosts."""
        if not (functions := self.settings.task.custom_code):
            return None
        files = sorted((name, blob.hash) for name, blob in self.code_files.items())
        covered: list[object] = [list(map(str, functions)), files]
        covered += [sorted(hosts)] if (hosts := self.settings.task.allowed_hosts) else []
        return blake3(json.dumps(covered).encode(), derive_key_context="pulse-swarm reward code v1").hexdigest()

    @field_validator("settings", mode="before")
    @classmethod
    def _keep_its_rule(cls, settings: Any) -> Any:
        for name, implied in _FORMAT_1_SETTINGS.items():
            if isinstance(settings, dict) and isinstance(section := settings.get(name), dict):
                settings = settings | {name: implied | section}
        return settings

    @model_validator(mode="after")
    def _has_its_files(self) -> Self:
        if set(self.settings.task.code_files) != set(self.code_files):
            raise ValueError("its reward files are not those that its settings name")
        if any(blob.size > MAX_CODE_BYTES for blob in self.code_files.values()):
            raise ValueError("a reward file is too large")
        if WEIGHTS_FILE not in self.model_files:
            raise ValueError(f"a run needs {WEIGHTS_FILE}")
        return self


class ConfigRef(Frozen):
    """Names the amendment that work was done under, with all that replaying it needs. None names the first config."""

    order: Hash
    learning_rate: Annotated[float, Field(ge=1e-12, le=1)]
    """It sets the unit of the shards' values, and their honest bound."""
    scoring: Count
    save_every: Count

"""Converting the YAML config of TRL's or open-r1's GRPO script into a run's settings."""

import math
from collections.abc import Collection, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, get_args

import yaml

from pulse_swarm.config.settings import CISPO_CAP, GrpoSettings, Scheduler, SwarmSettings, TaskSettings
from pulse_swarm.config.trl_keys import verdict_on
from pulse_swarm.envs.datasets.table import read_lines
from pulse_swarm.errors import UserError

# Where a recipe is silent, it means these. They are TRL 1.20's.
TRL_DEFAULTS: dict[str, Any] = {
    "per_device_train_batch_size": 8,
    "gradient_accumulation_steps": 1,
    "num_train_epochs": 3,
    "max_completion_length": 512,
    "lr_scheduler_type": "linear",
    "adam_beta2": 0.999,
}
_REWARDS = dict.fromkeys(("accuracy", "accuracy_reward", "reasoning_accuracy_reward"), "math_answer")
_FORMATS = {
    "think_format_reward": r"(?s)<think>(?!.*<think>).*</think>.*",
    "format": r"(?s)<think>\n.*\n</think>\n<answer>\n.*\n</answer>\s*",
}
_SOURCES = {
    "model_name_or_path": "model",
    "model_revision": "revision",
    "dataset_name": "data",
    "dataset_config": "dataset_config",
    "dataset_train_split": "dataset_train_split",
    "dataset_test_split": "dataset_test_split",
    "dataset_prompt_column": "prompt_column",
}
_DIFFERENCES = (
    "swarm.critical_trainers = 1 and swarm.max_steps_factor = 1 make a round move the weights as far as the recipe's "
    "steps would, however many train. Without those lines more volunteers move them further, and so learn sooner.",
    "A trainer stands for one of the recipe's processes. For the batch of N GPUs, have N trainers.",
    "grpo.delta caps importance ratios, and grpo.anneal_below slows a solved task, as samples are off-policy.",
)


class TrlRecipe:
    """A recipe's settings, by their dotted names here, and an account of what has become of each of its keys."""

    def __init__(self, path: Path, overruled: Collection[str] = ()) -> None:
        """`overruled` has the beginnings of the keys that flags replace."""
        self.path, given = path, _read(path)
        self._overruled = [key for key in given if key.startswith(tuple(overruled))]
        self._given = {key: value for key, value in given.items() if key not in self._overruled}
        self._left = TRL_DEFAULTS | self._given
        self.settings: dict[str, Any] = {"swarm.critical_trainers": 1.0, "swarm.max_steps_factor": 1}
        self.sources: dict[str, str] = {}
        """The model and the data, by their names in a run file."""
        self.rewards: list[str] = []
        self._mapped: list[str] = []
        self._unsupported: list[str] = []
        for key, name in _SOURCES.items():
            if key in self._left:
                self.sources[name] = str(self._left[key])
                self._note(name, self.sources[name], key)
        if "data" in self.sources and self._given.get("eval_strategy") in ("steps", "epoch"):
            self.sources.setdefault("dataset_test_split", "test")
        self._convert_rewards()
        self._convert_loss()
        self._convert_schedule()
        self._convert_namesakes()
        self._convert_batch()

    @property
    def lora_refusal(self) -> str | None:
        has_lora_keys = any(key.startswith("lora_") for key in self._given)
        if not self._given.get("use_peft", has_lora_keys):
            return None
        return (
            f"{self.path} is a LoRA recipe, and a swarm trains all the weights. A learning rate for LoRA is ten times "
            "or more what full weights can take, and would wreck them. Nothing was written. To convert the rest, set "
            "use_peft: false and a learning_rate for full weights, such as 1e-6."
        )

    def fit_length(self, rows: int) -> None:
        """Sets the rounds, and what is counted in rounds, from the recipe's steps or its epochs over so many rows."""
        if (steps := self._number("max_steps", -1)) > 0:
            keys = ["max_steps"]
        else:
            steps, keys = self._number("num_train_epochs") * rows / self.settings["grpo.prompts_per_step"], []
        self.settings["swarm.inner_steps"] = inner = max(1, min(SwarmSettings().inner_steps, math.ceil(steps)))
        self._set("rounds", max(1, math.ceil(steps / inner)), *keys or ["num_train_epochs"], remark=f"of {inner} steps")
        for key, name in (("eval_steps", "task.eval_every"), ("save_steps", "swarm.save_every")):
            if key in self._left and self._given.get(key.replace("_steps", "_strategy"), "steps") == "steps":
                every = self._number(key)
                self._set(name, max(1, round((every * steps if every < 1 else every) / inner)), key)

    def report(self) -> Iterator[str]:
        """Yields what was mapped, what does not matter here, and what is not supported."""
        unsupported, irrelevant = list(self._unsupported), {"a flag overrules it": self._overruled}
        for key in (key for key in self._left if key in self._given):
            verdict = verdict_on(key, self._left[key])
            if key in ("max_steps", "num_train_epochs", "eval_steps"):
                irrelevant.setdefault("another key overrules it", []).extend([key] * ("rounds" in self.settings))
            elif verdict is None or verdict.kind == "unsupported":
                reason = verdict.reason if verdict else "it is no key of TRL's that is known here"
                unsupported.append(f"{key} = {str(self._left[key])[:40]}: {reason}")
            else:
                irrelevant.setdefault(verdict.reason, []).append(key)
        sections = {
            "Mapped:": self._mapped,
            "Does not matter here:": [f"{', '.join(keys)}: {reason}" for reason, keys in irrelevant.items() if keys],
            "Not supported, and left out:": unsupported,
            "Unlike in TRL:": _DIFFERENCES,
        }
        for title, lines in sections.items():
            yield from [title, *(f"  {line}" for line in lines), ""] if lines else ()

    def _convert_rewards(self) -> None:
        names = self._left.pop("reward_funcs", [])
        names = [names] if isinstance(names, str) else names
        weights = self._left.pop("reward_weights", [1.0] * len(names) if isinstance(names, list) else [])
        if not (isinstance(names, list) and isinstance(weights, list) and len(weights) == len(names)):
            raise UserError(f"{self.path}: reward_funcs must be a list, and reward_weights one with as many entries.")
        kept: dict[str, Any] = {}
        for name, weight in zip(map(str, names), weights, strict=True):
            ours = "format_check" if name in _FORMATS else _REWARDS.get(name) or self._own_function(name)
            if ours is None or ours in kept:
                self._unsupported.append(
                    f"reward_funcs: {name} is not built in. Add it to task.reward_funcs as FILE.py:FUNCTION"
                )
                continue
            kept[ours] = _as_number(weight)
            self._mapped.append(f"reward_funcs: {name} -> {ours}, with the weight {kept[ours]}")
            self.settings |= {"task.format_pattern": _FORMATS[name]} if name in _FORMATS else {}
        self.rewards, self.settings["task.reward_weights"] = list(kept), list(kept.values())

    def _own_function(self, name: str) -> str | None:
        """Returns a dotted import path as a reward's name: of a file, if there is one here or beside the recipe."""
        module, _, function = name.rpartition(".")
        files = (folder / f"{module.replace('.', '/')}.py" for folder in (Path(), self.path.parent))
        return f"{next((file for file in files if file.is_file()), module)}:{function}" if module else None

    def _convert_loss(self) -> None:
        kind = self._left.get("loss_type", "dapo")
        if kind == "bnpo":
            self._set("grpo.loss_type", "dapo", "loss_type", remark="the same, over a whole step's tokens")
        elif kind not in get_args(GrpoSettings.model_fields["loss_type"].annotation):
            self._unsupported.append(f"loss_type = {self._left.pop('loss_type')}: the loss is dapo")
        high = self._number("epsilon_high", self._number("epsilon", GrpoSettings().epsilon))
        if kind == "cispo" and high <= 1:
            self._set("grpo.epsilon_high", CISPO_CAP, "epsilon_high", remark="a cap below 1 would clip every ratio")
        else:
            self._set("grpo.epsilon_high", high, "epsilon_high")

    def _convert_schedule(self) -> None:
        kind, extra = self._left["lr_scheduler_type"], self._left.get("lr_scheduler_kwargs")
        if kind == "cosine_with_min_lr" and isinstance(extra, dict):
            self._set("grpo.lr_scheduler_type", "cosine", "lr_scheduler_type")
            floor, rate = (
                _as_number(extra.get("min_lr", 0)),
                self._number("learning_rate", GrpoSettings().learning_rate),
            )
            share = extra.get("min_lr_rate") or (floor / rate if isinstance(floor, int | float) and rate else floor)
            self._set("grpo.min_lr_rate", _as_number(share), "lr_scheduler_kwargs")
        elif kind not in get_args(Scheduler):
            self._unsupported.append(f"lr_scheduler_type = {self._left.pop('lr_scheduler_type')}: the rate is constant")
        if "lr_scheduler_kwargs" in self._left:
            self._unsupported += [f"lr_scheduler_kwargs = {extra}: only a floor is"] * bool(
                self._left.pop("lr_scheduler_kwargs")
            )
        if kind == "constant":  # under which transformers ignores a warm-up
            for key in sorted({"warmup_steps", "warmup_ratio"} & self._left.keys()):
                self._set(f"grpo.{key}", 0, key, remark="TRL's constant schedule has no warm-up")
        elif 0 < self._number("warmup_steps", 0) < 1:
            self._set("grpo.warmup_ratio", self._number("warmup_steps"), "warmup_steps")

    def _convert_namesakes(self) -> None:
        places = {"seed": "seed"} | {name: f"grpo.{name}" for name in GrpoSettings.model_fields}
        texts = {key: f"task.{key}" for key in ("system_prompt", "chat_template", "chat_template_kwargs")}
        texts["max_tool_calling_iterations"] = "task.max_tool_calling_iterations"
        for key, name in (places | {"num_generations_eval": "task.num_generations_eval"} | texts).items():
            if key in self._left:
                self._set(
                    name, self._left[key] if key in TaskSettings.model_fields else _as_number(self._left[key]), key
                )
        if "run_name" in self._left:
            self._set("name", str(self._left["run_name"])[:80], "run_name")

    def _convert_batch(self) -> None:
        keys, size = (
            ("per_device_train_batch_size", "gradient_accumulation_steps"),
            self.settings.get("grpo.num_generations"),
        )
        size = size if isinstance(size, int) and size > 0 else GrpoSettings().num_generations
        self._set("grpo.prompts_per_step", max(1, math.ceil(math.prod(map(self._number, keys)) / size)), *keys)

    def _number(self, key: str, default: float | None = None) -> float:
        value = _as_number(self._given.get(key, TRL_DEFAULTS.get(key, default)))
        if isinstance(value, bool) or not isinstance(value, int | float) or not math.isfinite(value):
            raise UserError(f"{self.path}: {key} must be a number, and is {value!r}.")
        return value

    def _set(self, name: str, value: object, *keys: str, remark: str = "") -> None:
        self.settings[name] = value
        self._note(name, value, *keys, remark=remark)

    def _note(self, name: str, value: object, *keys: str, remark: str = "") -> None:
        for key in keys:
            self._left.pop(key, None)
        origin = ", ".join(key if key in self._given else f"TRL's default {key}" for key in keys)
        shown = " ".join(str(value).split())
        self._mapped.append(f"{origin} -> {name} = {shown[:60]}{'...' * (len(shown) > 60)}{remark and f' ({remark})'}")


def _read(path: Path) -> dict[str, Any]:
    try:
        found = yaml.safe_load("".join(read_lines(path, "Give --from-trl the YAML config of a GRPO script.")))
    except yaml.YAMLError as error:
        raise UserError(f"{path} is not valid YAML: {error}") from None
    if not isinstance(found, dict):
        raise UserError(f"{path} is not a TRL config, which has lines such as `learning_rate: 1e-6`.")
    return {str(key): value for key, value in found.items() if value is not None}


def _as_number(value: Any) -> Any:
    """Returns text such as 1e-6 as a number, as TRL reads it. YAML itself asks for 1.0e-6."""
    with suppress(ValueError):
        return float(value) if isinstance(value, str) else value
    return value

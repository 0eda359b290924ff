"""Parses the name of a reward function: `math_answer`, `rewards.py:my_reward` or `trl.rewards:accuracy_reward`."""

from pathlib import PurePath
from typing import NamedTuple, Self

from pulse_swarm.rewards import BUILT_IN


class RewardName(NamedTuple):
    """A reward function's name, split into where it is defined and what it is called there."""

    source: str
    """A file or an installed module. Empty for a built-in function."""
    function: str

    @classmethod
    def parse(cls, text: str) -> Self:
        source, _, function = text.rpartition(":")
        name = cls(source, function)
        dotted = function if name.is_file else f"{source}.{function}"
        if text not in BUILT_IN and not all(part.isidentifier() for part in dotted.split(".")):
            raise ValueError(
                f"there is no reward {text!r}; use one of {', '.join(BUILT_IN)}, "
                "or your own as FILE.py:FUNCTION or MODULE:FUNCTION"
            )
        return name

    @property
    def is_file(self) -> bool:
        return self.source.endswith(".py")

    def without_folder(self) -> Self:
        return self._replace(source=PurePath(self.source).name)

    def __str__(self) -> str:
        return f"{self.source}:{self.function}" if self.source else self.function

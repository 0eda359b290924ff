"""Parses the name of a reward function or a tool: `math_answer`, `tools.py:search` or `trl.rewards:accuracy_reward`."""

from typing import NamedTuple, Self

BUILT_IN = "math_answer", "exact_match", "last_number", "format_check", "code_tests"
NEED_ANSWERS = frozenset(BUILT_IN) - {"format_check", "code_tests"}


class CodeName(NamedTuple):
    """A function's or a class's name, split into where it is defined and what it is called there."""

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

    def __str__(self) -> str:
        return f"{self.source}:{self.function}" if self.source else self.function

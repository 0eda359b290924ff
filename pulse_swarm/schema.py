"""The base of every setting and message: frozen, typed and checked when it is made."""

from typing import Annotated, Any, TypeVar

from pydantic import BaseModel, ConfigDict, FailFast, Field, ValidationError

Hash = Annotated[str, Field(pattern=r"^[0-9a-f]{64}$")]
Count = Annotated[int, Field(ge=0, lt=2**63)]
MAX_LABEL = 200
Label = Annotated[str, Field(max_length=MAX_LABEL)]
MAX_FIGURE = 1e100  # so any sum of figures is finite too
Figure = Annotated[float, Field(ge=-MAX_FIGURE, le=MAX_FIGURE)]
Seconds = Annotated[float, Field(ge=0, le=MAX_FIGURE)]

Item = TypeVar("Item")
Many = Annotated[tuple[Item, ...], FailFast()]
"""A tuple that fails at its first wrong item. A million wrong items would otherwise each get an error."""


class Frozen(BaseModel):
    """An immutable, validated model. It ignores unknown fields, so that a later release can add optional ones."""

    model_config = ConfigDict(frozen=True, allow_inf_nan=False, populate_by_name=True)


def stored_as(key: str) -> Any:
    """Annotates a field whose key in the stored format is not its name."""
    return Field(validation_alias=key, serialization_alias=key)


def first_problem(error: ValidationError) -> str:
    problem = error.errors(include_url=False, include_input=False)[0]
    place = ".".join(map(str, problem["loc"]))[:MAX_LABEL]
    reason = problem["msg"].removeprefix("Value error, ")
    return f"{place}: {reason}" if place else reason

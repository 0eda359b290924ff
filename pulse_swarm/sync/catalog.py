"""The names, dtypes and shapes of a patch's tensors. Layers repeat, so a model's take under a kilobyte."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import Annotated, NamedTuple

import torch
from pydantic import Field

from pulse_swarm.errors import PatchError
from pulse_swarm.schema import Count, Many
from pulse_swarm.sync.tensors import MAX_DIMENSIONS, Spec, dtype_name

_NUMBERED = re.compile(r"(.*?)(0|[1-9][0-9]{0,8})(.*)", re.DOTALL)
_DTYPES = {dtype_name(value): value for value in vars(torch).values() if isinstance(value, torch.dtype)}


class Family(NamedTuple):
    """Tensors that are alike, and whose names differ only in one number. Without numbers it is one, named `prefix`."""

    prefix: str
    numbers: Many[Count]
    suffix: str
    dtype: str
    shape: Annotated[Many[Count], Field(max_length=MAX_DIMENSIONS)]

    @property
    def size(self) -> int:
        return len(self.numbers) or 1

    @property
    def spec(self) -> Spec:
        if self.dtype not in _DTYPES:
            raise PatchError(f"the patch has tensors of dtype {self.dtype[:40]!r}, which this PyTorch lacks")
        return Spec(_DTYPES[self.dtype], self.shape)


def families_of(specs: Mapping[str, Spec]) -> tuple[Family, ...]:
    numbers: dict[tuple[str, str, Spec], list[int]] = defaultdict(list)
    alone = []
    for name, spec in specs.items():
        if match := _NUMBERED.fullmatch(name):
            numbers[match[1], match[3], spec].append(int(match[2]))
        else:
            alone.append(Family(name, (), "", dtype_name(spec.dtype), spec.shape))
    numbered = (
        Family(prefix, tuple(found), suffix, dtype_name(spec.dtype), spec.shape)
        for (prefix, suffix, spec), found in numbers.items()
    )
    return (*alone, *numbered)


def members_of(families: Iterable[Family]) -> Iterator[tuple[str, Spec]]:
    for family in families:
        spec = family.spec
        for number in family.numbers or [""]:
            yield f"{family.prefix}{number}{family.suffix}", spec

"""The live tensors of a `torch.nn.Module`, and the ties between them."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping

from torch import Tensor
from torch.nn import DataParallel, Module
from torch.nn.parallel import DistributedDataParallel

from pulse_swarm.errors import PatchError
from pulse_swarm.sync.tensors import State, first_names, validated

Ties = Mapping[str, str]
"""Maps each further name of a tied tensor to its first name."""


def unwrapped(module: Module) -> Module:
    """Returns the module inside `torch.compile` and data-parallel wrappers."""
    while inner := _wrapped_name(module):
        module = module.get_submodule(inner)
    return module


def state_of(module: Module) -> dict[str, Tensor]:
    """Returns the module's tensors by their `state_dict` names, or raises `PatchError` for one that is not dense."""
    return validated(raw_state_of(module))


def raw_state_of(module: Module) -> dict[str, Tensor]:
    """Returns the module's `state_dict`, with the parameters themselves, and without the names that wrappers add."""
    module = unwrapped(module)
    state = module.state_dict(keep_vars=True)
    if wrappers := _wrapper_paths(module):
        state = {_without(wrappers, name): tensor for name, tensor in state.items()}
    for name, tensor in state.items():
        if hasattr(tensor, "ds_id") and not tensor.numel():
            raise PatchError(f"entry {name!r} is spread over ranks by DeepSpeed: gather it first")
    return state


def own_tensors(module: Module) -> Iterator[tuple[str, Tensor]]:
    """Yields the module's own parameters and buffers, without those of its submodules."""
    for slots in (module._parameters, module._buffers):
        yield from ((name, tensor) for name, tensor in list(slots.items()) if tensor is not None)


def ties_in(state: State) -> Ties:
    return {name: first for name, first in first_names(state).items() if name != first and state[name].numel()}


def without_ties(module: Module, state: State) -> dict[str, Tensor]:
    """Keeps one name of each tied tensor: the one that transformers saves, or else the first, as safetensors does."""
    groups: dict[str, list[str]] = defaultdict(list)
    for name, first in ties_in(state).items():
        groups[first].append(name)
    patterns = _declared_ties(unwrapped(module)) if groups else []
    dropped: set[str] = set()
    for first, others in groups.items():
        names = [first, *others]
        undeclared = (name for name in names if not any(re.search(pattern, name) for pattern in patterns))
        dropped |= set(names) - {next(undeclared, names[-1])}
    return {name: tensor for name, tensor in state.items() if name not in dropped}


def tie(module: Module, tensor: Tensor, source: Tensor) -> None:
    """Replaces `tensor` by `source` wherever the module has it."""
    for part in module.modules():
        for name in [name for name, held in own_tensors(part) if held is tensor]:
            setattr(part, name, source)


def _declared_ties(module: Module) -> list[str]:
    """Returns the patterns of names that a transformers model leaves out of its checkpoint while they are tied."""
    wrappers = _wrapper_paths(module)
    return [
        _without(wrappers, f"{path}.{pattern}" if path else pattern)
        for path, part in module.named_modules()
        for pattern in vars(part).get("_tied_weights_keys", getattr(type(part), "_tied_weights_keys", None)) or ()
    ]


def _wrapped_name(module: Module) -> str | None:
    if isinstance(module, DataParallel | DistributedDataParallel):
        return "module"
    return "_orig_mod" if "_orig_mod" in module._modules else None


def _wrapper_paths(module: Module) -> set[str]:
    parts = module.named_modules(remove_duplicate=False)
    return {f"{path}.{inner}" for path, part in parts if (inner := _wrapped_name(part))}


def _without(wrappers: set[str], name: str) -> str:
    steps = name.split(".")
    return ".".join(step for end, step in enumerate(steps, 1) if ".".join(steps[:end]) not in wrappers)

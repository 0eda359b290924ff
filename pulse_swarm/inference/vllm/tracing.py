"""Finding where vLLM keeps each tensor of a checkpoint, by running its own loading code on meta tensors."""

from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from pulse_swarm.errors import PatchError

# These families compute with the very tensors that they load, and each is tested. Others may keep a derived copy, as
# DeepSeek's attention does, which a patch would leave stale with no hash to show it.
FAMILIES = "Llama", "Mistral", "Qwen2", "Qwen3"


def is_patchable(config: Any) -> bool:
    return any(
        (config.model_type, config.architectures) == (family.lower(), [f"{family}ForCausalLM"]) for family in FAMILIES
    )


def find_tensors(model: Any, shapes: Mapping[str, tuple[int, ...]]) -> dict[str, Tensor]:
    """Returns views of the parameters by checkpoint name. What vLLM skips, such as a tied head, is left out."""
    parameters = dict(model.named_parameters())
    if packed := [name for name, parameter in parameters.items() if not parameter.numel()]:
        raise PatchError(f"this build of vLLM has packed {packed[0]!r}, so it cannot be patched in place")
    sources = {name: torch.empty(shape, dtype=torch.bfloat16, device="meta") for name, shape in shapes.items()}
    with (copies := _RecordCopies(sources)):
        model.load_weights(iter(sources.items()))
    covered = Counter(view.untyped_storage().data_ptr() for view in copies.views.values())
    for name, parameter in parameters.items():
        if not covered[parameter.untyped_storage().data_ptr()]:
            raise PatchError(f"vLLM does not keep {name!r} as the checkpoint has it, so it cannot be patched in place")
    return copies.views


class _RecordCopies(TorchFunctionMode):
    """Notes the target of each copy of a whole source, and skips the copy."""

    def __init__(self, sources: Mapping[str, Tensor]) -> None:
        super().__init__()
        self.views: dict[str, Tensor] = {}
        self._sources = {source.untyped_storage(): (name, source) for name, source in sources.items()}

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is not Tensor.copy_ or not args[1].is_meta:
            return func(*args, **kwargs or {})
        target, given = args[:2]
        name, source = self._sources.get(given.untyped_storage(), ("", None))
        if source is not None and given.is_contiguous() and target.shape == given.shape == source.shape:
            self.views[name] = target.as_subclass(Tensor).detach()
        return target

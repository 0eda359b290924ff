"""Forward passes with noise like BF16's rounding, which show where a mixture of experts could route otherwise.

A router picks its top experts, so where two are nearly tied, rounding decides between them. The log-probs that follow
then jump, by far more than rounding moves those of a dense model.
"""

import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor
from transformers.modeling_layers import GradientCheckpointingLayer

# Relative noise of 2**-8 on each layer's input moves router logits about as far as computing in BF16 does. These are
# two and four times that, so that a few passes meet the flips that a sampler met by chance.
NOISE_SIZES = 2**-7, 2**-6


def has_routers(model: torch.nn.Module) -> bool:
    names = (f"{name} {type(module).__name__}" for name, module in model.named_modules())
    return any(re.search("expert|router", name, re.IGNORECASE) for name in names)


@contextmanager
def jittered(model: torch.nn.Module, device: torch.device, number: int) -> Iterator[None]:
    """Adds this pass's noise to each layer's input. Passes come in opposite pairs, so each tie is tried both ways."""
    pair, is_opposite = divmod(number, 2)
    size = NOISE_SIZES[pair % len(NOISE_SIZES)] * (-1 if is_opposite else 1)
    generator = torch.Generator(device).manual_seed(pair)

    def shaken(states: Tensor) -> Tensor:
        return (states * (1 + size * torch.randn(states.shape, generator=generator, device=device))).to(states.dtype)

    def shake(_layer: torch.nn.Module, given: tuple[Any, ...], named: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        if given:
            return (shaken(given[0]), *given[1:]), named
        return given, named | {"hidden_states": shaken(named["hidden_states"])}

    with ExitStack() as hooks:
        for module in model.modules():
            if isinstance(module, GradientCheckpointingLayer):
                hooks.enter_context(module.register_forward_pre_hook(shake, with_kwargs=True))
        yield

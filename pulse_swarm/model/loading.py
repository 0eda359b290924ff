"""Loading a run's model straight onto a device, in no more memory than its weights take there."""

import re
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import torch
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForMultimodalLM,
    GenerationConfig,
    PreTrainedConfig,
    PreTrainedModel,
)
from transformers.modeling_layers import GradientCheckpointingLayer

from pulse_swarm.errors import PatchError, UserError
from pulse_swarm.model.base_model import check_self_contained, is_multimodal, quiet_transformers
from pulse_swarm.protocol.manifest import WEIGHTS_FILE
from pulse_swarm.sync.binding import Binding, bind
from pulse_swarm.sync.live import LiveWeights
from pulse_swarm.sync.on_disk import OnDisk
from pulse_swarm.sync.tensors import Spec


class LoadedModel(NamedTuple):
    """A model, and where the tensors of its checkpoint are in it."""

    model: PreTrainedModel
    bindings: dict[str, Binding]
    specs: Mapping[str, Spec]
    weights_hash: str | None = None
    """Of what the model held once it was loaded. None if it has only been allocated."""


def read_config(folder: Path) -> PreTrainedConfig:
    """Returns the config of a run's model, after refusing one that could load other files or code."""
    quiet_transformers()
    check_self_contained(folder)
    config: PreTrainedConfig = AutoConfig.from_pretrained(folder, trust_remote_code=False)
    return config


def read_stop_tokens(folder: Path) -> frozenset[int]:
    stops = GenerationConfig.from_pretrained(folder).eos_token_id
    return frozenset([stops] if isinstance(stops, int) else stops or ())


def load_model(folder: Path, device: torch.device, dtype: torch.dtype) -> LoadedModel:
    """Loads a run's model, with an attention that computes what its config describes."""
    empty = allocate_model(folder, device, dtype)
    return empty._replace(weights_hash=live_weights(empty.bindings, empty.specs).load(OnDisk(folder / WEIGHTS_FILE)))


def live_weights(bindings: Mapping[str, Binding], specs: Mapping[str, Spec]) -> LiveWeights:
    return LiveWeights({name: binding.view_of(binding.base.detach()) for name, binding in bindings.items()}, specs)


def layers_of(model: torch.nn.Module) -> list[torch.nn.Module]:
    return [module for module in model.modules() if isinstance(module, GradientCheckpointingLayer)]


def allocate_model(folder: Path, device: torch.device, dtype: torch.dtype) -> LoadedModel:
    """Builds a run's model without its weights' values.

    `from_pretrained` goes through host memory, and holds several copies of a mixture's experts while it fuses them.
    So the model is built empty, and the checkpoint is streamed into it. Only one that is stored otherwise than
    transformers would save it today needs `from_pretrained`, to find its tensors.
    """
    config, stored = read_config(folder), OnDisk(folder / WEIGHTS_FILE)
    loader: Any = AutoModelForMultimodalLM if is_multimodal(config) else AutoModelForCausalLM
    # SDPA cannot cap attention logits, and some releases of transformers choose it all the same.
    is_capped = getattr(config.get_text_config(), "attn_logit_softcapping", None) is not None
    options = {"dtype": dtype, "trust_remote_code": False} | ({"attn_implementation": "eager"} if is_capped else {})
    with torch.device("meta"):
        model = loader.from_config(config, **options)
    if not (bindings := _allocate(model, device, stored)):
        del model
        model = loader.from_pretrained(folder, use_safetensors=True, **options).to(device)
        for parameter in model.parameters():  # so that its gradient has the same strides
            parameter.data = parameter.data.contiguous()
        bindings = bind(model, stored.specs.keys())
    return LoadedModel(model.eval(), bindings, stored.specs)


def _allocate(model: Any, device: torch.device, stored: OnDisk) -> dict[str, Binding] | None:
    """Gives a meta model memory, and fills what no checkpoint holds. Returns None unless `stored` has all the rest."""
    in_fp32 = [pattern.replace("*", ".*") for pattern in model._keep_in_fp32_modules_strict or ()]
    for name, tensor in model.state_dict(keep_vars=True).items():
        if tensor.is_floating_point() and any(re.search(pattern, name) for pattern in in_fp32):
            tensor.data = tensor.data.float()
    model.to_empty(device=device).tie_weights()
    with suppress(PatchError, UserError):
        bindings, covered = bind(model, stored.specs.keys()), Counter[int]()
        for name, binding in bindings.items():
            if tuple(binding.shape) == stored.specs[name].shape:
                covered[id(binding.base)] += binding.view_of(binding.base).numel()
        tensors = model.state_dict(keep_vars=True).values()
        if all(covered[id(tensor)] == tensor.numel() for tensor in tensors):
            for tensor in tensors:
                tensor._is_hf_initialized = True
            model.initialize_weights()  # such as the rotary frequencies
            return bindings
    return None

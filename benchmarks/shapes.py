"""Trainers with random weights in the shapes of Qwen2.5's models, and the machines that they should fit."""

import tempfile
from pathlib import Path
from random import Random
from typing import NamedTuple

import torch
from transformers import AutoModelForCausalLM, GenerationConfig, PreTrainedModel, Qwen2Config

from pulse_swarm.config.model_shape import ModelShape
from pulse_swarm.config.resources import TYPICAL_PROMPT_TOKENS, MemoryEstimate, MemoryPlan
from pulse_swarm.config.settings import GrpoSettings, Settings
from pulse_swarm.envs.groups import Group
from pulse_swarm.loco.layout import Layout
from pulse_swarm.model.batch_limits import BatchLimits
from pulse_swarm.model.loading import LoadedModel
from pulse_swarm.model.policy import Policy
from pulse_swarm.protocol.sampling import Completion
from pulse_swarm.sync.binding import Binding
from pulse_swarm.sync.tensors import Spec
from pulse_swarm.train.device_backend import DeviceBackend

GIB = 2**30
# Assumed to be taken by a desktop and CUDA's context, and by the operating system.
TAKEN_OF_CARD, TAKEN_OF_HOST = GIB, 4 * GIB

_SIZES = "vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads"
_CONFIGS = {
    "tiny": ((128, 64, 128, 2, 2), 1, True),
    "0.5B": ((151936, 896, 4864, 24, 14), 2, True),
    "1.5B": ((151936, 1536, 8960, 28, 12), 2, True),
    "3B": ((151936, 2048, 11008, 36, 16), 2, True),
    "7B": ((152064, 3584, 18944, 28, 28), 4, False),
}


class Pc(NamedTuple):
    """A card's memory and its host's, as they are sold."""

    card: int
    host: int

    @property
    def free(self) -> tuple[int, int]:
        """The bytes that a node finds, on the host and on the card."""
        return self.host * GIB - TAKEN_OF_HOST, self.card * GIB - TAKEN_OF_CARD


TARGETS = {"1.5B": Pc(8, 32), "3B": Pc(16, 64), "7B": Pc(24, 128)}


def config_of(name: str) -> Qwen2Config:
    sizes, kv_heads, is_tied = _CONFIGS[name]
    more = {"num_key_value_heads": kv_heads, "tie_word_embeddings": is_tied, "max_position_embeddings": 32768}
    return Qwen2Config(**dict(zip(_SIZES, sizes, strict=True)), **more, eos_token_id=0)


def random_model(name: str, device: torch.device | str, dtype: torch.dtype) -> PreTrainedModel:
    with torch.device(device):
        return AutoModelForCausalLM.from_config(config_of(name), dtype=dtype)


def needs_of(name: str, settings: Settings, bf16: bool = True) -> MemoryEstimate:
    parameters = random_model(name, "meta", torch.bfloat16).num_parameters()
    shape = ModelShape.of(parameters, config_of(name).to_json_string().encode())
    return MemoryEstimate("trainer", shape, settings, bf16)


def random_backend(name: str, device: torch.device, plan: MemoryPlan, bf16: bool = True) -> DeviceBackend:
    def load(_folder: Path, device: torch.device, dtype: torch.dtype) -> LoadedModel:
        tensors = dict((model := random_model(name, device, dtype).eval()).named_parameters())
        bindings = {key: Binding(each, each.shape, each.stride()) for key, each in tensors.items()}
        return LoadedModel(model, bindings, {key: Spec(torch.bfloat16, each.shape) for key, each in tensors.items()})

    with tempfile.TemporaryDirectory() as folder:
        GenerationConfig().save_pretrained(folder)
        policy = Policy(Path(folder), device, trainable=True, bf16=bf16, limits=BatchLimits.of(plan), load=load)
    return DeviceBackend(policy, Layout(policy.loaded.specs, 1), GrpoSettings(), plan.placement)


def random_groups(grpo: GrpoSettings) -> list[Group]:
    """A step's groups, in which no completion ends early and all rewards differ."""
    random, length = Random(0), grpo.max_completion_length

    def tokens(count: int) -> tuple[int, ...]:
        return tuple(random.choices(range(1, 128), k=count))

    return [
        Group(
            tokens(TYPICAL_PROMPT_TOKENS),
            tuple(Completion(tokens=tokens(length), logprobs=[-12.0] * length) for _ in range(grpo.num_generations)),
            tuple(random.random() for _ in range(grpo.num_generations)),
        )
        for _ in range(grpo.prompts_per_step)
    ]


def describe(plan: MemoryPlan) -> str:
    placement = plan.placement
    pieces = {"outer": placement.outer_on_host, "optimizer": placement.optimizer_on_host}
    offloaded = [piece for piece, is_so in (pieces | {"gradients": placement.gradients_on_host}).items() if is_so]
    return f"{', '.join(offloaded) or 'nothing'}; {plan.tokens:,} tokens{', checkpointed' * placement.checkpointing}"

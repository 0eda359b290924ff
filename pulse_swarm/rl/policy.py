"""A causal language model that computes with BF16-rounded weights, whatever precision it computes in."""

import inspect
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor
from torch.utils.checkpoint import checkpoint
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForMultimodalLM, PreTrainedModel
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer
from transformers.modeling_layers import GradientCheckpointingLayer

from pulse_swarm.errors import UserError
from pulse_swarm.protocol.messages import WEIGHTS_FILE
from pulse_swarm.rl.budget import Budget
from pulse_swarm.rl.head import keep_logits_in_fp32
from pulse_swarm.rl.model import check_self_contained, is_multimodal, problem_with_tokens, quiet_transformers
from pulse_swarm.rl.reading import CachedReading, Pick, PlainReading, Reading
from pulse_swarm.rl.rope import RopeSwitches
from pulse_swarm.sync.binding import bind
from pulse_swarm.sync.tensors import State

_PROBE_PROMPTS = (1, 2, 3, 4), (5,)


class Policy:
    def __init__(
        self,
        folder: Path,
        device: torch.device,
        *,
        trainable: bool,
        bf16: bool | None = None,
        budget: Budget | None = None,
    ) -> None:
        """Computes in BF16 or FP32 as `bf16` says. By default that is BF16 on a GPU that has it, and otherwise FP32."""
        if bf16 is None:
            bf16 = device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
        self._bf16_compute = bf16
        model = _load(folder, torch.bfloat16 if bf16 and not trainable else torch.float32)
        self.device = device
        self.budget = budget or Budget()
        self.model: PreTrainedModel = model.to(device).eval().requires_grad_(trainable)
        for parameter in self.model.parameters():  # so that its gradient has the same strides
            parameter.data = parameter.data.contiguous()
        with safe_open(folder / WEIGHTS_FILE, "pt") as stored:
            self._bindings = bind(self.model, set(stored.keys()))
        self._head: torch.nn.Module = self.model.get_output_embeddings()
        if bf16:
            keep_logits_in_fp32(self._head)
        # transformers renamed this argument, and the output that goes with it, during its 5.x releases.
        self._cache_name = "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"
        stops = self.model.generation_config.eos_token_id
        self.stop_tokens = frozenset([stops] if isinstance(stops, int) else stops or ())
        self.vocabulary_size: int = self.model.config.get_text_config().vocab_size
        self.rope = RopeSwitches(self.model.config)

    def problem_with(self, sequences: Sequence[Sequence[int]], new_tokens: int) -> str | None:
        return problem_with_tokens(self.model.config, sequences, new_tokens)

    @torch.no_grad()
    def load(self, weights: State) -> None:
        for name, binding in self._bindings.items():
            binding.window(binding.home).copy_(weights[name].bfloat16())

    def take_gradients(self) -> dict[str, Tensor]:
        """Hands over the accumulated gradients, named as in the checkpoint."""
        gradients = {
            name: binding.window(binding.home.grad).contiguous()
            for name, binding in self._bindings.items()
            if binding.home.grad is not None
        }
        self.model.zero_grad(set_to_none=True)
        return gradients

    def reading_logits(self) -> Reading:
        forward = partial(self._forward, to_logits=True)
        if self._cache_kinds is None:
            return PlainReading(forward, self.device)
        return CachedReading(forward, self.device, self._cache_name)

    def reading_states(self) -> Reading:
        """Stops short of the logits, which are too large to hold for every token. `logits_of` goes on from there."""
        # Other kinds of cache are updated in place, which no gradient survives, and so is any under checkpointing.
        is_appended_to = self._cache_kinds and self._cache_kinds <= {DynamicLayer, DynamicSlidingWindowLayer}
        if is_appended_to and not self._is_checkpointing:
            return CachedReading(self._forward, self.device, self._cache_name)
        return PlainReading(self._forward, self.device)

    def logits_of(self, states: Tensor) -> Tensor:
        """From [tokens, width] to [tokens, vocabulary]."""
        return self._by_head(states) if self._is_head_last else self._by_model(states)

    def _by_head(self, states: Tensor) -> Tensor:
        with self._precision():
            logits: Tensor = self._head(states)
        return logits.float()

    def _by_model(self, states: Tensor) -> Tensor:
        inputs = {"input_ids": torch.zeros(1, 1, dtype=torch.long, device=self.device), "use_cache": False}
        return self._forward(lambda _: states[None], inputs, to_logits=True)[0][0]

    @cached_property
    def _is_head_last(self) -> bool:
        """Some models scale or cap what their head gives."""
        with torch.no_grad():
            states = 100 * PlainReading(self._forward, self.device).begin(_PROBE_PROMPTS)[0]
            return torch.equal(self._by_head(states), self._by_model(states))

    @cached_property
    def _cache_kinds(self) -> set[type] | None:
        """Of the cache's layers. None if reading through it goes wrong, as for a model that ignores padding."""

        def probe(reading: Reading) -> Tensor:
            reading.begin(_PROBE_PROMPTS)
            reading.select(torch.tensor([1, 0, 1], device=self.device))
            return reading.extend(torch.tensor([[6], [7], [8]], device=self.device)).float()

        cached = CachedReading(self._forward, self.device, self._cache_name)
        with torch.no_grad():
            expected = probe(PlainReading(self._forward, self.device))
            try:
                error = (probe(cached) - expected).norm() / expected.norm()
                kinds = {type(layer) for layer in cached.cache.layers}
            except (AttributeError, IndexError, RuntimeError, TypeError, ValueError):
                return None
        return kinds if error < (0.1 if self._bf16_compute else 1e-3) else None

    def _forward(self, pick: Pick, inputs: dict[str, Any], *, to_logits: bool = False) -> tuple[Tensor, Any]:
        picked: list[Tensor] = []

        def intercept(_head: torch.nn.Module, given: tuple[Tensor, ...]) -> Tensor:
            picked.append(pick(given[0]))
            return picked[0] if to_logits else picked[0][:0]

        with self._head.register_forward_pre_hook(intercept), self._precision(), self._checkpoints():
            output = self.model(**inputs)
        return output.logits.float() if to_logits else picked[0], output.get(self._cache_name)

    def _precision(self) -> torch.autocast:
        return torch.autocast(self.device.type, torch.bfloat16, enabled=self._bf16_compute)

    @property
    def _is_checkpointing(self) -> bool:
        return self.budget.checkpointing and torch.is_grad_enabled()

    @contextmanager
    def _checkpoints(self) -> Iterator[None]:
        """transformers' own switch works only in training mode, which would turn dropout on."""
        modules = self.model.modules() if self._is_checkpointing else ()
        layers = [module for module in modules if isinstance(module, GradientCheckpointingLayer)]
        for layer in layers:
            vars(layer)["forward"] = partial(checkpoint, layer.forward, use_reentrant=False)
        try:
            yield
        finally:
            for layer in layers:
                del vars(layer)["forward"]


def _load(folder: Path, dtype: torch.dtype) -> Any:
    """Loads every tensor of a run's model, with an attention that computes what its config describes."""
    quiet_transformers()
    check_self_contained(folder)
    config = AutoConfig.from_pretrained(folder, trust_remote_code=False)
    loader = AutoModelForMultimodalLM if is_multimodal(config) else AutoModelForCausalLM
    # SDPA cannot cap attention logits, and some releases of transformers choose it all the same.
    is_capped = getattr(config.get_text_config(), "attn_logit_softcapping", None) is not None
    attention: dict[str, Any] = {"attn_implementation": "eager"} if is_capped else {}
    return loader.from_pretrained(folder, dtype=dtype, use_safetensors=True, trust_remote_code=False, **attention)


def choose_device(name: str) -> torch.device:
    if name == "auto":
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    available = ["cpu", *(["cuda"] if torch.cuda.is_available() else [])]
    available += [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    if name not in available:
        raise UserError(f"There is no device {name!r} here. Use --device with one of: auto, {', '.join(available)}.")
    return torch.device(name)

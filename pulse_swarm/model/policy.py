"""A causal language model that computes with BF16-rounded weights, whatever precision it computes in."""

import inspect
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property, partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint
from transformers import PreTrainedModel
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer
from transformers.modeling_layers import GradientCheckpointingLayer

from pulse_swarm.model.base_model import problem_with_tokens
from pulse_swarm.model.batch_limits import BatchLimits
from pulse_swarm.model.devices import computes_in_bf16
from pulse_swarm.model.forward import CachedDecoder, Decoder, Pick, RopeSwitches, UncachedDecoder
from pulse_swarm.model.head import keep_logits_in_fp32
from pulse_swarm.model.linear import use_decode_products
from pulse_swarm.model.loading import load_model, read_stop_tokens
from pulse_swarm.model.paged_decoder import PAGED_MODEL_TYPES, PagedDecoder
from pulse_swarm.sync.tensors import State

_PROBE_PROMPTS = (1, 2, 3, 4), (5,)


class VersionedWeights(NamedTuple):
    """A model's weights by checkpoint name, with a version that changes whenever they do."""

    tensors: State
    version: object


class Policy:
    """A transformers causal language model on a device.

    On a trainer, one instance serves training, sampling and audits, which saves a second model. It is a cache of one
    version of the weights: each user calls `use` before it computes.
    """

    def __init__(
        self,
        folder: Path,
        device: torch.device,
        *,
        trainable: bool,
        bf16: bool | None = None,
        limits: BatchLimits | None = None,
    ) -> None:
        """Computes in BF16 or FP32 as `bf16` says. By default that is BF16 on a GPU that has it, and otherwise FP32."""
        self._bf16_compute = bf16 = computes_in_bf16(device) if bf16 is None else bf16
        loaded = load_model(folder, device, torch.bfloat16 if bf16 and not trainable else torch.float32)
        self.device = device
        self.limits = limits or BatchLimits()
        self.model: PreTrainedModel = loaded.model.requires_grad_(trainable)
        self.weights, self.loaded_hash, self._bindings = loaded.weights, loaded.weights_hash, loaded.bindings
        self._head: torch.nn.Module = self.model.get_output_embeddings()
        if bf16:
            keep_logits_in_fp32(self._head)
        elif device.type == "cpu":
            use_decode_products(self.model)
        # transformers renamed this argument, and the output that goes with it, during its 5.x releases.
        self._cache_name = "cache" if "cache" in inspect.signature(self.model.forward).parameters else "past_key_values"
        self.stop_tokens = read_stop_tokens(folder)
        self.vocabulary_size: int = self.model.config.get_text_config().vocab_size
        self.rope = RopeSwitches(self.model.config)
        self._version: object = None

    def problem_with(self, sequences: Sequence[Sequence[int]], new_tokens: int) -> str | None:
        return problem_with_tokens(self.model.config, sequences, new_tokens)

    @torch.no_grad()
    def load(self, weights: State) -> None:
        """Copies weights into the model, rounded to BF16."""
        self._version = None
        for name, binding in self._bindings.items():
            binding.view_of(binding.base).copy_(weights[name].bfloat16())

    def use(self, weights: VersionedWeights) -> None:
        """Loads the weights, unless the model holds that version already."""
        if self._version is None or weights.version != self._version:
            self.load(weights.tensors)
            self._version = weights.version

    def invalidate(self) -> None:
        """Makes the next `use` load the weights again, as when the model's copy may be corrupt."""
        self._version = None

    def take_gradients(self) -> dict[str, Tensor]:
        """Returns the accumulated gradients by checkpoint name, and clears them in the model."""
        gradients = {
            name: binding.view_of(binding.base.grad).contiguous()
            for name, binding in self._bindings.items()
            if binding.base.grad is not None
        }
        self.model.zero_grad(set_to_none=True)
        return gradients

    def logits_decoder(self) -> Decoder:
        """Returns the fastest decoder that samples rightly from this model."""
        forward = partial(self._forward, to_logits=True)
        if self._takes_paged_cache:
            return PagedDecoder(forward, self.device, self.model.config)
        if self._cache_kinds is None:
            return self.uncached_decoder()
        return CachedDecoder(forward, self.device, self._cache_name)

    def uncached_decoder(self) -> Decoder:
        """Returns a decoder that reads each whole sequence again for every token's logits."""
        return UncachedDecoder(partial(self._forward, to_logits=True), self.device)

    def hidden_state_decoder(self) -> Decoder:
        """Returns a decoder that stops at the last hidden states, since all tokens' logits would not fit in memory."""
        # Other kinds of cache are updated in place, which no gradient survives, and so is any under checkpointing.
        is_appended_to = self._cache_kinds and self._cache_kinds <= {DynamicLayer, DynamicSlidingWindowLayer}
        if is_appended_to and not self._is_checkpointing:
            return CachedDecoder(self._forward, self.device, self._cache_name)
        return UncachedDecoder(self._forward, self.device)

    def logits_of(self, states: Tensor) -> Tensor:
        """Returns the logits, [tokens, vocabulary], of last hidden states, [tokens, width]."""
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
        """Whether the head's output is the logits. Some models scale or cap it."""
        with torch.no_grad():
            states = 100 * UncachedDecoder(self._forward, self.device).prefill(_PROBE_PROMPTS)[0]
            return torch.equal(self._by_head(states), self._by_model(states))

    @cached_property
    def _takes_paged_cache(self) -> bool:
        config = self.model.config
        is_known = config.get_text_config().model_type in PAGED_MODEL_TYPES
        return is_known and self._decodes_rightly(PagedDecoder(self._forward, self.device, config))

    @cached_property
    def _cache_kinds(self) -> set[type] | None:
        """The classes of the layers of the model's own KV cache, or None if decoding with it gives wrong results."""
        cached = CachedDecoder(self._forward, self.device, self._cache_name)
        layers = getattr(cached.cache, "layers", None) if self._decodes_rightly(cached) else None
        return None if layers is None else {type(layer) for layer in layers}

    @torch.no_grad()
    def _decodes_rightly(self, decoder: Decoder) -> bool:
        """Whether a decoder agrees, on a short probe, with recomputing whole sequences."""

        def probe(decoder: Decoder) -> Tensor:
            decoder.prefill(_PROBE_PROMPTS)
            decoder.reorder(torch.tensor([1, 0, 1], device=self.device))
            return decoder.decode(torch.tensor([[6], [7], [8]], device=self.device)).float()

        expected = probe(UncachedDecoder(self._forward, self.device))
        try:
            error = (probe(decoder) - expected).norm() / expected.norm()
        except (AttributeError, IndexError, RuntimeError, TypeError, ValueError):
            return False
        return bool(error < (0.1 if self._bf16_compute else 1e-3))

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
        return self.limits.checkpointing and torch.is_grad_enabled()

    @contextmanager
    def _checkpoints(self) -> Iterator[None]:
        """Turns gradient checkpointing on. The switch in transformers needs training mode, and so dropout."""
        modules = self.model.modules() if self._is_checkpointing else ()
        layers = [module for module in modules if isinstance(module, GradientCheckpointingLayer)]
        for layer in layers:
            vars(layer)["forward"] = partial(checkpoint, layer.forward, use_reentrant=False)
        try:
            yield
        finally:
            for layer in layers:
                del vars(layer)["forward"]

"""A causal language model that computes with BF16-rounded weights, whatever precision it computes in."""

import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint
from transformers import PreTrainedModel

from pulse_swarm.config.model_shape import PACKED_MODEL_TYPES
from pulse_swarm.model.attention import forward_with, implementation
from pulse_swarm.model.base_model import problem_with_tokens
from pulse_swarm.model.batch_limits import BatchLimits
from pulse_swarm.model.devices import computes_in_bf16
from pulse_swarm.model.forward import CachedDecoder, Decoder, Pick, RopeSwitches, UncachedDecoder
from pulse_swarm.model.head import keep_logits_in_fp32
from pulse_swarm.model.linear import use_decode_products
from pulse_swarm.model.loading import LoadedModel, layers_of, live_weights, load_model, read_stop_tokens
from pulse_swarm.model.packed_attention import Packing
from pulse_swarm.model.paged_decoder import PagedDecoder
from pulse_swarm.model.ranks import ONE_RANK, Ranks
from pulse_swarm.sync.live import LiveWeights

_PROBE_PROMPTS = (1, 2, 3, 4), (5,)


class Policy:
    """A transformers causal language model on a device.

    On a trainer, one instance serves training, sampling and audits, and its weights are the high bits of the master
    weights. With several `ranks`, it holds only this rank's shard of each.
    """

    def __init__(
        self,
        folder: Path,
        device: torch.device,
        *,
        trainable: bool,
        bf16: bool | None = None,
        limits: BatchLimits | None = None,
        ranks: Ranks = ONE_RANK,
        load: Callable[[Path, torch.device, torch.dtype], LoadedModel] = load_model,
    ) -> None:
        """Computes in BF16 or FP32 as `bf16` says. By default that is BF16 on a GPU that has it, and otherwise FP32."""
        self._bf16_compute = bf16 = computes_in_bf16(device) if bf16 is None else bf16
        self.loaded = loaded = load(folder, device, torch.bfloat16 if bf16 else torch.float32)
        self.device, self.ranks = device, ranks
        self.limits = limits or BatchLimits()
        self.model: PreTrainedModel = loaded.model.requires_grad_(trainable)
        self._config = self.model.config.get_text_config()
        self._head: torch.nn.Module = self.model.get_output_embeddings()
        if bf16:
            keep_logits_in_fp32(self._head)
        elif device.type == "cpu" and ranks.count == 1:  # FSDP2 cannot free memory that NumPy has seen
            use_decode_products(self.model)
        # transformers renamed this argument, and the output that goes with it, during its 5.x releases.
        self._cache_name = "cache" if "cache" in inspect.signature(self.model.forward).parameters else "past_key_values"
        self.stop_tokens = read_stop_tokens(folder)
        self.vocabulary_size: int = self._config.vocab_size
        self.rope = RopeSwitches(self.model.config)

    @cached_property
    def weights(self) -> LiveWeights:
        """The model's own tensors, to hash and to patch."""
        return live_weights(self.loaded.bindings, self.loaded.specs)

    def problem_with(self, sequences: Sequence[Sequence[int]], new_tokens: int) -> str | None:
        return problem_with_tokens(self.model.config, sequences, new_tokens)

    def run_probes(self) -> tuple[bool, ...]:
        """Finds out now what the model supports, which takes forward passes. Otherwise that happens on first use."""
        return self._is_head_last, self.takes_our_attention or self._has_reliable_cache

    def logits_decoder(self) -> Decoder:
        """Returns the fastest decoder that samples rightly from this model."""
        forward = partial(self._forward, to_logits=True)
        if self.takes_our_attention:
            return PagedDecoder(forward, self.device, self.model.config)
        if not self._has_reliable_cache:
            return self.uncached_decoder()
        return CachedDecoder(forward, self.device, self._cache_name)

    def uncached_decoder(self) -> Decoder:
        """Returns a decoder that reads each whole sequence again for every token's logits."""
        return UncachedDecoder(partial(self._forward, to_logits=True), self.device)

    def hidden_states(self, tokens: Tensor, packing: Packing | None, wanted: Tensor, checkpointing: bool) -> Tensor:
        """Returns the last hidden states at some flat places of `tokens`: one packed row, or right-padded rows."""
        forward = partial(self._forward, checkpointing=checkpointing and torch.is_grad_enabled())

        def pick(hidden: Tensor) -> Tensor:
            return hidden.flatten(0, 1)[None, wanted]

        if packing is None:
            return forward(pick, {"input_ids": tokens, "use_cache": False})[0][0]
        return forward_with(packing.attend, forward, self._config, tokens, packing.positions[None], pick)[0]

    def logits_of(self, states: Tensor) -> Tensor:
        """Returns the logits, [tokens, vocabulary], of last hidden states, [tokens, width]."""
        return self._by_head(states) if self._is_head_last else self._by_model(states)

    def _by_head(self, states: Tensor) -> Tensor:
        with self._precision():
            logits: Tensor = self._head(states)
        return logits.float()

    def _by_model(self, states: Tensor) -> Tensor:
        """Runs all that the model does from its head on. Its layers' earlier output stands in for running them."""
        with (
            _replaced_forward(self.model.base_model, self._stand_in),
            self._head.register_forward_pre_hook(lambda *_: states[None]),
            self._precision(),
        ):
            logits: Tensor = self.model.forward(**self._one_token).logits
        return logits[0].float()

    @cached_property
    def _stand_in(self) -> Callable[..., object] | None:
        outputs: list[object] = []
        with torch.no_grad(), self.model.base_model.register_forward_hook(lambda *call: outputs.append(call[2])):
            self._forward(lambda hidden: hidden, self._one_token)
        return (lambda *_, **__: outputs[0]) if outputs and self.model.base_model is not self.model else None

    @property
    def _one_token(self) -> dict[str, Any]:
        return {"input_ids": torch.zeros(1, 1, dtype=torch.long, device=self.device), "use_cache": False}

    @cached_property
    def _is_head_last(self) -> bool:
        """Whether the head's output is the logits. Some models scale or cap it."""
        with torch.no_grad():
            states = 100 * UncachedDecoder(self._forward, self.device).prefill(_PROBE_PROMPTS)[0]
            return torch.equal(self._by_head(states), self._by_model(states))

    @cached_property
    def takes_our_attention(self) -> bool:
        """Whether the model can have packed sequences and a paged KV cache."""
        is_known = self._config.model_type in PACKED_MODEL_TYPES
        return is_known and self._decodes_rightly(PagedDecoder(self._forward, self.device, self._config))

    @cached_property
    def _has_reliable_cache(self) -> bool:
        cached = CachedDecoder(self._forward, self.device, self._cache_name)
        return self._decodes_rightly(cached) and hasattr(cached.cache, "layers")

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

    def _forward(
        self, pick: Pick, inputs: dict[str, Any], *, to_logits: bool = False, checkpointing: bool = False
    ) -> tuple[Tensor, Any]:
        picked: list[Tensor] = []

        def intercept(_head: torch.nn.Module, given: tuple[Tensor, ...]) -> Tensor:
            picked.append(pick(given[0]))
            return picked[0] if to_logits else picked[0][:0]

        checkpoints = self._checkpoints() if checkpointing else nullcontext()
        with self._head.register_forward_pre_hook(intercept), self._precision(), checkpoints:
            output = self.model(**inputs)
        return output.logits.float() if to_logits else picked[0], output.get(self._cache_name)

    def _precision(self) -> torch.autocast:
        return torch.autocast(self.device.type, torch.bfloat16, enabled=self._bf16_compute)

    @contextmanager
    def _checkpoints(self) -> Iterator[None]:
        """Turns gradient checkpointing on. The switch in transformers needs training mode, and so dropout."""
        attention = partial(implementation, self._config, self._config._attn_implementation)
        options: Any = {"use_reentrant": False, "context_fn": lambda: (nullcontext(), attention())}
        with ExitStack() as stack:
            for layer in layers_of(self.model):
                stack.enter_context(_replaced_forward(layer, partial(checkpoint, layer.forward, **options)))
            yield


@contextmanager
def _replaced_forward(module: torch.nn.Module, forward: Callable[..., object] | None) -> Iterator[None]:
    if forward:
        vars(module)["forward"] = forward
    try:
        yield
    finally:
        if forward:
            del vars(module)["forward"]

"""A causal language model that computes with BF16-rounded weights, whatever precision it computes in."""

import inspect
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors import safe_open
from torch import Tensor
from transformers import AutoModelForCausalLM, Cache, PreTrainedModel

from pulse_swarm.errors import UserError
from pulse_swarm.protocol.messages import WEIGHTS_FILE
from pulse_swarm.rl.binding import bind
from pulse_swarm.run.model import check_self_contained, quiet_transformers
from pulse_swarm.sync.tensors import State


@dataclass
class Context:
    """The tokens that the model has read so far, for a batch of sequences. Prompts are padded on the left."""

    cache: Cache | None
    mask: Tensor  # [rows, tokens]

    def select(self, rows: Tensor) -> None:
        """Keeps these rows, in this order. Repeating a row shares its prompt among samples, gradient included."""
        assert self.cache is not None
        self.cache.reorder_cache(rows)  # type: ignore[arg-type]
        self.mask = self.mask[rows]


class Policy:
    def __init__(self, folder: Path, device: torch.device, *, trainable: bool, bf16: bool = False) -> None:
        """It computes in BF16 on a GPU that can, or if told to. On most CPUs that is several times slower than FP32."""
        quiet_transformers()
        check_self_contained(folder)
        self._bf16_compute = bf16 or (device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False))
        dtype = torch.bfloat16 if self._bf16_compute and not trainable else torch.float32
        model = AutoModelForCausalLM.from_pretrained(folder, dtype=dtype, use_safetensors=True, trust_remote_code=False)
        self.device = device
        self.model: PreTrainedModel = model.to(device).eval().requires_grad_(trainable)
        with safe_open(folder / WEIGHTS_FILE, "pt") as checkpoint:
            self._bindings = bind(self.model, set(checkpoint.keys()))
        # transformers renamed this argument, and the output that goes with it, during its 5.x releases.
        self._cache_name = "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"
        stops = self.model.generation_config.eos_token_id
        self.stop_tokens = frozenset([stops] if isinstance(stops, int) else stops or ())

    def problem_with(self, sequences: Sequence[Sequence[int]], new_tokens: int) -> str | None:
        """Why the model cannot read these sequences and add `new_tokens` to each, if it cannot."""
        config = self.model.config.get_text_config()
        context = getattr(config, "max_position_embeddings", None)
        if context and (longest := max(map(len, sequences))) + new_tokens > context:
            return f"{longest} + {new_tokens} tokens, where the model's context is {context}"
        if max(map(max, sequences)) >= config.vocab_size:
            return "a token id that the model does not have"
        return None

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

    def read_prompts(self, prompts: Sequence[Sequence[int]]) -> tuple[Tensor, Context]:
        """Returns the logits of each prompt's first new token, [prompts, 1, vocabulary]."""
        width = max(map(len, prompts))
        tokens = torch.tensor([[0] * (width - len(prompt)) + list(prompt) for prompt in prompts], device=self.device)
        lengths = torch.tensor([len(prompt) for prompt in prompts], device=self.device)
        context = Context(None, (torch.arange(width, 0, -1, device=self.device) <= lengths[:, None]).long())
        return self._forward(tokens, context, logits_wanted=1), context

    def extend(self, context: Context, tokens: Tensor) -> Tensor:
        """Reads `tokens`, [rows, length], and returns the logits that follow each, [rows, length, vocabulary]."""
        context.mask = torch.cat([context.mask, torch.ones_like(tokens)], dim=1)
        return self._forward(tokens, context, logits_wanted=tokens.shape[1])

    def _forward(self, tokens: Tensor, context: Context, logits_wanted: int) -> Tensor:
        positions = (context.mask.cumsum(dim=1) - 1).clamp(min=0)[:, -tokens.shape[1] :]
        with torch.autocast(self.device.type, torch.bfloat16, enabled=self._bf16_compute):
            output = self.model(
                input_ids=tokens,
                attention_mask=context.mask,
                position_ids=positions,
                use_cache=True,
                logits_to_keep=logits_wanted,
                **{self._cache_name: context.cache},
            )
        context.cache = output[self._cache_name]
        logits: Tensor = output.logits[:, -logits_wanted:].float()
        return logits


def choose_device(name: str) -> torch.device:
    if name == "auto":
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    available = ["cpu", *(["cuda"] if torch.cuda.is_available() else [])]
    available += [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    if name not in available:
        raise UserError(f"There is no device {name!r} here. Use --device with one of: auto, {', '.join(available)}.")
    return torch.device(name)

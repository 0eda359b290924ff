"""The sizes of a model that its memory depends on, read from its config.json without transformers."""

from contextlib import suppress
from dataclasses import dataclass
from typing import Annotated, Any, Self

from pydantic import AliasChoices, Field, ValidationError

from pulse_swarm.schema import Frozen

CONFIG_FILE = "config.json"
MAX_CONFIG_BYTES = 1 << 20

# These take positions from `position_ids` alone, and tell the attention function all that it needs. A short probe
# cannot show that, since windows and chunks are thousands of tokens long. So each is tested with short ones.
PACKED_MODEL_TYPES = frozenset(
    {"gemma", "gemma2", "gemma3_text", "gpt2", "gpt_neox", "granite", "llama", "mistral", "mixtral", "olmo2", "olmo3"}
    | {"phi3", "qwen2", "qwen3", "qwen3_moe", "smollm3"}
)
_WITH_QK_NORM = {"gemma3_text", "olmo2", "olmo3", "qwen3", "qwen3_moe"}
_WITH_FOUR_NORMS = {"gemma2", "gemma3_text"}

_Size = Annotated[int, Field(ge=1, le=2**24)]


def _named(*names: str, default: Any = ...) -> Any:
    return Field(default, validation_alias=AliasChoices(*names))


class _TextConfig(Frozen):
    model_type: str = ""
    vocab_size: _Size
    hidden_size: _Size = _named("hidden_size", "n_embd", "d_model")
    layers: _Size = _named("num_hidden_layers", "n_layer", "num_layers")
    heads: _Size = _named("num_attention_heads", "n_head", default=1)
    num_key_value_heads: _Size | None = None
    head_dim: _Size | None = None
    mlp: _Size | None = _named("moe_intermediate_size", "intermediate_size", "n_inner", "ffn_dim", default=None)
    num_experts_per_tok: _Size | None = None
    tie_word_embeddings: bool = True


class _MultimodalConfig(Frozen):
    text_config: _TextConfig


@dataclass(frozen=True)
class ModelShape:
    """A transformer's sizes. Widths are for one token in one layer."""

    parameters: int
    layers: int
    hidden: int
    mlp: int
    """Of all the experts that a token goes through."""
    queries: int
    keys: int
    vocabulary: int
    is_tied: bool = True
    model_type: str = "llama"

    @classmethod
    def of(cls, parameters: int, config: bytes | None) -> Self:
        """Reads a config.json. Without one that gives the sizes, it assumes a Llama of usual proportions."""
        if not (text := _text_config(config or b"")):
            hidden = max(1, round((max(1, parameters) * 6) ** (1 / 3)))
            return cls(
                parameters, max(1, hidden // 72), hidden, 3 * hidden, hidden, hidden // 4, min(hidden**2, 128_000)
            )
        width = text.head_dim or text.hidden_size // text.heads
        mlp = (text.mlp or 4 * text.hidden_size) * (text.num_experts_per_tok or 1)
        widths = text.hidden_size, mlp, text.heads * width, (text.num_key_value_heads or text.heads) * width
        return cls(parameters, text.layers, *widths, text.vocab_size, text.tie_word_embeddings, text.model_type)

    @property
    def is_packed(self) -> bool:
        """Whether completions share their prompt, in training and in the KV cache."""
        return self.model_type in PACKED_MODEL_TYPES

    @property
    def head(self) -> int:
        return self.vocabulary * self.hidden

    @property
    def embeddings(self) -> int:
        """The parameters of the input embedding and the head."""
        return self.head * (1 if self.is_tied else 2)

    @property
    def normalised(self) -> int:
        """The width of all that a layer's norms take."""
        more = (self.queries + self.keys) * (self.model_type in _WITH_QK_NORM)
        return self.hidden * (4 if self.model_type in _WITH_FOUR_NORMS else 2) + more


def _text_config(config: bytes) -> _TextConfig | None:
    with suppress(ValidationError):
        return _MultimodalConfig.model_validate_json(config).text_config
    with suppress(ValidationError):
        return _TextConfig.model_validate_json(config)
    return None

"""Turns a model from the Hub or a folder into the one form that a swarm shares: BF16, in a single file."""

import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from huggingface_hub.errors import HFValidationError
from safetensors import SafetensorError
from transformers import AutoModelForCausalLM, AutoTokenizer, GenerationConfig, PreTrainedConfig
from transformers.utils import logging

from pulse_swarm.errors import UserError

# With these, transformers loads other files, or fetches compiled kernels from the Hub, without `trust_remote_code`.
_REDIRECTING_FILE = "adapter_config.json"
_REDIRECTING_SETTINGS = ("quantization_config", "transformers_weights", "configuration_files", "fast_tokenizer_files")
_PATH_SETTINGS = ("_implementation", "_implementation_internal", "_file")


def quiet_transformers() -> None:
    """Its progress bars and advice would tear through ours."""
    logging.set_verbosity_error()
    logging.disable_progress_bar()


def write_base_model(source: str, revision: str | None, folder: Path) -> None:
    quiet_transformers()
    try:
        loaded: Any = AutoModelForCausalLM.from_pretrained(
            source,
            revision=revision,
            dtype=torch.bfloat16,
            use_safetensors=True,
            trust_remote_code=False,
            output_loading_info=True,
        )
        tokenizer = AutoTokenizer.from_pretrained(source, revision=revision, trust_remote_code=False)
    except (OSError, ValueError, HFValidationError, SafetensorError) as error:
        cause = str(error).strip().splitlines()[0]
        raise UserError(
            f"Cannot load the model {source!r}: {cause}\n"
            "Set `model` in the run file to a Hugging Face id, or to a folder with a causal language model "
            "in safetensors and its tokenizer."
        ) from None
    model, loading = loaded
    if loading["missing_keys"]:
        raise UserError(
            f"The model {source!r} lacks {min(loading['missing_keys'])!r}, so it is not a whole causal language model."
        )
    _mend(model.generation_config, tokenizer.eos_token_id)
    model.bfloat16().save_pretrained(folder, max_shard_size=2**60)
    tokenizer.save_pretrained(folder)
    check_self_contained(folder)


def problem_with_tokens(config: PreTrainedConfig, sequences: Sequence[Sequence[int]], new_tokens: int) -> str | None:
    """Why the model cannot read these sequences and add `new_tokens` to each, if it cannot."""
    config = config.get_text_config()
    context = getattr(config, "max_position_embeddings", None) or 0
    if 0 < context < (longest := max(map(len, sequences))) + new_tokens:
        return f"{longest} + {new_tokens} tokens, where the model's context is {context}"
    if max(map(max, sequences)) >= config.vocab_size:
        return "a token id that the model does not have"
    return None


def check_self_contained(folder: Path) -> None:
    """A run's model comes from a peer, so loading it must read nothing outside its folder and run no code."""
    if (folder / _REDIRECTING_FILE).exists():
        raise UserError(f"A run's model cannot have {_REDIRECTING_FILE}. Its organiser must merge the adapter.")
    for path in sorted(folder.glob("*config*.json")):
        try:
            settings = list(_settings_in(json.loads(path.read_bytes())))
        except (ValueError, RecursionError):
            raise UserError(f"The {path.name} of the run's model is not JSON. Its organiser must mend it.") from None
        for name, value in settings:
            if value and (name in _REDIRECTING_SETTINGS or (name.endswith(_PATH_SETTINGS) and "/" in str(value))):
                raise UserError(
                    f"The {path.name} of the run's model has {name!r}, which could load files or code from elsewhere. "
                    "Its organiser must remove it."
                )


def _mend(generation: GenerationConfig, end_token: int | None) -> None:
    """A chat model's turn ends at the tokenizer's end token, which the config may lack."""
    stops = generation.eos_token_id
    stops = [stops] if isinstance(stops, int) else list(stops or ())
    if end_token is not None and end_token not in stops:
        generation.eos_token_id = [*stops, end_token] if stops else end_token
    try:
        generation.validate(strict=True)
    except ValueError:  # many have a temperature without sampling, which transformers loads but will not save
        generation.do_sample = True


def _settings_in(config: object) -> Iterator[tuple[str, object]]:
    for name, value in config.items() if isinstance(config, dict) else ():
        yield name, value
        yield from _settings_in(value)

"""Turns a model from the Hub or a folder into the one form that a swarm shares: BF16, in a single file."""

import json
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import takewhile
from pathlib import Path
from typing import Any

import torch
from huggingface_hub.errors import HFValidationError
from jinja2 import TemplateError
from safetensors import SafetensorError
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForMultimodalLM,
    AutoTokenizer,
    GenerationConfig,
    PreTrainedConfig,
    PreTrainedModel,
)
from transformers.models.auto.modeling_auto import (
    MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    MODEL_FOR_MULTIMODAL_LM_MAPPING_NAMES,
)
from transformers.utils import logging
from transformers.utils.hub import cached_file

from pulse_swarm.atomic import staged_folder, writing_to
from pulse_swarm.errors import UserError

# With these, transformers loads other files, or fetches compiled kernels from the Hub, without `trust_remote_code`.
_REDIRECTING_FILE = "adapter_config.json"
_REDIRECTING_SETTINGS = ("quantization_config", "transformers_weights", "configuration_files", "fast_tokenizer_files")
_PATH_SETTINGS = ("_implementation", "_implementation_internal", "_file")


def quiet_transformers() -> None:
    """Turns off transformers' progress bars and warnings, which would garble our own output."""
    logging.set_verbosity_error()
    logging.disable_progress_bar()


def write_base_model(source: str, revision: str | None, folder: Path) -> None:
    """Writes the model and its tokenizer to `folder` as flat files, or on failure writes nothing."""
    quiet_transformers()
    try:
        model = _load_whole(source, revision)
        tokenizer = AutoTokenizer.from_pretrained(source, revision=revision, trust_remote_code=False)
        processor_files = read_processor_files(source, revision, tokenizer.chat_template)
    except (OSError, ValueError, HFValidationError, SafetensorError) as error:
        cause = str(error).strip().splitlines()[0]
        raise UserError(
            f"Cannot load the model {source!r}: {cause}\n"
            "Set `model` in the run file to a Hugging Face id, or to a folder with a causal language model "
            "in safetensors and its tokenizer."
        ) from None
    _fix_generation_config(model.generation_config, [tokenizer.eos_token_id, *end_of_turn_tokens(tokenizer)])
    with writing_to(folder), staged_folder(folder) as staged:
        model.bfloat16().save_pretrained(staged, max_shard_size=2**60)
        # As files, named templates would go in a subfolder. This way they go in tokenizer_config.json.
        tokenizer.save_pretrained(staged, save_jinja_files=not isinstance(tokenizer.chat_template, dict))
        for name, settings in processor_files.items():
            (staged / name).write_text(json.dumps(settings, indent=2) + "\n")
        check_self_contained(staged)


def is_multimodal(config: PreTrainedConfig) -> bool:
    """Returns whether a causal model has parts that `AutoModelForCausalLM` may drop, such as a vision tower."""
    whole = MODEL_FOR_MULTIMODAL_LM_MAPPING_NAMES.get(config.model_type)
    return config.model_type in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES and whole in (config.architectures or ())


def problem_with_tokens(config: PreTrainedConfig, sequences: Sequence[Sequence[int]], new_tokens: int) -> str | None:
    """Returns why the model cannot read these sequences and add `new_tokens` to each, or None if it can."""
    config = config.get_text_config()
    context = getattr(config, "max_position_embeddings", None) or 0
    if 0 < context < (longest := max(map(len, sequences))) + new_tokens:
        return f"{longest} + {new_tokens} tokens, where the model's context is {context}"
    if max(map(max, sequences)) >= config.vocab_size:
        return "a token id that the model does not have"
    return None


def check_self_contained(folder: Path) -> None:
    """Refuses a model whose loading could read outside its folder or run code. A run's model comes from a peer."""
    if (folder / _REDIRECTING_FILE).exists():
        raise UserError(f"A run's model cannot have {_REDIRECTING_FILE}. Its organiser must merge the adapter.")
    for path in sorted(folder.glob("*config*.json")):
        try:
            settings = list(_settings_in(json.loads(path.read_bytes())))
        except (ValueError, RecursionError):
            raise UserError(f"The {path.name} of the run's model is not JSON. Its organiser must fix it.") from None
        for name, value in settings:
            if value and (name in _REDIRECTING_SETTINGS or (name.endswith(_PATH_SETTINGS) and "/" in str(value))):
                raise UserError(
                    f"The {path.name} of the run's model has {name!r}, which could load files or code from elsewhere. "
                    "Its organiser must remove it."
                )


def _load_whole(source: str, revision: str | None) -> PreTrainedModel:
    """Loads the source in BF16 as the class that it was saved from, or as its language model if it holds only that."""
    options: dict[str, Any] = {"revision": revision, "trust_remote_code": False}
    multimodal = [AutoModelForMultimodalLM] if is_multimodal(AutoConfig.from_pretrained(source, **options)) else []
    for loader in (*multimodal, AutoModelForCausalLM):
        loaded: Any = loader.from_pretrained(
            source, dtype=torch.bfloat16, use_safetensors=True, output_loading_info=True, **options
        )
        model: PreTrainedModel = loaded[0]
        if not (missing := loaded[1]["missing_keys"]):
            return model
    raise UserError(f"The model {source!r} lacks {min(missing)!r}, so it is not a whole causal language model.")


def _fix_generation_config(generation: GenerationConfig, end_tokens: Sequence[int | None]) -> None:
    """Adds the stop tokens that the config lacks, and makes it one that transformers will save."""
    stops = generation.eos_token_id
    stops = [stops] if isinstance(stops, int) else list(stops or ())
    if lacking := [token for token in dict.fromkeys(end_tokens) if token is not None and token not in stops]:
        stops += lacking
        generation.eos_token_id = stops if len(stops) > 1 else stops[0]
    try:
        generation.validate(strict=True)
    except ValueError:  # many have a temperature without sampling, which transformers loads but will not save
        generation.do_sample = True


def _settings_in(config: object) -> Iterator[tuple[str, object]]:
    for name, value in config.items() if isinstance(config, dict) else ():
        yield name, value
        yield from _settings_in(value)


_PROCESSOR, _PROCESSOR_TEMPLATE = "processor_config.json", "chat_template.json"
_PROCESSOR_FILES = _PROCESSOR, _PROCESSOR_TEMPLATE, "preprocessor_config.json", "video_preprocessor_config.json"


def read_processor_files(source: str, revision: str | None, chat_template: object) -> dict[str, Any]:
    """Returns the JSON of each processor file that the source has. `chat_template` is its tokenizer's."""
    paths = {
        name: cached_file(source, name, revision=revision, _raise_exceptions_for_missing_entries=False)
        for name in _PROCESSOR_FILES
    }
    files = {name: _read_processor_file(Path(path)) for name, path in paths.items() if path}
    if files and isinstance(chat_template, dict) and _PROCESSOR_TEMPLATE not in files:
        # A processor finds named templates in a subfolder, which a run cannot have, or else here.
        processor = files.setdefault(_PROCESSOR, {})
        processor["chat_template"] = processor.get("chat_template") or chat_template
    return files


def _read_processor_file(path: Path) -> dict[str, Any]:
    """Reads a processor's JSON without `auto_map`, which names code that a run does not carry."""
    try:
        settings = json.loads(path.read_bytes(), object_hook=lambda s: {k: s[k] for k in s if k != "auto_map"})
    except ValueError:
        settings = None
    if not isinstance(settings, dict):
        raise ValueError(f"its {path.name} is not a JSON object.")
    return settings


_REPLY = "This is the reply"
_QUESTION = {"role": "user", "content": "A question"}
_CONVERSATION = [_QUESTION, {"role": "assistant", "content": _REPLY}]


def end_of_turn_tokens(tokenizer: Any) -> list[int]:
    """Returns the added tokens that end a reply in the default chat template or, without one, in each named one."""
    templates = tokenizer.chat_template or {}
    templates = templates if isinstance(templates, dict) else {"default": templates}
    chosen = [templates["default"]] if "default" in templates else templates.values()
    added = set(tokenizer.get_added_vocab().values())
    return [token for template in chosen for token in _endings(tokenizer, template) if token in added]


def _endings(tokenizer: Any, template: str) -> list[int]:
    """Returns the last token after a final reply (TRL's rule) and, if that is only EOS, the end of the turn too.

    Phi-3 writes `<|end|>` after every reply, and `<|endoftext|>` after that at the end of a conversation.
    """
    final = _after_reply(tokenizer, template, _CONVERSATION)
    midway = _after_reply(tokenizer, template, [*_CONVERSATION, _QUESTION])
    shared = [token for token, _ in takewhile(lambda pair: pair[0] == pair[1], zip(final, midway, strict=False))]
    return final[-1:] + (shared[-1:] if final[-1:] == [tokenizer.eos_token_id] else [])


def _after_reply(tokenizer: Any, template: str, messages: list[dict[str, str]]) -> list[int]:
    """Returns the tokens after the reply, without white space. It is empty if the template refuses the messages."""
    text = ""
    with suppress(TemplateError, TypeError, ValueError):
        text = tokenizer.apply_chat_template(messages, chat_template=template, tokenize=False)
    tokens = tokenizer.encode(text.partition(_REPLY)[2], add_special_tokens=False)
    return [token for token in tokens if tokenizer.decode([token]).strip()]

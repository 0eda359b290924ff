"""Carries a multimodal model's processor into a run, as data. No node loads it, so none needs an image library."""

import json
from pathlib import Path
from typing import Any

from transformers.utils.hub import cached_file

_PROCESSOR, _PROCESSOR_TEMPLATE = "processor_config.json", "chat_template.json"
_NAMES = _PROCESSOR, _PROCESSOR_TEMPLATE, "preprocessor_config.json", "video_preprocessor_config.json"


def read_processor_files(source: str, revision: str | None, chat_template: object) -> dict[str, Any]:
    """The JSON of each processor file that the source has. `chat_template` is its tokenizer's."""
    paths = {
        name: cached_file(source, name, revision=revision, _raise_exceptions_for_missing_entries=False)
        for name in _NAMES
    }
    files = {name: _read(Path(path)) for name, path in paths.items() if path}
    if files and isinstance(chat_template, dict) and _PROCESSOR_TEMPLATE not in files:
        # A processor finds named templates in a subfolder, which a run cannot have, or else here.
        processor = files.setdefault(_PROCESSOR, {})
        processor["chat_template"] = processor.get("chat_template") or chat_template
    return files


def _read(path: Path) -> dict[str, Any]:
    """Drops `auto_map`, which names code that a run does not carry."""
    try:
        settings = json.loads(path.read_bytes(), object_hook=lambda s: {k: s[k] for k in s if k != "auto_map"})
    except ValueError:
        settings = None
    if not isinstance(settings, dict):
        raise ValueError(f"its {path.name} is not a JSON object.")
    return settings

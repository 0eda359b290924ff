from pathlib import Path

import pytest
import torch
from transformers import AutoTokenizer

from support.architectures import SMALL, random_model

# vLLM's CPU build takes heads of 32 or more.
SHAPE = SMALL | {"hidden_size": 64, "intermediate_size": 128, "num_key_value_heads": 1, "head_dim": 32}
SHAPE |= {"max_position_embeddings": 512, "bos_token_id": None}


@pytest.fixture(autouse=True)
def gpu_code_paths(monkeypatch):
    if not torch.cuda.is_available():
        monkeypatch.setenv("PYTHONPATH", str(Path(__file__).with_name("site")), prepend=":")


@pytest.fixture
def write_model(tmp_path, tiny_model):
    def write_model(kind, **changes):
        model = random_model(kind, SHAPE | {"tie_word_embeddings": kind == "llama"} | changes)
        model.save_pretrained(folder := tmp_path / "model")
        AutoTokenizer.from_pretrained(tiny_model).save_pretrained(folder)
        return folder

    return write_model

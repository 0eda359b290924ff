"""What a run keeps of the model that it starts from, and what an export gives back."""

import errno
import json
import resource
import shutil
from contextlib import contextmanager

import pytest
import torch
import transformers
from safetensors.torch import load_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoModelForImageTextToText, AutoProcessor, AutoTokenizer, PreTrainedTokenizerFast

from pulse_bootstrap.create_run import create_or_resume_run
from pulse_swarm import weights_hash
from pulse_swarm.config.settings import GrpoSettings
from pulse_swarm.errors import UserError
from pulse_swarm.model.base_model import write_base_model
from pulse_swarm.model.policy import Policy
from pulse_swarm.monitor.events import EventLog
from pulse_swarm.store.export import Wanted, export
from pulse_swarm.store.folder import StateFolder
from pulse_swarm.train import grpo
from support.architectures import GROUPED, random_model
from support.groups import sampled_groups
from support.policies import take_gradients
from support.processes import Swarm
from support.tensors import same_state

CPU = torch.device("cpu")
SPECIAL = ["<eos>", "<end>", "<return>", "<turn>", "<boi>", "<eoi>", "<image>"]
TEXT = GROUPED | {"vocab_size": 264, "eos_token_id": 0}
TEMPLATES = {"default": "{{ messages[-1].content }}", "tool_use": "Tools: {{ messages[-1].content }}"}
QWEN_ROPE = {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 1.0, "mrope_section": [2, 1, 1]}
LINEAR = {f"linear_{name}": 8 for name in ("key_head_dim", "value_head_dim", "num_key_heads", "num_value_heads")}
VISION = {"hidden_size": 8, "intermediate_size": 8}
MULTIMODAL = {
    "qwen3_5": {
        "text_config": TEXT
        | LINEAR
        | {"layer_types": ["linear_attention", "full_attention"], "rope_parameters": QWEN_ROPE},
        "vision_config": VISION | {"depth": 1, "num_heads": 2, "out_hidden_size": 16, "num_position_embeddings": 4},
    },
    "gemma3": {
        "text_config": TEXT,
        "vision_config": VISION
        | {"num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 28, "patch_size": 14},
        "mm_tokens_per_image": 4,
    },
}


def tokenizer_with(template):
    words = Tokenizer(
        models.BPE({w: n for n, w in enumerate(SPECIAL + sorted(pre_tokenizers.ByteLevel.alphabet()))}, [])
    )
    words.pre_tokenizer, words.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    words.add_special_tokens(SPECIAL)
    images = {"boi_token": "<boi>", "eoi_token": "<eoi>", "image_token": "<image>"}
    return PreTrainedTokenizerFast(
        tokenizer_object=words, eos_token="<eos>", chat_template=template, extra_special_tokens=images
    )


def write_multimodal(kind, folder):
    config = transformers.AutoConfig.for_model(kind, **MULTIMODAL[kind])
    AutoModelForImageTextToText.from_config(config).bfloat16().save_pretrained(folder)
    tokenizer_with(TEMPLATES).save_pretrained(folder)


@contextmanager
def run_of(model, home):
    with StateFolder.claim(home / "state") as folder:
        create_or_resume_run(Swarm(home, model).write_run(), folder, EventLog(None))
        yield folder


@contextmanager
def files_limited_to(size):
    """A write beyond it fails as on a full disk. Python ignores the signal that comes with that."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


@pytest.mark.parametrize("kind", MULTIMODAL)
def test_a_multimodal_model_trains_its_text_and_is_exported_whole(kind, tmp_path):
    write_multimodal(kind, source := tmp_path / "source")
    with run_of(source, tmp_path) as folder:
        policy = Policy(folder.model_folder(folder.run().body), CPU, trainable=True)
        head = export(folder, out := tmp_path / "export", Wanted(), lambda *_: None).header
    grpo.backward(policy, sampled_groups(policy, max_tokens=2), GrpoSettings())
    trained, weights = take_gradients(policy), load_file(out / "model.safetensors")
    assert trained.keys() == {name for name in weights if "language_model" in name or "lm_head" in name} < set(weights)

    assert same_state(weights, load_file(source / "model.safetensors"))
    assert weights_hash(weights) == head.weights_hash
    before, after = (transformers.AutoConfig.from_pretrained(each) for each in (source, out))
    assert (type(after), after.architectures) == (type(before), before.architectures)
    assert AutoTokenizer.from_pretrained(out).chat_template == TEMPLATES


@pytest.mark.parametrize("layout", ["one file", "separate files", "named templates"])
def test_an_export_has_the_processor_and_no_code(layout, tmp_path):
    pytest.importorskip("PIL")
    write_multimodal("gemma3", source := tmp_path / "source")
    images = {"image_processor_type": "Gemma3ImageProcessor", "size": {"height": 28, "width": 28}}
    processor = {"processor_class": "Gemma3Processor", "image_seq_length": 4}
    files = {"processor_config.json": processor | {"image_processor": images}}
    if layout == "separate files":
        files = {"processor_config.json": processor, "chat_template.json": {"chat_template": "The processor's own"}}
        files["preprocessor_config.json"] = images | {"auto_map": {"AutoFeatureExtractor": "custom.Extractor"}}
    if layout != "named templates":
        shutil.rmtree(source / "additional_chat_templates")
    for name, settings in files.items():
        (source / name).write_text(json.dumps(settings))
    (source / "custom.py").write_text("raise SystemExit")

    with run_of(source, tmp_path) as folder:
        export(folder, out := tmp_path / "export", Wanted(), lambda *_: None)
    before, after = (AutoProcessor.from_pretrained(each, trust_remote_code=False) for each in (source, out))
    assert (type(after), after.image_seq_length, after.chat_template) == (type(before), 4, before.chat_template)
    assert after.image_processor.size == before.image_processor.size
    assert after.tokenizer.chat_template == before.tokenizer.chat_template
    assert not any(path.suffix == ".py" or b"custom." in path.read_bytes() for path in out.iterdir())


@pytest.mark.parametrize("content", ["{", "[]", '{"vocab_file": "../identity.key"}'])
def test_a_bad_processor_file_is_named_and_nothing_is_written(content, tiny_model, tmp_path):
    (shutil.copytree(tiny_model, tmp_path / "source") / "processor_config.json").write_text(content)
    with pytest.raises(UserError, match=r"processor_config\.json"):
        write_base_model(str(tmp_path / "source"), None, tmp_path / "base")
    assert [path.name for path in tmp_path.iterdir()] == ["source"]


def turns(ending, after=""):
    return "{% for m in messages %}<turn>{{ m.content }}" + ending + "{% endfor %}" + after


@pytest.mark.parametrize(
    ("template", "stops"),
    [
        (turns("<end>\n"), ["<end>"]),
        (turns("<end>\n", after="{{ eos_token }}"), ["<end>"]),  # as Phi-3
        (turns("{{ '<return>' if loop.last else '<end>' }}"), ["<return>"]),  # as gpt-oss, which thinks up to an <end>
        (turns(".\n"), []),
        ("{{ raise_exception('no') }}", []),
        ({"default": turns("<end>"), "tool_use": turns("<return>")}, ["<end>"]),
        ({"rag": turns("<end>")}, ["<end>"]),
    ],
)
def test_sampling_stops_at_the_end_of_a_turn(template, stops, tmp_path):
    random_model("llama", TEXT).save_pretrained(tmp_path / "source")
    tokenizer_with(template).save_pretrained(tmp_path / "source")
    write_base_model(str(tmp_path / "source"), None, tmp_path / "base")
    policy = Policy(tmp_path / "base", CPU, trainable=False)
    assert policy.stop_tokens == {SPECIAL.index(token) for token in ("<eos>", *stops)}


@pytest.mark.parametrize("room", [100, 5_000, 50_000], ids=["config", "safetensors", "tokenizers"])
def test_a_base_model_that_does_not_fit_is_an_os_error_and_leaves_nothing(room, tmp_path):
    random_model("llama", TEXT).save_pretrained(source := tmp_path / "source")
    tokenizer = tokenizer_with(None)
    tokenizer.add_tokens([f"word{number}" for number in range(1000)])
    tokenizer.save_pretrained(source)
    assert 5_000 < (source / "model.safetensors").stat().st_size < 50_000 < (source / "tokenizer.json").stat().st_size
    with pytest.raises(OSError) as caught, files_limited_to(room):
        write_base_model(str(source), None, tmp_path / "base")
    assert (caught.value.errno, caught.value.filename) == (errno.EFBIG, tmp_path / "base")
    assert list(tmp_path.iterdir()) == [source]


@pytest.mark.parametrize("room", [100, 50_000], ids=["config", "weights"])
def test_an_export_that_does_not_fit_is_an_os_error_and_leaves_nothing(room, tiny_model, tmp_path):
    (disk := tmp_path / "disk").mkdir()
    with run_of(tiny_model, tmp_path) as folder, pytest.raises(OSError) as caught, files_limited_to(room):
        export(folder, disk / "export", Wanted(), lambda *_: None)
    assert (caught.value.errno, caught.value.filename) == (errno.EFBIG, disk / "export")
    assert not any(disk.iterdir())

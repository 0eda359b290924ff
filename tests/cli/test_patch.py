"""`pulse-swarm patch` on files and model folders."""

import json
import resource
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM
from typer.testing import CliRunner

from pulse_swarm import Publisher, Replica, weights_hash
from pulse_swarm.cli import patch as commands
from pulse_swarm.errors import UserError
from pulse_swarm.sync.patch import Patch
from pulse_swarm.sync.tensors import CHUNK_BYTES
from support.processes import run
from support.tensors import DTYPES, next_version, random_tensor, same_state


@pytest.fixture
def pair(tmp_path, monkeypatch):
    """Saves `old` and `new`, with every dtype of safetensors, in the working directory."""
    monkeypatch.chdir(tmp_path)
    dtypes = {*DTYPES, torch.float4_e2m1fn_x2, torch.float8_e8m0fnu} - {torch.complex128}
    old = {str(dtype): random_tensor([5, 8], dtype) for dtype in dtypes}
    old |= {"scalar": torch.tensor(1.0), "empty": torch.zeros(0, 3), "long": torch.randn(CHUNK_BYTES + 9).bfloat16()}
    new = next_version(old, 0.01)
    save_file(old, "old", {"format": "pt"})
    save_file(new, "new", {"format": "pt"})
    return old, new


@pytest.fixture
def folder(pair, tmp_path):
    """Copies `old` into a model folder."""
    (tmp_path / "folder").mkdir()
    shutil.copy("old", "folder/model.safetensors")
    (tmp_path / "folder/config.json").write_text("{}")


@pytest.fixture
def patch(monkeypatch):
    """Runs a command in this process, which saves importing torch for each."""
    monkeypatch.setattr("pulse_swarm.cli.process._on_stop_signals", lambda _: None)

    def invoke(*arguments):
        result = CliRunner().invoke(commands.app, list(map(str, arguments)), catch_exceptions=False)
        assert result.exit_code == 0, result.output
        return result.stdout

    return invoke


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def test_the_commands_make_describe_and_apply_a_patch(pair, patch, tmp_path):
    hashes = [weights_hash(state) for state in pair]
    assert "x smaller" in patch("make", "old", "new", "-o", "step")
    described = patch("info", "step")
    assert described.startswith(f"format:  version 1, compact codec\nbase:    {hashes[0]}\nresult:  {hashes[1]}\n")
    assert hashes[1] in patch("apply", "old", "step", "-o", "out")
    assert (tmp_path / "out").read_bytes() == (tmp_path / "new").read_bytes()
    assert patch("hash", "out") == hashes[1] + "\n"


def test_the_installed_command_fails_with_one_line_on_stderr(pair, patch):
    patch("make", "old", "new", "-o", "step")
    refused = run("pulse-swarm", "patch", "apply", "new", "step", "-o", "out")
    assert (refused.returncode, len(refused.stderr.splitlines())) == (1, 1)
    assert "applied already" in refused.stderr


@pytest.mark.parametrize("codec", ["compact", "fast"])
def test_files_and_the_library_make_the_same_patch(pair, patch, tmp_path, codec):
    old, new = pair
    patch("make", "old", "new", "-o", "patches/step", "--codec", codec)
    made = (tmp_path / "patches/step").read_bytes()
    assert made == Publisher(old, codec=codec).publish(new)
    Replica(old).apply(made)
    assert same_state(old, new)
    patch("apply", "old", "patches/step", "-o", "old")
    assert same_state(load_file("old"), new)


def test_folders_may_be_sharded_differently_and_the_output_loads(tiny_model, patch, tmp_path):
    model = AutoModelForCausalLM.from_pretrained(tiny_model, dtype=torch.bfloat16)
    model.save_pretrained(tmp_path / "old", max_shard_size="50KB")
    (tmp_path / "old" / "pytorch_model.bin").write_text("the old weights again")
    with torch.no_grad():
        model.lm_head.weight[3] += 0.01
    model.save_pretrained(tmp_path / "new")
    assert len(list((tmp_path / "old").glob("*.safetensors"))) > 2

    patch("make", tmp_path / "old", tmp_path / "new", "-o", tmp_path / "step")
    patch("apply", tmp_path / "old", tmp_path / "step", "-o", tmp_path / "out")
    assert same_state(AutoModelForCausalLM.from_pretrained(tmp_path / "out").state_dict(), model.state_dict())
    assert patch("hash", tmp_path / "out") == patch("hash", tmp_path / "new" / "model.safetensors")
    assert not (tmp_path / "out" / "pytorch_model.bin").exists()


@pytest.mark.parametrize("base", ["old", "folder"])
def test_a_wrong_result_leaves_no_output(folder, patch, tmp_path, monkeypatch, base):
    patch("make", "old", "new", "-o", "step")
    (tmp_path / "out-old").write_text("an earlier output")
    before = contents(tmp_path)
    check = Patch.check_result
    monkeypatch.setattr(Patch, "check_result", lambda self, found: check(self, found[::-1]))
    with pytest.raises(UserError, match="promises"):
        patch("apply", base, "step", "-o", f"out-{base}", "--force")
    assert contents(tmp_path) == before


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("make old other -o out", "'long' is bfloat16 .* but float32"),
        ("apply other step -o out", "'long' is float32"),
        ("make old new -o new", "one of the inputs"),
        ("apply old step -o step", "one of the inputs"),
        ("make old new -o empty", "is a folder"),
        ("make old new -o new --force", "one of the inputs"),
        ("make old new -o other", "other already exists, and is not a patch"),
        ("make old new -o half-step", "half-step already exists"),
        ("make new old -o step", "step already exists, and is not a patch between these"),
        ("make folder new -o folder/config.json", "config.json already exists"),
        ("make old new -o dangling", "dangling already exists"),
        ("apply old step -o other", "other already exists"),
        ("apply old step -o half-step", "half-step already exists"),
        ("apply old step -o folder/model.safetensors", "model.safetensors already exists"),
        ("apply folder step -o twice", "twice already exists"),
        ("apply folder step -o twice --force", "a.safetensors would be left"),
        ("apply folder step -o folder --force", "is the base"),
        ("apply folder step -o old --force", "not a folder"),
        ("apply old new -o out", "not a pulse-swarm patch"),
        ("info half-step", "cut short"),
        ("hash step", "not a safetensors file"),
        ("hash half", "cut short"),
        ("hash huge", "'w' does not lie where"),
        ("hash empty", "no .safetensors file"),
        ("hash twice", "is in both"),
        ("hash escaping", "does not map tensors"),
    ],
)
def test_a_mistake_is_explained_and_nothing_is_written(pair, patch, tmp_path, command, cause):
    patch("make", "old", "new", "-o", "step")
    save_file(pair[0] | {"long": torch.zeros(1)}, "other")
    huge = json.dumps({"w": {"dtype": "F32", "shape": [2**60], "data_offsets": [0, 4]}}).encode()
    weights = (tmp_path / "old").read_bytes()
    (tmp_path / "empty").mkdir()
    (tmp_path / "dangling").symlink_to("unmounted/file")
    for name, content in {
        "half": weights[:-1],
        "half-step": (tmp_path / "step").read_bytes()[:-1],
        "huge": len(huge).to_bytes(8, "little") + huge + bytes(4),
        "folder/model.safetensors": weights,
        "folder/config.json": b"{}",
        "twice/a.safetensors": weights,
        "twice/b.safetensors": weights,
        "escaping/model.safetensors.index.json": b'{"weight_map": {"w": "../twice/a.safetensors"}}',
    }.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes(content)
    before = contents(tmp_path)
    with pytest.raises(UserError, match=cause):
        patch(*command.split())
    assert contents(tmp_path) == before


@pytest.mark.parametrize(("base", "out"), [("old", "out"), ("old", "old"), ("old", "empty"), ("folder", "out")])
def test_a_command_may_be_repeated(pair, folder, patch, tmp_path, base, out):
    (tmp_path / "empty").touch()
    for _ in range(2):
        patch("make", base, "new", "-o", "step")
    assert "Wrote" in patch("apply", base, "step", "-o", out)
    before = contents(tmp_path)
    assert weights_hash(pair[1]) in patch("apply", base, "step", "-o", out)
    assert contents(tmp_path) == before
    assert patch("hash", out).strip() == weights_hash(pair[1])


@pytest.mark.parametrize("base", ["old", "folder"])
def test_force_lets_a_loop_reuse_its_names(pair, folder, patch, tmp_path, base):
    notes = tmp_path / ("out/notes.txt" if base == "folder" else "notes.txt")
    notes.parent.mkdir(exist_ok=True)
    notes.write_text("mine")
    for new in ("new", "old"):
        patch("make", base, new, "-o", "step", "--force")
        patch("apply", base, "step", "-o", "out", "--force")
        assert patch("hash", "out") == patch("hash", new)
    assert notes.read_text() == "mine"


@pytest.mark.parametrize(
    "command", ["make old new -o a/out", "apply old step -o out", "apply old step -o old", "apply folder step -o a/b/c"]
)
def test_a_write_that_fails_names_the_output_and_leaves_nothing(folder, patch, tmp_path, command):
    patch("make", "old", "new", "-o", "step")
    patch("apply", "old", "step", "-o", "warm")  # the kernels' cache is written to disk too
    before, limits = contents(tmp_path), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (5000, limits[1]))
    try:
        with pytest.raises(OSError) as failure:
            patch(*command.split())
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert str(failure.value.filename) == command.split()[-1]
    assert contents(tmp_path) == before

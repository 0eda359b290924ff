"""A model's shape, and where a trainer puts its pieces on a given machine."""

import json
from dataclasses import replace

import pytest
from transformers import AutoConfig

from pulse_node.parts import Loader
from pulse_swarm.config.machine import Machine
from pulse_swarm.config.model_shape import ModelShape
from pulse_swarm.config.planner import GPU_PLACEMENTS, MemoryFlags
from pulse_swarm.config.presets import TINY_SHAPE
from pulse_swarm.config.resources import ALL_ON_DEVICE, LEANEST, MICRO_BATCH_TOKENS, MemoryEstimate, Placement
from pulse_swarm.config.settings import Settings
from pulse_swarm.monitor.format import describe
from support.runs import settings_with
from support.shapes import SHAPES

GIB = 2**30


def pc(card, host):
    """With what a desktop and its system take."""
    return Machine((host - 4) * GIB, 10**12, (card - 1) * GIB if card else None)


def trainer(name, **options):
    return MemoryEstimate("trainer", SHAPES[name], **{"settings": Settings(), "bf16": True} | options)


@pytest.mark.parametrize(
    ("name", "card", "host", "placement"),
    [
        ("1.5B", 8, 32, LEANEST),
        ("3B", 16, 64, Placement(outer_on_host=True, optimizer_on_host=True, checkpointing=True)),
        ("7B", 24, 128, LEANEST),
        ("0.5B", 8, 16, Placement(outer_on_host=True)),
        ("1.5B", 16, 32, Placement(outer_on_host=True, checkpointing=True)),
        ("1.5B", 80, 16, ALL_ON_DEVICE),
    ],
)
def test_a_trainer_fits_a_gaming_pc_and_offloads_only_what_it_must(name, card, host, placement):
    machine, needs = pc(card, host), trainer(name)
    plan = machine.plan(needs)
    assert (machine.shortage(needs), plan.placement) == (None, placement)
    assert plan.tokens >= 1024 and plan.samples >= 64
    for faster in GPU_PLACEMENTS[: GPU_PLACEMENTS.index(placement)]:
        assert needs.gpu_memory(replace(plan, placement=faster, tokens=1024, samples=1)) > machine.gpu_memory


@pytest.mark.parametrize(
    ("needs", "machine", "lacking"),
    [
        (trainer("7B"), pc(24, 64), "GB of memory"),
        (trainer("7B"), pc(16, 128), "GB of GPU memory"),
        (trainer("1.5B", bf16=False), pc(8, 64), "GB of GPU memory"),
        (trainer("1.5B", bf16=False), pc(16, 64), None),
        (trainer("7B", ranks=4), pc(24, 128), None),
        (replace(trainer("7B"), role="rollout"), pc(24, 16), None),
        (replace(trainer("7B", bf16=False), role="rollout"), pc(24, 16), "GB of GPU memory"),
    ],
)
def test_what_is_lacking_goes_by_the_dtype_and_the_ranks(needs, machine, lacking):
    assert lacking in machine.shortage(needs) if lacking else machine.shortage(needs) is None


def test_batches_follow_the_memory_that_is_free_and_flags_overrule_them():
    needs = trainer("0.5B", bf16=False)
    plans = [pc(0, host).plan(needs) for host in (17, 20, 64, 512)]
    assert [plan.tokens for plan in plans] == sorted({plan.tokens for plan in plans})
    assert plans[0].tokens < MICRO_BATCH_TOKENS < plans[-1].tokens and pc(80, 64).plan(trainer("1.5B")).tokens > 8000
    flagged = replace(pc(80, 64), flags=MemoryFlags(100, True, True)).plan(needs)
    assert (flagged.tokens, flagged.placement) == (100, Placement(outer_on_host=True, checkpointing=True))
    long = replace(needs, settings=settings_with(max_completion_length=8192))
    assert [pc(0, host).plan(long).placement.checkpointing for host in (32, 64)] == [True, False]


def test_ranks_gather_the_model_to_sample_only_if_it_fits():
    assert [pc(card, 256).plan(trainer("7B", ranks=4)).gathers for card in (16, 48)] == [False, True]


def test_the_choice_is_printed():
    fields = Loader("cuda", "float32").describe(replace(pc(16, 64).plan(trainer("3B")), tokens=2000))
    assert describe({"event": "memory", **fields}) == (
        "training in float32, up to 2,000 tokens at a time, with gradient checkpointing. "
        "Kept on the GPU: model, gradients. Kept in host memory: optimizer state, error buffer, shared weights"
    )


def test_a_shape_is_read_from_any_familys_config(tiny_model, tiny_weights):
    parameters = sum(weight.numel() for weight in tiny_weights.values())
    assert ModelShape.of(parameters, (tiny_model / "config.json").read_bytes()) == TINY_SHAPE
    expected = {
        "gpt2": (12, 768, 3072, 768, 768, 50257, True),
        "mixtral": (32, 4096, 2 * 14336, 4096, 1024, 32000, False),
        "gemma3": (26, 2304, 9216, 2048, 1024, 262208, True),
    }
    for kind, sizes in expected.items():
        shape = ModelShape.of(1, AutoConfig.for_model(kind).to_json_string().encode())
        assert (shape, shape.is_packed) == (ModelShape(1, *sizes, shape.model_type), True)


@pytest.mark.parametrize("config", [None, b"[", b"[]", json.dumps({"vocab_size": -1, "hidden_size": "x"}).encode()])
def test_without_a_usable_config_the_shape_is_a_fair_guess(config):
    guessed, real = replace(trainer("3B"), shape=ModelShape.of(SHAPES["3B"].parameters, config)), trainer("3B")
    assert guessed.cpu_memory(real.usual_plan) == pytest.approx(real.cpu_memory(real.usual_plan), rel=0.1)

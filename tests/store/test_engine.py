"""A real trainer's tensors across snapshots, checkpoints and crashes."""

from dataclasses import replace

import pytest
import torch

from pulse_bootstrap.founding import found_run
from pulse_swarm.errors import CorruptStateError, PatchError, PeerError
from pulse_swarm.events import EventLog
from pulse_swarm.protocol.chain import Chain
from pulse_swarm.rl.task import Share
from pulse_swarm.store.checkpoint import load_checkpoint
from pulse_swarm.store.folder import StateFolder
from support.engines import engine_of
from support.runs import commit


@pytest.fixture(params=[False, True], ids=["shared momentum", "local momentum"])
def folder(swarm, request):
    with StateFolder.claim(swarm.folder / "trainer") as folder:
        found_run(swarm.write_run(local_momentum=request.param), folder, EventLog(None))
        yield folder


def take_a_step(engine, chain):
    engine.open_round(chain)
    task = engine.learning.task
    job = task.training_job(rows := task.draw(Share(0, 1), 0), seed=len(chain.commits()))
    engine.step(task.score(rows, job, engine.learning.sample(job)), 0.0)


def play_a_round(engine, folder, chain, head):
    take_a_step(engine, chain)
    sent = engine.contribute(None)
    sums = tuple(engine.reduce(number, [shard]) for number, shard in enumerate(sent.body.shards))
    link = chain.add(commit(folder.run(), folder.key(), head, [sent], sums=sums, outcome=engine.preview(sums, 1)))
    engine.adopt(link.commit)
    return link


def saved_state(engine, folder):
    engine.save()
    checkpoint = load_checkpoint(folder.checkpoint_file)
    assert checkpoint.momentum.any()
    return checkpoint.residual.clone(), {name: moment.clone() for name, moment in checkpoint.adam.items()}


def test_a_snapshot_brings_another_trainer_to_the_same_bits_and_a_wrong_one_is_refused(folder):
    engine, other, chain = engine_of(folder), engine_of(folder), Chain(folder.run())
    first = play_a_round(engine, folder, chain, chain.root)
    second = play_a_round(engine, folder, chain, first)
    snapshot, base = engine.snapshot(), other.learning.hashes()
    other.jump(second, snapshot)
    assert other.learning.hashes() == engine.learning.hashes() != base
    assert other.snapshot() == snapshot

    for link, wrong in ((first, snapshot), (second, snapshot.model_copy(update={"state": snapshot.weights}))):
        with pytest.raises((PeerError, PatchError)):
            other.jump(link, wrong)
        assert other.learning.hashes() == base


def test_a_clean_stop_keeps_every_bit_and_a_crash_does_not_send_saved_work_twice(folder):
    engine, chain = engine_of(folder), Chain(folder.run())
    head = play_a_round(engine, folder, chain, chain.root)
    take_a_step(engine, chain)
    residual, adam = saved_state(engine, folder)

    def restarted():
        engine = engine_of(folder)
        assert engine.resume_at(chain[engine.restore()])
        return engine, *saved_state(engine, folder)

    resumed, resumed_residual, resumed_adam = restarted()
    assert torch.equal(resumed.learning._momentum, engine.learning._momentum)
    torch.testing.assert_close((resumed_residual, resumed_adam), (residual, adam), rtol=0, atol=0)
    assert (resumed.tally.steps, resumed.learning.hashes()) == (1, engine.learning.hashes())

    resumed.open_round(chain)
    sent = resumed.contribute(None)
    left_over = resumed.learning._residual.values
    recovered, recovered_residual, recovered_adam = restarted()
    torch.testing.assert_close((recovered_residual, recovered_adam), (left_over, adam), rtol=0, atol=0)
    assert not torch.equal(left_over, residual)
    assert (recovered.tally.steps, recovered.ledger.open_at(head)) == (0, sent)


def test_a_step_without_signal_does_not_make_a_trainer_seem_fast(folder):
    ticks = iter([0.0, 8.0, 0.0, 0.5, 0.0, 2.0])  # each step's beginning and end
    engine = engine_of(folder, lambda: next(ticks))
    engine.open_round(Chain(folder.run()))
    task, seconds = engine.learning.task, []
    job = task.training_job(rows := task.draw(Share(0, 1), 0), seed=0)
    groups = task.score(rows, job, engine.learning.sample(job))
    for batch in (groups, [replace(group, rewards=(1.0,) * len(group.rewards)) for group in groups], groups):
        engine.step(batch, 0.0)
        seconds.append(engine.tally.seconds)
    assert (seconds, engine.tally.report.training_seconds) == ([8.0, 16.0, 18.0], 10.5)


@pytest.mark.parametrize("folder", [True], indirect=True)
@pytest.mark.parametrize(("bit", "when"), [(30, "before its steps"), (23, "after its steps"), (0, "before verifying")])
def test_a_flipped_bit_of_theta_is_noticed_before_anything_is_sent_or_anyone_blamed(folder, bit, when):
    engine, other, chain = engine_of(folder), engine_of(folder), Chain(folder.run())
    link = play_a_round(other, folder, chain, chain.root)

    def flip_if(moment):
        if moment == when:
            engine.learning._shared.theta.view(torch.int32)[1000] ^= 1 << bit

    with pytest.raises(CorruptStateError):
        flip_if("before verifying")
        engine.verify(link.commit.body)
        engine.adopt(link.commit)
        flip_if("before its steps")
        take_a_step(engine, chain)
        flip_if("after its steps")
        engine.contribute(None)
    engine.jump(chain.root, None)
    assert not engine.learning._residual.values.any()
    engine.verify(link.commit.body)
    engine.adopt(link.commit)
    assert engine.learning.hashes() == other.learning.hashes()


@pytest.mark.parametrize("folder", [True], indirect=True)
@pytest.mark.parametrize(
    ("place", "value"),
    [
        ("exp_avg", torch.nan),
        ("exp_avg_sq", torch.inf),
        ("master", 1e30),
        ("residual", torch.nan),
        ("model", torch.nan),
    ],
)
def test_corrupt_state_of_its_own_is_reset_and_reported_and_never_saved(folder, place, value):
    engine, chain = engine_of(folder), Chain(folder.run())
    head = play_a_round(engine, folder, chain, chain.root)
    take_a_step(engine, chain)
    learning, task = engine.learning, engine.learning.task
    tensors = {name.partition("/")[0]: moment for name, moment in learning._learner.adam_state().items()}
    tensors |= {"master": learning._learner.master, "residual": learning._residual.values}
    tensors["model"] = learning._policy.model.model.norm.weight.data
    tensors[place].view(-1)[0] = value
    for seed in range(2):
        job = task.training_job(rows := task.draw(Share(0, 1), 0), seed=seed)
        assert not engine.step(task.score(rows, job, engine.sample(job)), 0.0).is_skipped
    residual, adam = saved_state(engine, folder)
    assert all(tensor.abs().max() < 1e3 for tensor in (residual, *adam.values()))
    assert len(engine.self_check.resets) == 1
    assert play_a_round(engine, folder, chain, head).figures.changed


@pytest.mark.parametrize("folder", [True], indirect=True)
def test_a_step_with_a_gradient_that_is_not_finite_is_skipped_and_the_next_is_not(folder):
    engine, chain = engine_of(folder), Chain(folder.run())
    engine.open_round(chain)
    task = engine.learning.task
    job = task.training_job(rows := task.draw(Share(0, 1), 0), seed=0)
    groups = task.score(rows, job, engine.sample(job))
    engine.learning._policy.model.model.norm.weight.data[0] = torch.nan
    assert [engine.step(groups, 0.0).is_skipped for _ in range(2)] == [True, False]


def test_one_wrong_bit_in_a_checkpoint_is_noticed_and_the_ledger_is_kept(folder):
    engine, chain = engine_of(folder), Chain(folder.run())
    play_a_round(engine, folder, chain, chain.root)
    engine.save()
    content = bytearray(folder.checkpoint_file.read_bytes())
    content[len(content) // 4] ^= 1
    folder.checkpoint_file.write_bytes(content)
    restarted = engine_of(folder)
    assert restarted.restore() == chain.root.id
    assert (list(folder.damage), restarted.ledger) == (["trainer.safetensors"], engine.ledger)

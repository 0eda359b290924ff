"""A real trainer's tensors across snapshots, checkpoints and crashes."""

from dataclasses import replace

import pytest
import torch

from pulse_bootstrap.create_run import create_or_resume_run
from pulse_swarm.errors import CorruptStateError, PatchError, PeerError
from pulse_swarm.monitor.events import EventLog
from pulse_swarm.protocol.chain import Chain
from pulse_swarm.store.checkpoint import CheckpointFile
from pulse_swarm.store.folder import StateFolder
from support.runs import commit
from support.trainers import hashes_of, sampled_batch, trainer_in


@pytest.fixture(params=[False, True], ids=["shared momentum", "local momentum"])
def folder(swarm, request):
    with StateFolder.claim(swarm.folder / "trainer") as folder:
        create_or_resume_run(swarm.write_run(local_momentum=request.param), folder, EventLog(None))
        yield folder


def take_a_step(trainer, chain):
    trainer.open_round(chain)
    trainer.step(sampled_batch(trainer, len(chain.commits())), 0.0)


def play_a_round(trainer, folder, chain, head):
    take_a_step(trainer, chain)
    sent = trainer.contribute(None)
    sums = tuple(
        trainer.shared.reduce(number, [shard], (sent.body.steps,)) for number, shard in enumerate(sent.body.shards)
    )
    header = chain.add(
        commit(
            folder.run(),
            folder.key(),
            head,
            [sent],
            sums=sums,
            outcome=trainer.shared.preview(sums, (sent.body.steps,)),
        )
    )
    trainer.adopt(header.commit)
    return header


def saved_state(trainer, folder):
    trainer.save()
    _, saved = CheckpointFile(folder.checkpoint_file).load()
    assert saved["momentum"][:].any()
    return saved["residual"][:], {name: saved[name][:] for name in saved if name.startswith("adam/")}


def test_a_snapshot_brings_another_trainer_to_the_same_bits_and_a_wrong_one_is_refused(folder):
    trainer, other, chain = trainer_in(folder), trainer_in(folder), Chain(folder.run())
    first = play_a_round(trainer, folder, chain, chain.root)
    second = play_a_round(trainer, folder, chain, first)
    snapshot, base = trainer.shared.snapshot(), hashes_of(other)
    other.jump(second, snapshot)
    assert hashes_of(other) == hashes_of(trainer) != base
    assert other.shared.snapshot() == snapshot

    for header, wrong in ((first, snapshot), (second, snapshot.model_copy(update={"state": snapshot.weights}))):
        with pytest.raises((PeerError, PatchError)):
            other.jump(header, wrong)
        assert hashes_of(other) == base


def test_a_clean_stop_keeps_every_bit_and_a_crash_does_not_send_saved_work_twice(folder):
    trainer, chain = trainer_in(folder), Chain(folder.run())
    head = play_a_round(trainer, folder, chain, chain.root)
    take_a_step(trainer, chain)
    buffer, adam = saved_state(trainer, folder)

    def restarted():
        trainer = trainer_in(folder)
        assert trainer.resume_at(chain[trainer.restore()])
        return trainer, *saved_state(trainer, folder)

    resumed, resumed_buffer, resumed_adam = restarted()
    assert torch.equal(*(each.parts.outer.state_dict()["momentum"] for each in (resumed, trainer)))
    torch.testing.assert_close((resumed_buffer, resumed_adam), (buffer, adam), rtol=0, atol=0)
    assert (resumed.pending.steps, hashes_of(resumed)) == (1, hashes_of(trainer))

    resumed.open_round(chain)
    sent = resumed.contribute(None)
    left_over = resumed.parts.outer.feedback.values
    recovered, recovered_buffer, recovered_adam = restarted()
    torch.testing.assert_close((recovered_buffer, recovered_adam), (left_over, adam), rtol=0, atol=0)
    assert not torch.equal(left_over, buffer)
    assert (recovered.pending.steps, recovered.sent_log.open_at(head)) == (0, sent)


def test_a_step_without_signal_does_not_make_a_trainer_seem_fast(folder):
    ticks = iter([0.0, 8.0, 0.0, 0.5, 0.0, 2.0])  # each step's beginning and end
    trainer = trainer_in(folder, lambda: next(ticks))
    trainer.open_round(Chain(folder.run()))
    groups, seconds = sampled_batch(trainer), []
    for batch in (groups, [replace(group, rewards=(1.0,) * len(group.rewards)) for group in groups], groups):
        trainer.step(batch, 0.0)
        seconds.append(trainer.pending.seconds)
    assert (seconds, trainer.pending.report.training_seconds) == ([8.0, 16.0, 18.0], 10.5)


@pytest.mark.parametrize("folder", [True], indirect=True)
@pytest.mark.parametrize(("bit", "when"), [(30, "before its steps"), (23, "after its steps"), (0, "before verifying")])
def test_a_flipped_bit_of_theta_is_noticed_before_anything_is_sent_or_anyone_blamed(folder, bit, when):
    trainer, other, chain = trainer_in(folder), trainer_in(folder), Chain(folder.run())
    header = play_a_round(other, folder, chain, chain.root)

    def flip_if(moment):
        if moment == when:
            trainer.parts.outer.theta.view(torch.int32)[1000] ^= 1 << bit

    with pytest.raises(CorruptStateError):
        flip_if("before verifying")
        trainer.shared.verify(header.commit.body)
        trainer.adopt(header.commit)
        flip_if("before its steps")
        take_a_step(trainer, chain)
        flip_if("after its steps")
        trainer.contribute(None)
    trainer.jump(chain.root, None)
    assert not trainer.parts.outer.feedback.values.any()
    trainer.shared.verify(header.commit.body)
    trainer.adopt(header.commit)
    assert hashes_of(trainer) == hashes_of(other)


@pytest.mark.parametrize("folder", [True], indirect=True)
@pytest.mark.parametrize(
    ("place", "value"),
    [("master", 1e30), ("master", torch.nan), ("residual", torch.nan), ("momentum", torch.inf)],
)
def test_corrupt_state_of_its_own_is_reset_and_reported_and_never_saved(folder, place, value):
    trainer, chain = trainer_in(folder), Chain(folder.run())
    head = play_a_round(trainer, folder, chain, chain.root)
    take_a_step(trainer, chain)
    tensors = {"master": trainer.parts.backend.policy.model.model.norm.weight.data, **trainer.parts.outer.state_dict()}
    tensors[place].view(-1)[0] = value
    for seed in range(2):
        assert not trainer.step(sampled_batch(trainer, seed), 0.0).is_skipped
    trainer.save()
    assert all(tensor[:].float().abs().max() < 1e3 for tensor in trainer.parts.checkpoint.load()[1].values())
    assert len(trainer.self_check.resets) == 1
    assert play_a_round(trainer, folder, chain, head).stats.changed


@pytest.mark.parametrize("folder", [True], indirect=True)
def test_a_step_with_a_gradient_that_is_not_finite_is_skipped_and_the_next_is_not(folder):
    trainer, chain = trainer_in(folder), Chain(folder.run())
    trainer.open_round(chain)
    groups = sampled_batch(trainer)
    trainer.parts.backend.policy.model.model.norm.weight.data[0] = torch.nan
    assert [trainer.step(groups, 0.0).is_skipped for _ in range(2)] == [True, False]


def test_one_wrong_bit_in_a_checkpoint_is_noticed_and_the_sent_log_is_kept(folder):
    trainer, chain = trainer_in(folder), Chain(folder.run())
    play_a_round(trainer, folder, chain, chain.root)
    trainer.save()
    content = bytearray(folder.checkpoint_file.read_bytes())
    content[len(content) // 4] ^= 1
    folder.checkpoint_file.write_bytes(content)
    restarted = trainer_in(folder)
    assert restarted.restore() == chain.root.id
    assert (list(folder.damage), restarted.sent_log) == (["trainer.safetensors"], trainer.sent_log)

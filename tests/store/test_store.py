import pytest

from pulse_swarm.atomic import PARTIAL_PREFIX, staged_file, staged_folder
from pulse_swarm.errors import DamageError, DiskLimitError, UserError
from pulse_swarm.monitor.events import EventLog, EventReader
from pulse_swarm.protocol.chain import Chain
from pulse_swarm.store.checkpoint import CheckpointFile
from pulse_swarm.store.folder import StateFolder
from support.runs import commit, identity, manifest


def test_a_failed_write_leaves_things_as_they_were(tmp_path):
    (tmp_path / "file").write_text("old")
    with pytest.raises(OSError, match="full"), staged_file(tmp_path / "file") as staged:
        staged.write_text("half")
        raise OSError("full")
    with pytest.raises(OSError, match="full"), staged_folder(tmp_path / "folder") as staged:
        (staged / "file").write_text("half")
        raise OSError("full")
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"file": "old"}


def test_a_folder_keeps_its_private_key_and_its_run_and_drops_half_written_files(tmp_path):
    with StateFolder.claim(tmp_path) as folder:
        peer_id = folder.key().peer_id
        folder.pin(manifest())
    (tmp_path / "blobs" / f"{PARTIAL_PREFIX}x").touch()
    with StateFolder.claim(tmp_path) as folder:
        assert (folder.key().peer_id, folder.run()) == (peer_id, manifest())
        assert (tmp_path / "identity.key").stat().st_mode & 0o077 == 0
        assert list((tmp_path / "blobs").iterdir()) == []
        with pytest.raises(UserError, match="belongs to the run 'pulse'"):
            folder.pin(manifest(name="other"))


def test_a_later_format_is_left_alone(tmp_path):
    (tmp_path / "format").write_text("2\n")
    with pytest.raises(UserError, match="Upgrade"), StateFolder.claim(tmp_path):
        pass
    assert (tmp_path / "format").read_text() == "2\n"


def test_damage_is_reported_by_name(tmp_path):
    run = manifest()
    first = commit(run, identity("alice"), Chain(run).root)
    with StateFolder.claim(tmp_path) as folder:
        folder.save_commits(first)
        folder.set_note("head", first.id)
        assert folder.load_head(Chain(run)).id == first.id
        (tmp_path / "commits" / first.id).write_bytes(first.raw[:-1])
        with pytest.raises(DamageError, match=first.id[:12]):
            folder.load_head(Chain(run))
        folder.checkpoint_file.write_bytes(b"stump")
        with pytest.raises(DamageError, match=r"trainer\.safetensors is damaged"):
            CheckpointFile(folder.checkpoint_file).load()


def test_a_disk_limit_leaves_room_for_two_checkpoints(tmp_path):
    with StateFolder.claim(tmp_path) as folder:
        folder.limit_disk(10_000, checkpoint_bytes=3_000)
        folder.blobs.put(bytes(3_000))
        with pytest.raises(DiskLimitError):
            folder.blobs.put(bytes(1_500))
        folder.limit_disk(10_000)
        assert folder.blobs.put(bytes(1_500)) in folder.blobs


def test_the_event_log_survives_a_cut_line_and_says_each_wait_once(tmp_path):
    (tmp_path / "log").write_text('{"event": "syn')
    log, reader = EventLog(tmp_path / "log"), EventReader(tmp_path / "log")
    for reason in ("a", "a", "b"):
        log.waiting(reason)
    assert [event["reason"] for event in reader.new_events()] == ["a", "b"]
    assert list(reader.new_events()) == []


def test_a_full_event_log_gives_way_to_a_new_one_and_its_reader_misses_nothing(tmp_path, monkeypatch):
    monkeypatch.setattr("pulse_swarm.monitor.events.MAX_LOG_BYTES", 1000)
    log, reader, read = EventLog(tmp_path / "events.jsonl"), EventReader(tmp_path / "events.jsonl"), []
    for number in range(200):
        log.emit("tick", number=number)
        read += reader.new_events() if number % 7 == 3 else []
    assert [event["number"] for event in read] == list(range(200))
    assert sum(path.stat().st_size for path in tmp_path.iterdir()) < 2200


def test_opening_a_folder_drops_damaged_blobs_and_makes_do_with_the_commits_that_are_left(tmp_path):
    run = manifest()
    chain = Chain(run)
    headers = [chain.root]
    with StateFolder.claim(tmp_path) as folder:
        whole, rotten = folder.blobs.put(b"whole"), folder.blobs.put(b"rotten")
        for _ in range(4):
            headers.append(chain.add(commit(run, identity("alice"), headers[-1])))
        folder.save_commits(*chain.commits())
        folder.set_note("head", headers[4].id)
    folder.blobs.path(rotten).write_bytes(b"rotteN")
    (tmp_path / "commits" / headers[3].id).write_bytes(b"")
    (tmp_path / "format").write_bytes(bytes(2))
    with StateFolder.claim(tmp_path) as folder:
        assert folder.salvage_head(Chain(run)).id == headers[2].id
        assert (whole in folder.blobs, rotten in folder.blobs) == (True, False)
        assert {f"blobs/{rotten.hash}", f"commits/{headers[3].id}"} <= set(folder.damage)


def test_the_event_log_is_strict_json(tmp_path):
    EventLog(tmp_path / "events.jsonl").emit("step", loss=float("nan"), rewards={"f": float("-inf")}, name="NaN")
    (event,) = EventReader(tmp_path / "events.jsonl").new_events()
    assert (event["loss"], event["rewards"], event["name"]) == (None, {"f": None}, "NaN")

import re

import msgpack
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import ValidationError

from pulse_swarm.errors import PeerError
from pulse_swarm.protocol.chain import Chain
from pulse_swarm.protocol.identity import Identity
from pulse_swarm.protocol.manifest import BlobRef, Manifest
from pulse_swarm.protocol.messages import Commit, Plan, Status
from pulse_swarm.protocol.methods import PROTOCOL_VERSION, Commits, RoundPost
from pulse_swarm.protocol.peer_table import LIVE_SECONDS, PeerTable
from pulse_swarm.protocol.wire import Signed, decode, encode, sign, verify
from support.runs import blob, commit, digest, identity, manifest

ALICE, BOB = identity("alice"), identity("bob")
RUN = manifest()
COMMIT = commit(RUN, ALICE, Chain(RUN).root)


def test_the_protocols_page_names_its_version_once(pytestconfig):
    page = (pytestconfig.rootpath / "docs" / "protocol.md").read_text()
    assert re.findall(r"(?:protocol version |pulse-swarm/)(\d+)", page) == [str(PROTOCOL_VERSION)]


def test_a_signed_message_comes_back_with_those_inside_it():
    read = verify(Commit, COMMIT.raw)
    assert (read.id, read.author, read.body) == (COMMIT.id, ALICE.peer_id, COMMIT.body)
    assert read.body.contributions[0].body == COMMIT.body.contributions[0].body


def test_every_altered_byte_is_refused():
    for place, byte in enumerate(COMMIT.raw):
        with pytest.raises(PeerError):
            verify(Commit, COMMIT.raw[:place] + bytes([byte ^ 1]) + COMMIT.raw[place + 1 :])


def test_a_signature_is_checked_however_deep_it_lies():
    part = COMMIT.body.contributions[0]
    forged = part.raw.replace(ALICE.peer_id.encode(), BOB.peer_id.encode(), 1)
    with pytest.raises(PeerError, match="a Contribution with a wrong signature"):
        decode(RoundPost, msgpack.packb({"contribution": forged}))
    outer = sign(ALICE, COMMIT.body.model_copy(update={"contributions": (Signed(part.id, "", part.body, forged),)}))
    with pytest.raises(PeerError, match="a Contribution with a wrong signature"):
        decode(Commits, encode(Commits(commits=[outer])))


def test_a_signed_message_is_read_only_from_its_bytes():
    part = COMMIT.body.contributions[0]
    form = {"id": digest(), "author": BOB.peer_id, "body": part.body.model_dump() | {"steps": 1}, "raw": part.raw}
    with pytest.raises(PeerError, match="must be a byte string"):
        decode(RoundPost, msgpack.packb({"contribution": form}))


def test_a_signature_holds_for_one_author_and_one_kind():
    with pytest.raises(PeerError, match="signature"):
        verify(Plan, COMMIT.raw)
    with pytest.raises(PeerError, match="signature"):
        verify(Commit, COMMIT.raw.replace(ALICE.peer_id.encode(), BOB.peer_id.encode(), 1))


def test_another_protocol_version_is_named():
    with pytest.raises(PeerError, match="version 2"):
        verify(Commit, msgpack.packb(msgpack.unpackb(COMMIT.raw) | {"version": 2}))


def test_a_field_from_a_later_release_is_ignored():
    assert decode(BlobRef, msgpack.packb(blob().model_dump() | {"new": 1})) == blob()


@given(st.binary(max_size=60))
def test_noise_is_the_peers_fault(noise):
    with pytest.raises(PeerError):
        verify(Commit, noise)


@pytest.mark.parametrize(
    "name", ["../config.json", "/etc/x.json", "a/b.json", "model.py", "w.bin", ".json", "a.json\n"]
)
def test_a_manifest_names_only_plain_data_files(name):
    with pytest.raises(ValidationError):
        Manifest.model_validate(RUN.body.model_dump() | {"model_files": {name: blob()}})


def test_a_key_file_gives_the_same_peer_and_a_damaged_one_none():
    assert Identity.from_key_file(ALICE.key_file()).peer_id == ALICE.peer_id
    with pytest.raises(ValueError, match="key"):
        Identity.from_key_file(ALICE.key_file()[:-1])


def test_the_peer_table_keeps_the_newest_status_and_forgets_the_silent():
    def status(serial, **changes):
        fields = {"run": digest(), "role": "trainer", "name": "a", "device": "", "head": None, "activity": ""}
        return sign(ALICE, Status(serial=serial, **fields, **changes))

    peer_table = PeerTable()
    peer_table.note(status(5), heard=0)
    peer_table.note(status(4, leaving=True), heard=1)
    assert (list(peer_table.live["trainer"]), peer_table.live["rollout"]) == ([ALICE.peer_id], {})
    assert [second for second in range(20) if peer_table.sweep(second)] == [LIVE_SECONDS]
    assert not peer_table.status_of(ALICE.peer_id)
    peer_table.note(status(1), heard=100)  # restarted, with its clock set back
    assert peer_table.status_of(ALICE.peer_id)
    assert not peer_table.sweep(1000)  # it is this process that was frozen
    peer_table.note(status(2, leaving=True), heard=1001)
    assert not peer_table.status_of(ALICE.peer_id)

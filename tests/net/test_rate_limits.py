"""What keeps one peer, or many, from taking more than a share."""

import json
import shutil
from contextlib import ExitStack

import msgpack
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from pulse_swarm import safe_msgpack
from pulse_swarm.errors import PeerError, RefusedError, UserError
from pulse_swarm.model.policy import Policy
from pulse_swarm.monitor.events import EventLog
from pulse_swarm.net.address import PeerAddress
from pulse_swarm.net.dialer import AddressBook
from pulse_swarm.protocol import peer_table, rate_limits
from pulse_swarm.protocol.manifest import BlobRef
from pulse_swarm.protocol.messages import Snapshot, Status
from pulse_swarm.protocol.methods import Nothing
from pulse_swarm.protocol.validation import check_snapshot
from pulse_swarm.protocol.wire import decode, sign
from pulse_swarm.store.blobs import CHUNK_BYTES, is_index, reference
from support.runs import blob, identity, manifest

RUN = manifest()


def status(name, role, **changes):
    fields = {"run": RUN.id, "serial": 0, "name": "", "device": "", "head": None, "activity": ""}
    return sign(identity(name), Status(**{**fields, "role": role, **changes}))


def test_a_rate_allows_a_burst_and_then_so_many_a_second_to_each():
    rates = rate_limits.Rates()
    assert sum(rates.try_acquire("a", 2, now=0) for _ in range(100)) == 2 * rate_limits.BURST_SECONDS
    assert sum(rates.try_acquire("a", 2, now=5) for _ in range(100)) == 10
    assert rates.try_acquire("b", 2, now=5)


def test_strangers_share_their_streams_and_bytes_and_cannot_crowd_out_an_admitted_peer():
    shares = rate_limits.RequestLimits()

    def stream(peer, is_stranger=True):
        return shares.stream(peer, "chunk", 1000, 0, is_stranger=is_stranger)

    for _ in range(2):  # all is given back
        with ExitStack() as stack:
            holds = [stack.enter_context(stream(f"stranger {n // 2}")) for n in range(rate_limits.MAX_STRANGER_STREAMS)]
            for hold in holds[:8:2]:
                hold(rate_limits.MAX_STRANGER_BYTES // 4 - 1)
            holds[-1](1)
            for attempt, wanted in ((stack.enter_context, stream("one more")), (holds[-1], 9), (holds[1], 2)):
                with pytest.raises(RefusedError):
                    attempt(wanted)
            stack.enter_context(stream("admitted", is_stranger=False))(2 * rate_limits.MAX_PEER_BYTES)


def test_rejections_are_all_counted_but_only_so_many_are_logged():
    events, logged = EventLog(None), []
    events.subscribe(logged.append)
    for number in range(10_000):
        events.rejected("flooder" if number < 5000 else f"peer {number}", "why" * 999, now=0)
    assert (events.rejections, sum(event["peer_id"] == "flooder" for event in logged)) == (10_000, 20)
    assert len(json.dumps(logged)) < 100_000


@pytest.mark.parametrize(
    ("value", "reason"),
    [
        (b"\x91" * safe_msgpack.MAX_DEPTH + b"\x00", "nested"),
        (b"\x91" * 100_000, "nested"),
        (b"\xdd\x7f\xff\xff\xff" * 5, "not MessagePack"),
        (msgpack.packb([{}] * 100_000), "more lists and maps"),
        (msgpack.packb({str(key): 0 for key in range(safe_msgpack.MAX_KEYS + 1)}), "keys"),
        (msgpack.packb(msgpack.ExtType(1, b"")), "extension"),
    ],
    ids=["deep", "very deep", "lengths that are not there", "empty maps", "keys", "an extension"],
)
def test_even_a_field_that_would_be_ignored_is_held_to_the_limits(value, reason):
    with pytest.raises(PeerError, match=reason):
        decode(Nothing, b"\x81\xa3new" + value)
    assert decode(Nothing, b"\x81\xa3new" + b"\x91" * (safe_msgpack.MAX_DEPTH - 1) + b"\x00") == Nothing()


@given(
    st.recursive(
        st.none()
        | st.booleans()
        | st.integers(-(2**63), 2**64 - 1)
        | st.floats(allow_nan=False)
        | st.text()
        | st.binary(),
        lambda inner: st.lists(inner, max_size=20) | st.dictionaries(st.text(), inner, max_size=20),
        max_leaves=40,
    )
)
def test_within_the_limits_it_reads_what_the_library_reads(value):
    assert safe_msgpack.unpack(msgpack.packb(value)) == value


def test_blobs_cannot_be_named_larger_than_they_can_be_or_than_their_index():
    with pytest.raises(PeerError, match="larger"):
        check_snapshot(RUN.body, Snapshot(commit=RUN.id, weights=blob(), state=BlobRef(hash=RUN.id, size=2**40)))
    for chunks in (1, 2, 3):
        index = bytes(32 * chunks)
        assert is_index(reference(index, 2 * CHUNK_BYTES), index) == (chunks == 2)


def test_a_flood_of_new_identities_pushes_nobody_out_of_the_peer_table_who_is_there(monkeypatch):
    monkeypatch.setattr(peer_table, "MAX_PEERS", 5)
    peers, there = peer_table.PeerTable(), [status("trainer", "trainer"), status("rollout", "rollout")]
    for seen in (*there, status("gone", "trainer", leaving=True)):
        peers.note(seen, heard=0)
    for number in range(50):
        peers.note(status(number, "rollout"), heard=1 + number / 100)
    peers.note(late := status("late", "trainer"), heard=2)
    assert len(peers.records) == 5
    assert all(peers.status_of(seen.author) for seen in (*there, late))


def test_a_peer_cannot_point_a_node_at_special_addresses_or_its_own_machine():
    """Nothing is dialled: this is only the list that would be."""
    book, peer = AddressBook([PeerAddress.parse(f"/ip4/203.0.113.7/tcp/1/p2p/{identity(0).peer_id}")]), "peer"
    hosts = ["ip4/169.254.1.1", "ip6/::ffff:169.254.1.1", "ip4/0.0.0.0", "ip4/224.0.0.1", "ip6/::1", "dns/localhost"]
    book.note(peer, [f"/{host}/tcp/80" for host in (*hosts, "ip4/192.168.1.5")], relays=False)
    assert [endpoint.host for endpoint in book.endpoints(peer)] == ["192.168.1.5"]


@pytest.mark.parametrize(
    ("file", "settings"),
    [
        ("config.json", {"attn_implementation": "nobody/no-such-kernel"}),
        ("config.json", {"text_config": {"_attn_implementation_internal": "nobody/no-such-kernel"}}),
        ("config.json", {"transformers_weights": "other.safetensors"}),
        ("config.json", {"quantization_config": {"quant_method": "none"}}),
        ("tokenizer_config.json", {"tokenizer_file": "../identity.key"}),
        ("adapter_config.json", {}),
    ],
)
def test_a_model_that_points_outside_its_folder_is_not_loaded(tiny_model, tmp_path, file, settings, monkeypatch):
    monkeypatch.setattr("pulse_swarm.model.loading.AutoModelForCausalLM", None)  # so that a failing test loads nothing
    path = shutil.copytree(tiny_model, tmp_path / "model") / file
    path.write_text(json.dumps((json.loads(path.read_text()) if path.exists() else {}) | settings))
    with pytest.raises(UserError, match=file):
        Policy(path.parent, torch.device("cpu"), trainable=False)

"""Jobs that are split into groups, and completions on the wire."""

import struct

import pytest

from pulse_swarm.errors import PeerError
from pulse_swarm.inference.engine import noise_keys
from pulse_swarm.protocol.group_records import MAX_GROUP_CHARACTERS, MAX_TURNS, turn_records
from pulse_swarm.protocol.methods import Samples, sampling_of
from pulse_swarm.protocol.sampling import Completion, PackedCompletion, joined
from pulse_swarm.protocol.wire import decode, encode
from support.groups import job
from support.runs import digest


def test_a_split_job_has_the_noise_of_the_whole():
    whole = job(seed=5)
    assert [key for each in whole.split() for key in noise_keys(each).tolist()] == noise_keys(whole).tolist()
    assert joined(whole.split()) == whole


def test_the_longest_reply_fits_its_limit_and_comes_back_whole():
    completion = Completion(tokens=[2**31, *range(32767)], logprobs=[-(n % 64) / 8 for n in range(32768)])
    data = encode(Samples(commit=digest(), completions=[PackedCompletion.of(completion)] * 16))
    assert len(data) < sampling_of(job(prompts=[[1]], samples_per_prompt=16, max_tokens=32768)).max_reply_bytes
    assert decode(Samples, data).completions[-1].unpack() == completion


@pytest.mark.parametrize(
    ("tokens", "logprobs", "reason"),
    [(0, [], "at least 1"), (5, [0], "one log-prob"), (8, [0], "one log-prob"), (4, [1], "0"), (4, ["nan"], "finite")],
)
def test_a_malformed_completion_is_the_peers_fault(tokens, logprobs, reason):
    packed = PackedCompletion(tokens=bytes(tokens), logprobs=struct.pack(f"<{len(logprobs)}f", *map(float, logprobs)))
    with pytest.raises(PeerError, match=reason):
        packed.unpack()


@pytest.mark.parametrize("episodes", [1, 8, 64])
@pytest.mark.parametrize("lengths", [[3, 99_999, 0], [99_999] * 2, [500] * 999, [1] * 5])
def test_an_episodes_record_keeps_its_ends_and_fits_its_share_of_a_group(episodes, lengths):
    records = turn_records([(f"role {n}", "x" * length) for n, length in enumerate(lengths)], episodes)
    assert (records[0].role, records[-1].role) == ("role 0", f"role {len(lengths) - 1}")
    assert len(records) * episodes <= MAX_TURNS
    assert sum(len(each.text) for each in records) * episodes <= MAX_GROUP_CHARACTERS
    assert len(records[0].text) == lengths[0] or lengths[0] > 100

"""The entropy coder, checked against a plain decoder. `make fuzz` runs these longer, with Numba's bounds checks."""

import os
import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pulse_kernels import entropy_coder
from support import plain_decoder

ROOM = 1 << 24
seeds = st.integers(0, 2**32)


@st.composite
def blocks(draw):
    random = np.random.default_rng(draw(seeds))
    size = draw(st.sampled_from([1, 63, 64, 255, 256, 257, 512]) | st.integers(0, 3000))
    lowest, highest = draw(st.sampled_from([(0, 0), (110, 125), (250, 254), (0, 254)]))
    classes = random.integers(lowest, highest + 1, size, np.uint8)
    indices = np.flatnonzero(random.random(size) < draw(st.sampled_from([0.002, 0.05, 0.5, 1])))
    values = random.integers(-(2**63), 2**63, len(indices))
    values >>= random.integers(draw(st.integers(0, 63)), 64, len(indices))
    return classes, indices, np.where(values == 0, 1, values)


def padded(classes):
    result = entropy_coder.new_classes(len(classes))
    result[: len(classes)] = classes
    return result


def encoded(classes, indices, values, room):
    return entropy_coder.encode(padded(classes), indices, values, room)


def decoded(classes, block):
    indices, values = entropy_coder.decode(padded(classes), block)
    assert (np.diff(indices) > 0).all()
    assert ((indices >= 0) & (indices < len(classes)) & (values != 0)).all()
    return dict(zip(indices.tolist(), values.tolist(), strict=True))


def wrapped(entries):
    return {index: (value + 2**63) % 2**64 - 2**63 for index, value in entries.items()}


@given(blocks())
def test_both_decoders_return_a_blocks_entries(block):
    classes, indices, values = block
    coded, entries = encoded(*block, ROOM), dict(zip(indices.tolist(), values.tolist(), strict=True))
    assert decoded(classes, coded) == entries
    assert plain_decoder.decode(classes.tolist(), coded) == entries


@given(blocks(), st.floats(0, 1))
def test_a_block_fits_its_room_or_is_refused(block, share):
    coded = encoded(*block, ROOM)
    assert encoded(*block, len(coded)) == coded
    if coded:
        assert encoded(*block, int(share * (len(coded) - 1))) is None


@given(blocks(), seeds, st.binary(max_size=40))
def test_any_bytes_decode_in_range_and_alike_in_both_decoders(block, seed, noise):
    random, classes = np.random.default_rng(seed), block[0]
    damaged = bytearray(encoded(*block, ROOM) or b"\0")
    damaged[random.integers(len(damaged))] ^= random.integers(1, 256)
    every_class = b"\xff\xff\x00"
    for data in (damaged, damaged[: len(damaged) // 2], noise, noise + every_class, b"\xff" * 200 + every_class):
        assert decoded(classes, bytes(data)) == wrapped(plain_decoder.decode(classes.tolist(), data))


def test_the_extremes_of_64_bits_round_trip():
    values = np.array([-(2**63), 2**63 - 1, 1, -1] * 200)
    classes, indices = np.zeros(len(values), np.uint8), np.arange(len(values))
    assert decoded(classes, encoded(classes, indices, values, ROOM)) == dict(enumerate(values.tolist()))


@pytest.mark.parametrize("rate", [0.003, 0.05, 0.5])
@pytest.mark.parametrize("slope", [1, 2, 0.5])
def test_the_size_is_close_to_the_entropy_whatever_the_classes_mean(rate, slope):
    random = np.random.default_rng(0)
    classes = random.integers(0, 5, 1 << 19, np.uint8)
    chance = np.minimum(rate * float(slope) ** (classes - 2.0), 0.99)
    changed = random.random(len(classes)) < chance
    values = random.choice([-1, 1], changed.sum())
    entropy_bytes = (len(values) - np.log2(np.where(changed, chance, 1 - chance)).sum()) / 8
    assert len(encoded(classes, np.flatnonzero(changed), values, ROOM)) < 1.02 * entropy_bytes + 16


@pytest.mark.slow
def test_no_access_is_out_of_bounds(tmp_path):
    """Reruns these tests with bounds checks, in a cache of their own: Numba's cache key ignores the setting."""
    checked = os.environ | {"NUMBA_BOUNDSCHECK": "1", "NUMBA_CACHE_DIR": str(tmp_path)}
    command = [sys.executable, "-m", "pytest", "-q", __file__, "-k", "decode or room or extremes or checks_are_on"]
    result = subprocess.run(command, env=checked, capture_output=True, text=True)
    assert (result.returncode, "5 passed" in result.stdout) == (0, True), result.stdout


@pytest.mark.skipif(not os.environ.get("NUMBA_BOUNDSCHECK"), reason="runs inside the test of bounds")
def test_bounds_checks_are_on():
    with pytest.raises(IndexError):
        encoded(np.zeros(3, np.uint8), np.array([999]), np.array([1]), ROOM)

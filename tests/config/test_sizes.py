"""Sizes and rates, as people type them in flags."""

import pytest

from pulse_swarm.cli.options import parse_rate, parse_size
from pulse_swarm.errors import UserError


@pytest.mark.parametrize(("text", "size"), [("20GB", 20e9), ("20Gb", 20e9), (" 1.5 g", 1.5e9), ("2Mi", 2 << 20)])
def test_a_size_is_bytes_in_any_letter_case(text, size):
    assert parse_size(text, "--max-disk") == size


@pytest.mark.parametrize("text", ["8Mbit", "8 Mbit/s", "8MBits", "8Mb", "8mbps", "1MB", "1MBps", "1 MB/s", "1M"])
def test_a_rate_tells_bits_from_bytes(text):
    assert parse_rate(text, "--max-upload") == 1_000_000


@pytest.mark.parametrize("parse", [parse_size, parse_rate])
@pytest.mark.parametrize(
    "text",
    ["1,5GB", "1.5.2GB", "20 000MB", "-5GB", "5GB please", "5XB", "9" * 400 + "GB", ""],
    ids=lambda text: text[:12],
)
def test_a_number_is_never_read_in_part(parse, text):
    with pytest.raises(UserError, match="Write it like"):
        parse(text, "--flag")

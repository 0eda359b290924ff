"""The framing of a message on a stream: its length, then its bytes, which must keep coming."""

import asyncio
from collections.abc import Callable

from pulse_swarm.condition import now
from pulse_swarm.errors import PeerError
from pulse_swarm.net.bandwidth import Uplink

STALL_SECONDS = 15.0
# A message drips if it has come in this many pieces and, after a head start, more slowly than this.
DRIP_PIECES = 8
DRIP_HEAD_START_SECONDS = 5.0
MIN_BYTES_PER_SECOND = 256

_LENGTH_BYTES = 4


class CutShortError(EOFError):
    """A message began, and then the stream ended."""


class StallError(TimeoutError):
    """A message began, and then nothing more came."""


async def write_frame(writer: asyncio.StreamWriter, payload: bytes, uplink: Uplink | None = None) -> None:
    frame = len(payload).to_bytes(_LENGTH_BYTES, "big") + payload
    if uplink:
        await uplink.send(writer, frame)
    else:
        writer.write(frame)
        await writer.drain()


async def read_frame(
    reader: asyncio.StreamReader,
    max_bytes: int,
    wait_seconds: float | None,
    hold: Callable[[int], None] = lambda _: None,
) -> bytes:
    """Reads one message. `wait_seconds` is for its first byte. `hold` is told of each piece, and may refuse it."""
    async with asyncio.timeout(wait_seconds):
        first = await reader.readexactly(1)
    began, pieces = now(), 1

    async def fill(data: bytearray, length: int) -> bytes:
        nonlocal pieces
        while len(data) < length:
            try:
                async with asyncio.timeout(STALL_SECONDS):
                    more = await reader.read(length - len(data))
            except TimeoutError:
                raise StallError from None
            if not more:
                raise CutShortError
            hold(len(more))
            data += more
            pieces += 1
            if pieces >= DRIP_PIECES and now() - began > DRIP_HEAD_START_SECONDS + len(data) / MIN_BYTES_PER_SECOND:
                raise PeerError(f"a message that drips in at under {MIN_BYTES_PER_SECOND} bytes a second")
        return bytes(data)

    length = int.from_bytes(await fill(bytearray(first), _LENGTH_BYTES), "big")
    if length > max_bytes:
        raise PeerError(f"a message of {length} bytes where the limit is {max_bytes}")
    return await fill(bytearray(), length)

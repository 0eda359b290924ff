"""--max-upload, on a simulated clock."""

import asyncio

from pulse_swarm.condition import now
from pulse_swarm.net.bandwidth import MAX_BACKLOG_SECONDS, Uplink
from simulator.clock import SimulatedLoop

RATE = 100_000


class Wire:
    def __init__(self, log):
        self.data, self._log = b"", log

    def write(self, piece):
        self.data += piece
        self._log.append((now(), len(piece)))

    async def drain(self):
        pass


def play(story):
    loop = SimulatedLoop()
    try:
        return loop.run_until_complete(story(Uplink(RATE), []))
    finally:
        loop.close()


def test_no_second_carries_more_than_the_rate_however_the_bytes_are_split():
    async def story(uplink, log):
        await asyncio.sleep(60)  # an idle link saves up nothing
        messages = [bytes([n]) * size for n, size in enumerate([300_000] * 4 + [10_000] * 50)]
        wires = [Wire(log) for _ in messages]
        await asyncio.gather(*map(uplink.send, wires, messages))
        assert [wire.data for wire in wires] == messages
        return log

    log = play(story)
    assert max(sum(size for when, size in log if start <= when < start + 1) for start, _ in log) <= RATE
    assert sum(size for _, size in log) / (log[-1][0] - log[0][0]) > 0.9 * RATE


def test_a_heartbeat_overtakes_transfers_and_too_many_of_those_are_turned_away():
    async def story(uplink, log):
        assert not uplink.is_overloaded_by(10**9)
        transfers = asyncio.gather(*(uplink.send(Wire(log), bytes(RATE)) for _ in range(int(MAX_BACKLOG_SECONDS))))
        await asyncio.sleep(1)
        assert (uplink.is_overloaded_by(RATE), uplink.is_overloaded_by(500)) == (True, False)
        await uplink.send(Wire(log), bytes(500))
        assert now() < 1.1
        await transfers
        assert not uplink.is_overloaded_by(RATE)

    play(story)

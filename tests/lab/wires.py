"""What lies between the sites: it routes IP packets among TUN devices, with a rate limit, a queue and a delay.

It is in user space because many kernels come without netem.
"""

import fcntl
import heapq
import itertools
import os
import select
import socket
import struct
import threading
import time
from contextlib import suppress
from dataclasses import dataclass

QUEUE_SECONDS = 0.1

_TUNSETIFF, _TUN_WITHOUT_HEADER = 0x400454CA, 0x1001


class Lane:
    """One direction of a site's link."""

    def __init__(self, bits_per_second):
        self._bits_per_second, self._free_at, self.bytes = bits_per_second, 0.0, 0

    def pass_through(self, size, arrival):
        """When the packet is through, or None if the queue is full."""
        if self._free_at - arrival > QUEUE_SECONDS:
            return None
        self._free_at = max(self._free_at, arrival) + 8 * size / self._bits_per_second
        self.bytes += size
        return self._free_at


@dataclass
class CommitHeader:
    descriptor: int
    address: str
    up: Lane
    down: Lane
    is_cut: bool = False


class Wires:
    def __init__(self, bits_per_second, delay_seconds):
        self._bits_per_second, self._delay_seconds = bits_per_second, delay_seconds
        self._links, self._in_flight, self._order = {}, [], itertools.count()

    def attach(self, device, address):
        descriptor = os.open("/dev/net/tun", os.O_RDWR)
        fcntl.ioctl(descriptor, _TUNSETIFF, struct.pack("16sH", device.encode(), _TUN_WITHOUT_HEADER))
        self._links[descriptor] = CommitHeader(
            descriptor, address, Lane(self._bits_per_second), Lane(self._bits_per_second)
        )
        return self._links[descriptor]

    def start(self):
        threading.Thread(target=self._carry, daemon=True).start()

    def _carry(self):
        while True:
            patience = max(0, self._in_flight[0][0] - time.monotonic()) if self._in_flight else None
            for descriptor in select.select(self._links, [], [], patience)[0]:
                self._send(self._links[descriptor], os.read(descriptor, 1 << 16))
            while self._in_flight and self._in_flight[0][0] <= time.monotonic():
                _, _, link, packet = heapq.heappop(self._in_flight)
                with suppress(OSError):
                    os.write(link.descriptor, packet)

    def _send(self, source, packet):
        address = socket.inet_ntoa(packet[16:20]) if packet[0] >> 4 == 4 else None
        target = next((link for link in self._links.values() if link.address == address), None)
        if target and not (source.is_cut or target.is_cut):
            sent = source.up.pass_through(len(packet), time.monotonic())
            if received := sent and target.down.pass_through(len(packet), sent):
                heapq.heappush(self._in_flight, (received + self._delay_seconds, next(self._order), target, packet))

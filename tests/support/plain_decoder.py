"""A decoder for compact blocks, written from docs/compact.md in plain Python."""

from itertools import chain, repeat

GAP, MAGNITUDE = "gap", "magnitude"
SPAN = [0, 0, 0, 0, 0, 0, 1, 1, 1, 2, 2, 3, 4, 5, 7]
FIRST = [0, 1, 2, 3, 4, 5, 6, 8, 10, 12, 16, 20, 28, 44, 76]


def decode(classes, block):
    """Returns {index: value}."""
    if not block:
        return {}
    reader, entries = Reader(block), {}
    lowest, highest, ones_from = reader.bits(8), reader.bits(8), reader.bits(8)
    for current in range(lowest, min(highest, 254) + 1):
        members = [index for index, own in enumerate(classes) if max(own, lowest) == current]
        rank = reader.number(GAP, current)
        while rank < len(members):
            index = members[rank]
            size = reader.number(MAGNITUDE, classes[index]) if classes[index] < ones_from else 0
            entries[index] = -(size + 1) if reader.bits(1) else size + 1
            rank += 1 + reader.number(GAP, current)
    return entries


class Reader:
    def __init__(self, block):
        self.front = chain(block, repeat(0))
        self.back = chain((byte >> bit & 1 for byte in reversed(block) for bit in range(8)), repeat(0))
        self.range, self.code = 2**56, self.take(7)
        self.means, self.distributions = {}, {}

    def take(self, count):
        return int.from_bytes(bytes(next(self.front) for _ in range(count)), "big")

    def bits(self, count):
        return sum(next(self.back) << bit for bit in range(count))

    def number(self, kind, own):
        if (kind, own) in self.means:
            mean, weight = self.means[kind, own]
        elif (kind, own - 1) in self.means:
            below = self.means[kind, own - 1][0]
            mean, weight = min(below, 2**50) * 2 if kind == GAP else below >> 1, 1
        else:
            mean, weight = 4096 if kind == GAP else 64 * 4096, 1
        unit, key = max(0, mean.bit_length() - 15), (kind, mean.bit_length())
        if key not in self.distributions:
            self.distributions[key] = prior(mean, unit), 128 if kind == GAP else 16
        s = self.symbol(key)
        x = self.bits(self.bits(6)) if s == 15 else (FIRST[s] << unit) + self.bits(SPAN[s] + unit)
        weight = min(weight + 1, 128)
        self.means[kind, own] = mean + ((min(x, 2**50) * 4096 - mean) >> (weight.bit_length() - 1)), weight
        return x

    def symbol(self, key):
        start, weight = self.distributions[key]
        part = self.range >> 20
        s = max(s for s in range(16) if start[s] * part <= self.code)
        self.range = part * (start[s + 1] - start[s])
        self.code = min(self.code - part * start[s], self.range - 1)
        if self.range < 2**32:
            self.range, self.code = self.range << 24, (self.code << 24) + self.take(3)
        weight = min(weight + 1, 256)
        for i in range(16):
            start[i] += ((i if i <= s else 2**20 - 16 + i) - start[i]) >> (weight.bit_length() - 1)
        self.distributions[key] = start, weight
        return s


def prior(mean, unit):
    rest = whole = 2**20 - 16
    start = [0]
    for s in range(15):
        share = rest * 2 ** SPAN[s] * 4096 // (((mean + 2048) >> unit) + 2 ** SPAN[s] * 2048)
        rest -= min(share, rest if s == 0 else rest * 3 // 4)
        start.append(whole - rest + s + 1)
    return [*start, 2**20]

"""Ways to spoil bytes, blindly or with an eye on their MessagePack structure."""

import msgpack

BOMBS = [b"\xdd\xff\xff\xff\xff", b"\xdf\x7f\xff\xff\xff", b"\xc6\xff\xff\xff\xff", b"\xdc\xff\xff", b"\x91" * 2000]
BOMBS += [b"\xff" * 8, bytes(8), b"\xd7\xff" + b"\xff" * 8, b"\xc1", b"\xed\xa0\x80"]
NUMBERS = [0, 1, -1, 2, 255, 256, 2**31, 2**32, 2**63 - 1, 2**63, 2**64 - 1, -(2**63)]
ODDITIES = [None, True, 0.5, -0.0, 1e308, -1e308, 5e-324, float("nan"), float("inf"), "", "\x00", "\x1b[2J", "é" * 300]
ODDITIES += ["../../x.json", "0" * 64, "12D3KooW" + "z" * 44, b"", b"\xff", [], {}, {"raw": b""}]
CROWDS = [[[]] * 5000, ["x"] * 5000]  # slow to trace, so rare


def blindly(data, random):
    data = bytearray(data)
    for _ in range(random.choice([1, 1, 1, 2, 4, 16])):
        start = random.randrange(len(data) + 1)
        end = start + random.choice([1, 1, 2, 4, 8, 64])
        match random.randrange(7):
            case 0 | 1 if start < len(data):
                data[start] ^= 1 << random.randrange(8)
            case 2:
                data[start:end] = random.randbytes(end - start)
            case 3:
                bomb = random.choice(BOMBS)
                data[start : start + len(bomb) * random.randrange(2)] = bomb
            case 4:
                del data[start:end]
            case 5:
                data[start:start] = data[start:end] * random.choice([1, 2, 100])
            case _:
                del data[start:]
    return bytes(data)


def knowingly(data, random, resign):
    """Changes one value somewhere inside. `resign` mends the envelopes on the way there, as their author could."""

    def changed(value):
        if isinstance(value, bytes) and value.startswith(b"\x84\xa7version") and random.random() < 0.9:
            return resign(value, lambda body: knowingly(body, random, resign))
        if isinstance(value, dict) and random.random() < 0.05:
            return {**value, "unknown": random.choice(ODDITIES)}
        if isinstance(value, dict) and value and random.random() < 0.95:
            key = random.choice(list(value))
            rest = {name: held for name, held in value.items() if name != key}
            return rest if random.random() < 0.1 else {**value, key: changed(value[key])}
        if isinstance(value, list) and value and random.random() < 0.9:
            place = random.randrange(len(value))
            middle = random.choice([[], [value[place]] * 2, *[[changed(value[place])]] * 4])
            return [*value[:place], *middle, *value[place + 1 :]]
        if isinstance(value, int | float) and random.random() < 0.7:
            return random.choice([*NUMBERS, max(-1, min(value + random.choice([-1, 1]), 2**63))])
        return random.choice(CROWDS if random.random() < 0.003 else [*ODDITIES, *NUMBERS])

    return msgpack.packb(changed(msgpack.unpackb(data)))


def spoilt(data, random, resign):
    """For MessagePack."""
    return blindly(data, random) if random.random() < 0.3 else knowingly(data, random, resign)

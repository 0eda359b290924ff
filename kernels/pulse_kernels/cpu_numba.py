"""The Numba kernels of the CPU backend. Each handles one block on one thread and checks no bounds."""

import numpy as np

from pulse_kernels.jit import Array, Unsigned, compiled, inlined
from pulse_kernels.simd import LANES, count_lanes, lowest_lane, unequal_lanes
from pulse_kernels.types import FLUSH_BELOW, MAX_QUANTA

Float = np.float32

# Kernels with a dense and a sparse half alternate between them tile by tile, so the second finds its data in L1.
TILE = 2048
_AT_ONCE = 4  # lanes that are listed without a branch, which would be mispredicted for each


@compiled
def bf16_bits(value: Float) -> np.uint16:
    bits = np.float32(value).view(np.uint32)
    return np.uint16((bits + 0x7FFF + ((bits >> 16) & 1)) >> 16)  # to nearest, ties to even


@compiled
def bf16_ulp(value: Float) -> Float:
    return np.uint32(np.float32(value).view(np.uint32) & 0x7F800000).view(np.float32) * np.float32(2.0**-7)


@compiled
def flush(value: Float) -> Float:
    return np.float32(0) if abs(value) < np.float32(FLUSH_BELOW) else value


@inlined
def _list_lanes(lanes: int, start: int, found: Array, count: int) -> int:
    """Appends a set's lanes to the `count` entries of `found`, which needs room for `_AT_ONCE` more than it gets."""
    end = count + count_lanes(lanes)
    while True:
        for ahead in range(_AT_ONCE):
            found[np.uint64(count + ahead)] = start + lowest_lane(lanes)
            lanes &= lanes - 1
        count += _AT_ONCE
        if not lanes:
            return int(end)


@compiled
def _find_unequal(old: Array, new: Array, found: Array) -> int:
    """Writes the positions where two integer arrays differ to `found`, and returns their count."""
    count = 0
    whole = len(old) - len(old) % LANES
    for start in range(0, whole, LANES):
        count = _list_lanes(unequal_lanes(old, new, start), start, found, count)
    for index in range(whole, len(old)):
        if old[index] != new[index]:
            found[count] = index
            count += 1
    return count


@compiled
def unequal(old: Array, new: Array) -> tuple[Array, Array]:
    """Returns the positions where two integer arrays of one length differ, and the values of `new` there."""
    count, whole = 0, len(old) - len(old) % LANES
    masks = np.zeros(len(old) // LANES + 1, np.int64)
    for start in range(0, whole, LANES):
        lanes = masks[np.uint64(start) // np.uint64(LANES)] = unequal_lanes(old, new, start)
        count += count_lanes(lanes)
    for index in range(whole, len(old)):
        masks[-1] |= np.int64(old[index] != new[index]) << (index - whole)
        count += old[index] != new[index]
    indices, values = np.empty(count + _AT_ONCE, np.int64), np.empty(count, new.dtype)
    count = 0
    for word in range(len(masks)):
        count = _list_lanes(masks[word], word * LANES, indices, count)
    for entry in range(count):
        values[entry] = new[np.uint64(indices[entry])]
    return indices[:count], values


@compiled
def distances(old: Array, indices: Array, values: Array) -> Array:
    """Returns `values` minus the integers at `indices`, wrapped to the signed range of their width."""
    result, spare_bits = np.empty(len(indices), np.int64), 64 - 8 * old.itemsize
    for entry in range(len(indices)):
        result[entry] = (np.int64(values[entry]) - np.int64(old[Unsigned(indices[entry])])) << spare_bits >> spare_bits
    return result


@compiled
def add_distances(old: Array, indices: Array, distances: Array) -> Array:
    """Returns the integers at `indices` plus `distances`, with wraparound."""
    values = np.empty(len(indices), old.dtype)
    for entry in range(len(indices)):
        values[entry] = old[Unsigned(indices[entry])] + distances[entry]
    return values


@compiled
def exchange(target: Array, indices: Array, values: Array) -> Array:
    """Writes `values` at `indices`, and returns the previous values."""
    previous = np.empty(len(values), target.dtype)
    for entry in range(len(indices)):
        previous[entry] = target[Unsigned(indices[entry])]
        target[Unsigned(indices[entry])] = values[entry]
    return previous


@compiled
def accumulate(total: Array, origin: int, indices: Array, values: Array) -> None:
    for entry in range(len(indices)):
        total[Unsigned(indices[entry] - origin)] += values[entry]


@compiled
def gate(
    theta: Array,
    local: Array,
    residual: Array,
    reach: Float,
    quantum: Float,
    visible_only: bool,
    indices: Array,
    values: Array,
) -> int:
    """Writes the entries to send to `indices` and `values` (FP32; in quanta unless `quantum` is 0), and counts them."""
    before, after = np.empty(TILE, np.uint16), np.empty(TILE, np.uint16)
    candidates = np.arange(TILE + _AT_ONCE)
    per_quantum = np.float32(1) / quantum
    count = 0
    for start in range(0, len(theta), TILE):
        shared, own, update = theta[start : start + TILE], local[start : start + TILE], residual[start : start + TILE]
        size = len(shared)
        for index in range(size):
            entry = (shared[index] - own[index]) + update[index]
            update[index] = entry
            before[index] = bf16_bits(shared[index])
            after[index] = bf16_bits(shared[index] - entry)
        found = _find_unequal(before[:size], after[:size], candidates) if visible_only else size
        for index in candidates[:found].view(np.uint64):
            bound = bf16_ulp(shared[index]) + reach
            sent = value = min(max(update[index], -bound), bound)
            if quantum:
                value = min(max(np.rint(sent * per_quantum), np.float32(-MAX_QUANTA)), np.float32(MAX_QUANTA))
                sent = value * quantum
            if sent != 0:
                update[index] -= sent
                indices[count] = start + np.int64(index)
                values[count] = value
                count += 1
    return count


@compiled
def outer_step(
    theta: Array,
    momentum: Array,
    weights: Array,
    origin: int,
    indices: Array,
    values: Array,
    scale: Float,
    rate: Float,
    decay: Float,
) -> None:
    gradient = np.zeros(TILE, np.float32)
    entry = 0
    for start in range(0, len(theta), TILE):
        shared, speed, view = theta[start : start + TILE], momentum[start : start + TILE], weights[start : start + TILE]
        while entry < len(indices) and indices[entry] < origin + start + TILE:
            gradient[indices[entry] - origin - start] = flush(np.float32(values[entry]) * scale)
            entry += 1
        for index in range(len(shared)):
            velocity = flush(speed[index] * decay + gradient[index])
            weight = shared[index] - (velocity * decay + gradient[index]) * rate
            speed[index] = velocity
            shared[index] = weight
            view[index] = bf16_bits(weight)
            gradient[index] = 0

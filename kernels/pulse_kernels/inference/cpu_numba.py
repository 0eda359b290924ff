"""The Numba kernels of a decode step. They check no bounds."""

from typing import Any

import numpy as np

from pulse_kernels.inference.noise import NOISE_BITS
from pulse_kernels.inference.simd import add_scaled, dot, prefetch
from pulse_kernels.jit import Array, inlined, reassociated
from pulse_kernels.openmp import Team, parallel_for

Float = np.float32

LOWEST_EXPONENT = -60.0  # far below what a sum of FP32 sees, and far above the denormals, which are slow
PREFETCH_TOKENS, LINE_BYTES = 8, 64
UNIT = 2.0**-NOISE_BITS


@reassociated
def _draw_some(
    piece: int,
    size: int,
    logits: Array,
    rows: Array,
    temperatures: Array,
    keys: Array,
    positions: Array,
    tokens: Array,
    logprobs: Array,
) -> None:
    """Writes `size` draws' tokens and log-probs. Neighbours from one row at one temperature share its softmax."""
    weights = np.empty(logits.shape[1], np.float32)
    top, total, likeliest = np.float32(0), np.float32(0), 0
    for at in range(piece * size, min((piece + 1) * size, len(rows))):
        row, temperature = logits[rows[at]], temperatures[at]
        if at == piece * size or rows[at] != rows[at - 1] or temperature != temperatures[at - 1]:
            likeliest = _argmax(row)
            top = row[likeliest]
            total = _exponentiate(row, top, np.float32(1) / temperature, weights)
        tokens[at] = _gumbel_max(row, weights, likeliest, temperature, _splitmix(np.uint64(keys[at]), positions[at]))
        logprobs[at] = (row[tokens[at]] - top) / temperature - np.log(total)


@reassociated
def _gumbel_max(logits: Array, weights: Array, likeliest: int, temperature: Float, key: np.uint64) -> int:
    """Returns the token with the highest score plus noise, taking logarithms only for the few that could lead.

    To pass `best`, a token needs -log(u) < weight * exp(-best), and -log(u) is at least 1 - u.
    """
    winner, best = likeliest, -np.log(-np.log(_uniform(key, likeliest)))
    reach = np.float32(1.001 * np.exp(-best))
    for token in range(len(logits)):
        bound = weights[token] * reach
        if bound > np.float32(UNIT / 2) and bound > np.float32(1) - _uniform(key, token):
            score = (logits[token] - logits[likeliest]) / temperature - np.log(-np.log(_uniform(key, token)))
            if score > best:
                winner, best, reach = token, score, np.float32(1.001 * np.exp(-score))
    return winner


@reassociated
def _uniform(key: np.uint64, token: int) -> Float:
    bits = np.int32(_splitmix(key, token) & np.uint64(2**NOISE_BITS - 1))
    return np.float32(2 * bits + 1) * np.float32(UNIT / 2)


@reassociated
def _splitmix(key: np.uint64, counter: int) -> np.uint64:
    state = key + np.uint64(counter + 1) * np.uint64(0x9E3779B97F4A7C15)
    state = (state ^ (state >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    state = (state ^ (state >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return state ^ (state >> np.uint64(31))


@reassociated
def _attend(
    row: int,
    cache: Array,
    lanes: tuple[int, ...],
    scale: Float,
    softcap: Float,
    window: int,
    queries: Array,
    slots: Array,
    lengths: Array,
    result: Array,
) -> None:
    """Adds a row's attention to `result`. `cache` holds bits, and `lanes` has an entry for each column of a head."""
    heads, kv_heads, width = queries.shape[1], cache.shape[2], len(lanes)
    key_starts, half = np.arange(heads) // (heads // kv_heads) * width, kv_heads * width
    seen, first = slots[row, max(0, lengths[row] - window) : lengths[row]], row * heads * width
    scores = np.empty((heads, len(seen)), np.float32)
    for token in range(len(seen)):
        _prefetch_half(cache, 2 * seen[min(token + PREFETCH_TOKENS, len(seen) - 1)] * half, half)
        for head in range(heads):
            key_start = 2 * seen[token] * half + key_starts[head]
            scores[head, token] = dot(queries, first + head * width, cache, key_start, lanes) * scale
    for head in range(heads):
        _softmax(scores[head], softcap)
    for token in range(len(seen)):
        _prefetch_half(cache, (2 * seen[min(token + PREFETCH_TOKENS, len(seen) - 1)] + 1) * half, half)
        for head in range(heads):
            value_start = (2 * seen[token] + 1) * half + key_starts[head]
            add_scaled(result, first + head * width, scores[head, token], cache, value_start, lanes)


@inlined
def _prefetch_half(cache: Array, start: int, length: int) -> None:
    """Prefetches a slot's keys or its values. The processor cannot guess the next slot."""
    for offset in range(0, length, LINE_BYTES // cache.itemsize):
        prefetch(cache, start + offset)


@reassociated
def _softmax(scores: Array, softcap: Float) -> None:
    weights = np.tanh(scores / softcap) * softcap if softcap else scores.copy()
    share = np.float32(1) / _exponentiate(weights, weights[_argmax(weights)], np.float32(1), scores)
    for token in range(len(scores)):
        scores[token] *= share


@reassociated
def _argmax(values: Array) -> int:
    best, top = 0, values[0]
    for index in range(1, len(values)):
        if values[index] > top:
            best, top = index, values[index]
    return best


@reassociated
def _exponentiate(values: Array, top: Float, factor: Float, weights: Array) -> Float:
    """Writes exp((values - top) * factor) to `weights`, and returns their sum, which is NaN if any value is."""
    total = np.float32(0)
    for index in range(len(values)):
        weights[index] = weight = _exp((values[index] - top) * factor)
        total += weight
    return total


@reassociated
def _exp(exponent: Float) -> Float:
    """Returns exp of a number up to 0, as a power of two times a Taylor series. Unlike libm's, it vectorises."""
    clamped = exponent if exponent > np.float32(LOWEST_EXPONENT) else np.float32(LOWEST_EXPONENT)
    twos = np.int32(clamped * np.float32(1 / np.log(2)) - np.float32(0.5))
    rest = clamped - np.float32(twos) * np.float32(np.log(2))
    series = np.float32(1 / 720)
    for coefficient in (1 / 120, 1 / 24, 1 / 6, 1 / 2, 1.0, 1.0):
        series = series * rest + np.float32(coefficient)
    return exponent if np.isnan(exponent) else series * np.int32((twos + 127) << 23).view(np.float32)


_for_each_share_of_draws, _for_each_row = parallel_for(_draw_some), parallel_for(_attend)


@reassociated
def draw(team: Team, shares: int, arguments: tuple[Any, ...]) -> None:
    _for_each_share_of_draws(team, shares, arguments)


@reassociated
def paged_attention(team: Team, rows: int, arguments: tuple[Any, ...]) -> None:
    _for_each_row(team, rows, arguments)

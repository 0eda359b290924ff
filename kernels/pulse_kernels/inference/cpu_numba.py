"""The Numba kernels of a decode step. Each handles some rows on one thread and checks no bounds."""

import numpy as np

from pulse_kernels.inference.noise import NOISE_BITS
from pulse_kernels.inference.simd import add_scaled, dot
from pulse_kernels.jit import Array, reassociated

Float = np.float32

LOWEST_EXPONENT = -60.0  # far below what a sum of FP32 sees, and far above the denormals, which are slow
UNIT = 2.0**-NOISE_BITS


@reassociated
def draw(
    logits: Array, rows: Array, temperatures: Array, keys: Array, positions: Array, tokens: Array, logprobs: Array
) -> None:
    """Writes each draw's token and log-prob. Neighbouring draws from one row at one temperature share its softmax."""
    weights = np.empty(logits.shape[1], np.float32)
    top, total, likeliest = np.float32(0), np.float32(0), 0
    for at in range(len(rows)):
        row, temperature = logits[rows[at]], temperatures[at]
        if at == 0 or rows[at] != rows[at - 1] or temperature != temperatures[at - 1]:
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
def paged_attention(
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
    """Adds each row's attention to `result`. `cache` holds bits, and `lanes` has an entry for each column of a head."""
    heads, kv_heads, width = queries.shape[1], cache.shape[2], len(lanes)
    key_starts = np.arange(heads) // (heads // kv_heads) * width
    scores = np.empty((heads, slots.shape[1]), np.float32)
    for row in range(len(queries)):
        seen, first = slots[row, max(0, lengths[row] - window) : lengths[row]], row * heads * width
        for token, slot in enumerate(seen):
            for head in range(heads):
                key_start = 2 * slot * kv_heads * width + key_starts[head]
                scores[head, token] = dot(queries, first + head * width, cache, key_start, lanes) * scale
        for head in range(heads):
            _softmax(scores[head, : len(seen)], softcap)
        for token, slot in enumerate(seen):
            for head in range(heads):
                value_start = (2 * slot + 1) * kv_heads * width + key_starts[head]
                add_scaled(result, first + head * width, scores[head, token], cache, value_start, lanes)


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

"""The Triton kernels of a decode step. Each makes one pass over its input, with an online softmax."""

import triton
import triton.language as tl

from pulse_kernels.inference.noise import NOISE_BITS

VOCABULARY_TILE = tl.constexpr(2048)
TOKEN_TILE = tl.constexpr(32)
_NOISE_MASK = tl.constexpr(2**NOISE_BITS - 1)
_UNIT = tl.constexpr(2.0**-NOISE_BITS)
_LOWEST = tl.constexpr(-1e30)  # a running maximum starts finite, so that a tile of -inf gives no NaN


@triton.jit
def draw(logits, row_stride, vocabulary, rows, temperatures, keys, positions, tokens, logprobs):
    """Makes one draw in each program."""
    at = tl.program_id(0)
    row = logits + tl.load(rows + at) * row_stride
    temperature = tl.load(temperatures + at)
    key = _splitmix(tl.load(keys + at), tl.load(positions + at))
    top, total = tl.full([], _LOWEST, tl.float32), tl.zeros([], tl.float32)
    best, winner = tl.full([], _LOWEST, tl.float32), tl.zeros([], tl.int32)
    start = 0
    while start < vocabulary:
        candidates = start + tl.arange(0, VOCABULARY_TILE)
        tile = tl.load(row + candidates, candidates < vocabulary, -float("inf")).to(tl.float32)
        higher = tl.maximum(top, tl.max(tile, 0))
        shift, scores = (top - higher) / temperature, (tile - higher) / temperature
        top, total = higher, total * tl.exp(shift) + tl.sum(tl.exp(scores), 0)
        uniform = ((_splitmix(key, candidates) & _NOISE_MASK).to(tl.int32).to(tl.float32) + 0.5) * _UNIT
        leading, leader = tl.max(scores - tl.log(-tl.log(uniform)), 0, return_indices=True)
        winner = tl.where(leading > best + shift, start + leader, winner)
        best = tl.maximum(best + shift, leading)
        start += VOCABULARY_TILE
    winner = tl.minimum(winner, vocabulary - 1)  # with NaNs, any lane may lead
    logprob = (tl.load(row + winner).to(tl.float32) - top) / temperature - tl.log(total)
    tl.store(tokens + at, winner.to(tl.int64))
    tl.store(logprobs + at, tl.where(logprob > 0, 0.0, logprob))


@triton.jit
def paged_attention(
    queries,
    cache,
    slots,
    slots_stride,
    lengths,
    result,
    scale,
    softcap,
    window,
    sharing: tl.constexpr,
    width: tl.constexpr,
    padded_width: tl.constexpr,
):
    """Attends for one head of one row in each program. `sharing` query heads use one KV head."""
    head, row, heads = tl.program_id(0), tl.program_id(1).to(tl.int64), tl.num_programs(0)
    columns = tl.arange(0, padded_width)
    own, values_offset = (row * heads + head) * width + columns, heads // sharing * width
    query = tl.load(queries + own, columns < width, 0.0).to(tl.float32) * scale
    top, total = tl.full([], _LOWEST, tl.float32), tl.zeros([], tl.float32)
    mixed = tl.zeros([padded_width], tl.float32)
    length = tl.load(lengths + row)
    start = tl.maximum(length - window, 0)
    while start < length:
        places = start + tl.arange(0, TOKEN_TILE)
        slot = tl.load(slots + row * slots_stride + places, places < length, 0)
        keys = cache + slot[:, None] * 2 * values_offset + head // sharing * width + columns[None, :]
        inside = (places < length)[:, None] & (columns < width)[None, :]
        scores = tl.sum(tl.load(keys, inside, 0.0).to(tl.float32) * query[None, :], 1)
        if softcap > 0:
            scores = (2 * tl.sigmoid(2 * scores / softcap) - 1) * softcap  # tanh
        scores = tl.where(places < length, scores, -float("inf"))
        higher = tl.maximum(top, tl.max(scores, 0))
        weights, fade = tl.exp(scores - higher), tl.exp(top - higher)
        values = tl.load(keys + values_offset, inside, 0.0).to(tl.float32)
        top, total = higher, total * fade + tl.sum(weights, 0)
        mixed = mixed * fade + tl.sum(weights[:, None] * values, 0)
        start += TOKEN_TILE
    tl.store(result + own, (mixed / total).to(result.dtype.element_ty), columns < width)


@triton.jit
def _splitmix(key, counter):
    state = key.to(tl.uint64) + (counter + 1).to(tl.uint64) * 0x9E3779B97F4A7C15
    state = (state ^ (state >> 30)) * 0xBF58476D1CE4E5B9
    state = (state ^ (state >> 27)) * 0x94D049BB133111EB
    return state ^ (state >> 31)

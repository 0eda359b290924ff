"""Size and time of a weight patch, beside Fireworks' formats. Usage: patches.py [OLD.safetensors NEW.safetensors]

Without arguments it makes its own pair by real GRPO steps.
"""

import sys
import warnings
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import torch
from fireworks_delta_compression import delta_compress, delta_decompress
from safetensors.torch import load_file

import grpo
from pulse_swarm import Publisher, Replica, weights_hash
from pulse_swarm.sync.tensors import State
from timing import print_machine, print_table, race

TURNS = 7


class PulseSync:
    """PULSESync under test. Each call is one patch, alternately from old to new and back, which cost the same."""

    def __init__(self, old: State, new: State, codec: str) -> None:
        self._versions = [new, old]
        self._publisher, self._replica = Publisher(old, codec=codec), Replica(copy_of(old))
        self.size = len(Publisher(old, codec=codec).publish(new))

    def encode(self) -> None:
        self._patch = self._publisher.publish(self._versions[0])
        self._versions.reverse()

    def decode(self) -> None:
        self._replica.apply(self._patch)


class Fireworks:
    """Fireworks' codec under test, tensor by tensor with its Adler-32 checks. Its size leaves out any container."""

    def __init__(self, old: State, new: State, name: str, map_tensors: Callable) -> None:
        self._old, self._new, self._format, self._map = old, new, name, map_tensors

    def encode(self) -> None:
        def compress(name: str) -> tuple:
            return delta_compress(src=self._old[name], dst=self._new[name], compression_format=self._format)

        self._deltas = list(self._map(compress, self._old))
        self.size = sum(delta.nbytes for delta, _ in self._deltas)

    def decode(self) -> None:
        def decompress(old: torch.Tensor, delta: tuple) -> None:
            delta_decompress(src=old, compressed_diff=delta[0], checksum=delta[1], compression_format=self._format)

        list(self._map(decompress, self._old.values(), self._deltas))


def copy_of(state: State) -> State:
    return {name: tensor.clone() for name, tensor in state.items()}


def entropy(old: State, new: State) -> tuple[int, float]:
    """Returns the number of changes, and their size in bytes given ideal statistics for each tensor and exponent.

    Whether a weight changes, the sign of its distance in ulps, and that distance's bit length are coded at their
    empirical entropy. The distance's lower bits count in full.
    """
    changes, bits = 0, 0.0
    for name in old:
        before, after = (state[name].reshape(-1).view(torch.int16).numpy() for state in (old, new))
        distance = (after - before).astype(np.int32)
        length = np.frexp(distance)[1]
        symbols = 2 * length + (distance < 0)
        counts = np.bincount((before.astype(np.int32) >> 7 & 0xFF) * 64 + symbols, minlength=256 * 64).reshape(256, 64)
        shares = counts / np.maximum(counts.sum(axis=1, keepdims=True), 1)
        changes += np.count_nonzero(distance)
        bits += np.maximum(length - 1, 0).sum() - (counts * np.log2(np.where(counts, shares, 1))).sum()
    return changes, bits / 8


def main() -> None:
    warnings.filterwarnings("ignore", "The given buffer is not writable")
    old, new = (copy_of(load_file(path)) for path in sys.argv[1:] or grpo.checkpoints())
    print_machine()
    pool, spare = ThreadPoolExecutor(torch.get_num_threads()), copy_of(old)
    codecs = {codec: PulseSync(old, new, codec) for codec in ("compact", "fast")}
    for name in ("arc_v2", "arc_v3"):
        codecs[f"{name}, serial"] = Fireworks(old, new, name, map)
        codecs[f"{name}, thread pool"] = Fireworks(old, new, name, pool.map)
    work = {f"{name} {way}": getattr(codec, way) for name, codec in codecs.items() for way in ("encode", "decode")}
    work["hash"] = partial(weights_hash, new)
    work["copy"] = lambda: [spare[name].copy_(tensor) for name, tensor in new.items()]
    seconds = race(work, TURNS)

    raw, elements = sum(t.nbytes for t in new.values()), sum(t.numel() for t in new.values())
    changes, bound = entropy(old, new)
    print(f"{changes:,} of {elements:,} weights change ({changes / elements:.2%})\n")

    def sizes(size: float) -> list[str]:
        return [f"{size:,.0f}", f"{8 * size / changes:.1f}", f"{raw / size:,.0f}x"]

    def ms(name: str) -> str:
        return f"{1000 * seconds[name]:,.0f}"

    rows = [[name, *sizes(codec.size), ms(f"{name} encode"), ms(f"{name} decode")] for name, codec in codecs.items()]
    rows.append(["entropy given tensor and exponent", *sizes(bound), "", ""])
    rows += [["the weights hash alone", "", "", "", ms("hash"), ms("hash")]]
    rows += [["a memory copy", f"{raw:,}", "", "1x", ms("copy"), ms("copy")]]
    print_table(["", "Bytes", "Bits a change", "Smaller than BF16", "Make, ms", "Apply, ms"], rows)
    for way, ours in (("encode", "Publisher.publish"), ("decode", "Replica.apply")):
        best = min((name for name in codecs if name.startswith("arc")), key=lambda name: seconds[f"{name} {way}"])
        print(f"{ours} is {seconds[f'{best} {way}'] / seconds[f'compact {way}']:.1f}x as fast as {best}")


if __name__ == "__main__":
    main()

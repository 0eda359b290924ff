"""Bytes of real PULSELoCo rounds at the paper's settings: `packed` beside FP32 values with varint gaps."""

import numpy as np
import torch
from safetensors.torch import load_file

import grpo
import pulse_kernels
from pulse_kernels import Sparse
from pulse_swarm import Publisher
from pulse_swarm.loco.layout import shard_spans
from pulse_swarm.loco.shards import decode_shard, encode_shard
from timing import print_table


def packed_bytes(entries: Sparse, theta: torch.Tensor) -> int:
    total = 0
    for span in shard_spans(len(theta), grpo.SETTINGS.swarm.shards):
        inside = (span.start <= entries.indices) & (entries.indices < span.stop)
        part = Sparse(entries.indices[inside] - span.start, entries.values[inside])
        shard = encode_shard(part, theta[span], "packed")
        assert all(map(torch.equal, decode_shard(shard, theta[span], "packed"), part))
        total += len(shard)
    return total


def varint_bytes(entries: Sparse) -> int:
    """For the very same entries. `exact` would also send those that `packed` rounds to zero."""
    gaps = np.diff(entries.indices.numpy(), prepend=-1) - 1
    return 4 * len(gaps) + int(np.maximum(1, (np.frexp(gaps)[1] + 6) // 7).sum())


def main() -> None:
    rows, paths = [], grpo.rounds()
    for number, path in enumerate(paths, start=1):
        record = load_file(path)
        theta = record["theta"]
        sent = [Sparse(record[f"indices-{slot}"], record[f"values-{slot}"]) for slot in range(grpo.TRAINERS)]
        for what, entries in (("a contribution", sent[0]), ("the sum", pulse_kernels.sparse_sum(sent, len(theta)))):
            packed, varint = packed_bytes(entries, theta), varint_bytes(entries)
            share = f"{len(entries.indices) / len(theta):.2%}"
            rows.append(
                [number, what, share, f"{packed:,}", f"{varint / packed:.1f}x", f"{theta.nbytes / packed:.0f}x"]
            )
    print_table(["Round", "", "Entries", "Bytes", "Smaller than FP32 with varint gaps", "Smaller than dense"], rows)

    base, latest = load_file(paths[0]), load_file(paths[-1])
    rows = []
    for what, select in {
        "BF16 weights": lambda record: {"weights": record["theta"].bfloat16()},
        "FP32 theta and momentum": lambda record: {name: record[name] for name in ("theta", "momentum")},
    }.items():
        size = len(Publisher(select(base)).publish(select(latest)))
        rows.append([what, f"{size:,}", f"{sum(t.nbytes for t in select(latest).values()) / size:.0f}x"])
    print_table([f"A snapshot after {len(paths) - 1} rounds", "Bytes", "Smaller than raw"], rows)


if __name__ == "__main__":
    main()

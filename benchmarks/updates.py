"""Bytes of real PULSELoCo rounds at the default settings: `packed` beside FP32 values with varint gaps."""

from collections.abc import Sequence
from io import BytesIO

import numpy as np
from rich.progress import track

import grpo
from pulse_kernels import Sparse, sparse_sum
from pulse_swarm.envs.environment import Share
from pulse_swarm.loco.error_feedback import ErrorFeedback
from pulse_swarm.loco.shards import encode_shard
from pulse_swarm.loco.shared_state import SharedState
from pulse_swarm.loco.snapshot import write_state
from pulse_swarm.sync.on_disk import OnDisk
from pulse_swarm.sync.publisher import write_patch
from timing import print_table

TRAINERS, ROUNDS = 2, 3
INNER_STEPS = grpo.SETTINGS.swarm.inner_steps


def figures(shards: Sequence[Sparse], shared: SharedState) -> list[str]:
    """Varints are counted for the very same entries. `exact` would also send those that `packed` rounds to zero."""
    spans = list(zip(shards, shared.layout.shards, strict=True))
    indices = [entries.indices.numpy() + span.start for entries, span in spans]
    gaps = np.diff(np.concatenate(indices), prepend=-1) - 1
    packed = sum(len(encode_shard(entries, shared.theta[span], "packed")) for entries, span in spans)
    varint = 4 * len(gaps) + np.maximum(1, (np.frexp(gaps)[1] + 6) // 7).sum()
    share = len(gaps) / shared.layout.size
    return [f"{share:.2%}", f"{packed:,}", f"{varint / packed:.1f}x", f"{shared.theta.nbytes / packed:,.0f}x"]


def contribute(trainer: grpo.Trainer, feedback: ErrorFeedback, shared: SharedState) -> list[Sparse]:
    trainer.backend.start_from(shared.theta)
    for _ in track(range(INNER_STEPS), "GRPO steps"):
        trainer.step()
    return list(feedback.compress(shared.theta, trainer.backend.master))


def main() -> None:
    base = OnDisk(grpo.base_model())
    shared, rows = SharedState(base, grpo.SETTINGS), []
    layout = shared.layout
    trainers = [(grpo.Trainer(Share(n, TRAINERS)), ErrorFeedback(layout, grpo.SETTINGS)) for n in range(TRAINERS)]
    for number in range(1, ROUNDS + 1):
        parts = [contribute(*trainer, shared) for trainer in trainers]
        sums = [sparse_sum(some, span.stop - span.start) for span, *some in zip(layout.shards, *parts, strict=True)]
        rows += [[number, "A contribution", *figures(parts[0], shared)], [number, "The sum", *figures(sums, shared)]]
        shared.apply(sums, [INNER_STEPS] * TRAINERS)
    print_table(["Round", "", "Entries", "Bytes", "Smaller than FP32 with varint gaps", "Smaller than dense"], rows)

    weights, state = BytesIO(), BytesIO()
    write_patch(base, None, shared.weights(), "compact", weights.write)
    write_state(layout.flat(base), shared.theta, shared.momentum, state.write)
    snapshots = ("BF16 weights", weights.tell(), 2), ("FP32 theta", state.tell(), 4)
    rows = [[what, f"{size:,}", f"{width * layout.size / size:.0f}x"] for what, size, width in snapshots]
    print_table([f"A snapshot after {ROUNDS} rounds", "Bytes", "Smaller than raw"], rows)


if __name__ == "__main__":
    main()
